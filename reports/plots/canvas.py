"""matplotlib figures as inline SVG that takes its colours and font from the page.

Titles and legends are HTML, so that they wrap on a phone and no user's text enters the SVG.
"""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context, rcParamsDefault
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from planner.sizes import format_count

PARTS = 7  # colours that the style sheet has for the parts of a whole

# matplotlib knows only literal colours, so each of these stands for a variable of the style sheet.
_VARIABLES = ["ink", "muted", "line", "card", "accent", "good", "bad", "warn", "on-part"]
_VARIABLES += [f"part{number}" for number in range(1, PARTS + 1)]
COLOUR = {name: f"#0101{index:02x}" for index, name in enumerate(_VARIABLES)}

_STYLE: dict[Any, Any] = {
    **{key: value for key, value in rcParamsDefault.items() if key != "backend"},  # not the user's
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.color": COLOUR["ink"],
    "axes.labelcolor": COLOUR["muted"],
    "axes.edgecolor": COLOUR["line"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.07,
    "axes.ymargin": 0.1,
    "axes.formatter.useoffset": False,
    "grid.color": COLOUR["line"],
    "grid.linewidth": 0.5,
    "xtick.color": COLOUR["muted"],
    "ytick.color": COLOUR["muted"],
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.minor.size": 0,
}
_WIDTH_INCHES = 5.0
_GRID_CELLS = 120  # points in one cell of such a grid would hide each other
_serial = itertools.count()  # keeps the ids of a page's plots apart

# Shapes differ as well as colours. Each has matplotlib's style, and a glyph for the legend.
_MARKS: dict[str, tuple[dict[str, Any], str, str]] = {
    "winner": ({"marker": "*", "ms": 14, "mec": COLOUR["card"], "mew": 0.6}, "★", "accent"),
    "passed": ({"marker": "o", "ms": 5.5, "mec": COLOUR["card"], "mew": 0.5}, "●", "good"),
    "beaten": ({"marker": "o", "ms": 4.5, "mfc": "none"}, "○", "muted"),
    "out of memory": ({"marker": "x", "ms": 6.5, "mew": 1.7}, "✕", "bad"),
    "failed": ({"marker": "^", "ms": 5.5}, "▲", "warn"),
    "line": ({"ls": "-", "lw": 1.7}, "━", "accent"),
    "guide": ({"ls": (0, (4, 3)), "lw": 1.0}, "┅", "muted"),
}

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Key:
    glyph: str
    colour: str  # a variable of the style sheet
    label: str
    figure: str = ""


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str  # what it shows, in words: also what a screen reader gets
    svg: Markup
    legend: Sequence[Key]
    table: Sequence[Sequence[str]] = ()  # its figures, under a header


class Canvas:
    """One pair of axes, and its legend. The margins are fixed: fitting them doubles the time."""

    def __init__(self, height_inches: float, left_inches: float) -> None:
        self.figure = Figure(figsize=(_WIDTH_INCHES, height_inches))
        left, bottom = left_inches / _WIDTH_INCHES, 0.48 / height_inches
        self.axes = self.figure.add_axes((left, bottom, 0.97 - left, 0.97 - bottom))
        self.legend: list[Key] = []

    def style(self, mark: str, label: str = "", figure: str = "") -> dict[str, Any]:
        """matplotlib's keywords for a kind of mark, which enters the legend if it has a label."""
        style, glyph, colour = _MARKS[mark]
        if label:
            self.legend.append(Key(glyph, colour, label, figure))
        return {"ls": "none", "color": COLOUR[colour], **style}

    def draw(self, mark: str, points: Points, label: str = "", **more: Any) -> None:
        if points:
            self.axes.plot(*_visible(points).T, **self.style(mark, label) | more)

    def write(self, text: str, point: tuple[float, float], **more: Any) -> None:
        more = {"xytext": (0, 8), "ha": "center"} | more
        self.axes.annotate(text, point, textcoords="offset points", **more)

    def plot(self, title: str, caption: str, table: Sequence[Sequence[str]] = ()) -> Plot:
        text = io.StringIO()
        self.figure.savefig(text, format="svg", transparent=True)
        return Plot(title, caption, Markup(_for_page(text.getvalue())), self.legend, table)


@contextmanager
def canvas(height_inches: float = 2.9, left_inches: float = 0.72) -> Iterator[Canvas]:
    with rc_context(_STYLE | {"svg.hashsalt": str(next(_serial))}):
        yield Canvas(height_inches, left_inches)


def ticks(
    axis: Axis, label: str, form: Callable[[float], str] | None = None, **locator: Any
) -> None:
    """Few enough for a phone."""
    axis.set_label_text(label)
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], **locator))
    if form:
        axis.set_major_formatter(FuncFormatter(lambda value, _: form(value)))


def count(value: float) -> str:
    """As `format_count`, but with the digits that tell close ticks apart."""
    suffix = format_count(abs(value))[-1]
    scale = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}.get(suffix)
    return f"{value / scale:.4g}{suffix}" if scale else f"{value:.4g}"


def memory_unit(mib: float) -> tuple[str, float]:
    """The unit for sizes up to this one, and how many MiB it has."""
    return ("GiB", 1024.0) if mib >= 2048 else ("MiB", 1.0)


def _visible(points: Points) -> np.ndarray:
    """One point for each spot that has any, in their order: thousands would bloat the page."""
    array = np.array(points, dtype=float)
    array = array[np.isfinite(array).all(axis=1)]
    if len(array) <= _GRID_CELLS:
        return array
    spans = np.ptp(array, axis=0)
    cells = np.round(array / np.where(spans, spans, 1) * _GRID_CELLS)
    return array[np.sort(np.unique(cells, axis=0, return_index=True)[1])]


def _for_page(svg: str) -> str:
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    body = svg[svg.index('<g id="figure_1">') :]
    body = re.sub(r'(?<=<g) id="[^"]*"', "", body)  # every plot has the same ones
    body = re.sub(r'font[a-z-]*: [^;"]*;? ?', "", body)
    body = re.sub(r'(?<=\.\d\d)\d{3,}(?=[" ,)\n])', "", body)  # finer than any screen
    for name, colour in COLOUR.items():
        body = body.replace(colour, f"var(--{name})")
    return f'<svg {box} aria-hidden="true">{" ".join(body.split())}'
