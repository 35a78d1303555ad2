"""The models of a space: its widths (hidden size and heads) and its depths."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from planner.search.space import ANY_SHAPE, MOST_LAYERS, Space

# Multiples of 128 keep tensor cores busy. Past 8,192 the steps grow, and stay at most 3% apart.
HIDDEN_SIZES = [
    *range(128, 8192, 128),
    *(
        size
        for power in range(13, 17)
        for size in range(2**power, 2 ** (power + 1), 2**power // 32)
    ),
]


@dataclass(frozen=True)
class Shapes:
    """Every width, each with the range of depths that suits it."""

    hidden: np.ndarray
    heads: np.ndarray
    least_layers: np.ndarray
    most_layers: np.ndarray
    layers: np.ndarray  # every depth of the space, in order

    def take(self, rows: np.ndarray) -> Shapes:
        widths = (self.hidden, self.heads, self.least_layers, self.most_layers)
        hidden, heads, least_layers, most_layers = (array[rows] for array in widths)
        return Shapes(hidden, heads, least_layers, most_layers, self.layers)

    def __len__(self) -> int:
        ends = np.searchsorted(self.layers, self.most_layers, side="right")
        return int((ends - np.searchsorted(self.layers, self.least_layers)).sum())


def shapes_of(space: Space) -> Shapes:
    """The limits bind only what is searched: a shape that the user fixed is taken as it is."""
    limits = space.shape
    if len(space.values("num_layers")) == len(space.values("hidden_size")) == 1:
        limits = ANY_SHAPE
    layers = np.array(sorted(set(space.values("num_layers", range(1, limits.max_layers + 1)))))
    layers = layers[(layers <= MOST_LAYERS) | (len(layers) == 1)]
    hidden, heads = np.array(_widths(space), dtype=np.int64).reshape(-1, 2).T
    first = np.searchsorted(layers, hidden / limits.max_aspect)
    last = np.searchsorted(layers, hidden / max(limits.min_aspect, 1e-9), side="right") - 1
    some = first <= last
    return Shapes(hidden[some], heads[some], layers[first[some]], layers[last[some]], layers)


def _widths(space: Space) -> list[tuple[int, int]]:
    hidden_sizes, head_counts = space.values("hidden_size"), space.values("num_attention_heads")
    if len(hidden_sizes) == len(head_counts) == 1:
        return [(hidden_sizes[0], head_counts[0])]
    sizes = [size for size in space.values("kv_channels") if size] or space.shape.head_sizes
    if head_counts:
        widths = {(heads * size, heads) for heads in head_counts for size in sizes}
        allowed = set(hidden_sizes)
        return sorted(width for width in widths if not allowed or width[0] in allowed)
    return sorted(
        (hidden, hidden // size)
        for hidden in set(hidden_sizes or HIDDEN_SIZES)
        for size in set(sizes)
        if hidden % size == 0
    )
