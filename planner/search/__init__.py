"""Searches over many jobs at once.

A `Space` says what is fixed and what may vary. `shapes` and `layouts` list its two halves, `grid`
crosses them, and the searches walk the grid.
"""

from planner.search.biggest import biggest
from planner.search.exhaustive import candidates, fastest, smallest, workable
from planner.search.space import ShapeLimits, Space
from planner.search.table import Table

__all__ = [
    "ShapeLimits",
    "Space",
    "Table",
    "biggest",
    "candidates",
    "fastest",
    "smallest",
    "workable",
]
