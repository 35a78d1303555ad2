"""Searches over many jobs at once.

A `Space` says what is fixed and what may vary. `shapes` and `layouts` list its two halves, `grid`
crosses them, and each question has a module that walks them in its own way.
"""

from planner.search.biggest import biggest
from planner.search.changes import changes
from planner.search.exhaustive import candidates, smallest, workable
from planner.search.fastest import fastest
from planner.search.fewest import fastest_on_each, fewest
from planner.search.levers import levers
from planner.search.most import most
from planner.search.space import SHAPE_FIELDS, ShapeLimits, Space
from planner.search.table import Table

__all__ = [
    "SHAPE_FIELDS",
    "ShapeLimits",
    "Space",
    "Table",
    "biggest",
    "candidates",
    "changes",
    "fastest",
    "fastest_on_each",
    "fewest",
    "levers",
    "most",
    "smallest",
    "workable",
]
