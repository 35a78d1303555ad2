"""matplotlib figures as inline SVG that takes its colours and font from the page."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# matplotlib knows only literal colours, so each of these stands for a variable of the style sheet.
_VARIABLES = ("ink", "muted", "line", "card", "accent", "good", "bad", "warn")
COLOUR = {name: f"#0101{index:02x}" for index, name in enumerate(_VARIABLES)}

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "goingbig",
    "font.size": 10,
    "text.parse_math": False,
    "text.color": COLOUR["ink"],
    "axes.labelcolor": COLOUR["muted"],
    "axes.edgecolor": COLOUR["line"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": COLOUR["line"],
    "grid.linewidth": 0.6,
    "xtick.color": COLOUR["muted"],
    "ytick.color": COLOUR["muted"],
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str  # what it shows, in words: also what a screen reader gets
    svg: Markup


def render(draw: Callable[[Axes], object]) -> Markup:
    """What `draw` puts on a pair of axes. The margins are fixed: fitting them doubles the time."""
    with rc_context(_STYLE):
        figure = Figure(figsize=(5.0, 3.3))
        draw(figure.add_axes((0.135, 0.145, 0.845, 0.83)))
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    return Markup(_for_page(text.getvalue()))


def _for_page(svg: str) -> str:
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    body = svg[svg.index('<g id="figure_1">') :]
    for name, colour in COLOUR.items():
        body = body.replace(colour, f"var(--{name})")
    return f'<svg {box} aria-hidden="true">{body}'
