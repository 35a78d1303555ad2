"""The ways in which a space may lay a model out: everything of a job but its shape.

Sizes vary within a `Layouts` as arrays. A setting that changes which formulas apply, such as the
kind of recompute, is the same throughout one, so a space has several.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from planner import neuron
from planner.errors import InputError
from planner.hardware import Cluster
from planner.job import Settings, round_up
from planner.search.space import SEQUENCES_PER_GPU, SHAPE_FIELDS, TOKENS_PER_STEP, Space

Arrays = dict[str, np.ndarray]

TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
CP, EP = "context_parallel_size", "expert_model_parallel_size"
VIRTUAL = "num_virtual_stages_per_pipeline_rank"
INTERLEAVING = (VIRTUAL, "num_layers_per_virtual_pipeline_stage", "pipeline_model_parallel_layout")
SHARDED = "use_distributed_optimizer"
NEED_SHARDING = ("use_precision_aware_optimizer", "overlap_param_gather", "fp8_param_gather")

MOST_TOKENS_A_MICROBATCH = 2**15  # kernels are saturated long before
LEAST_TOKENS_A_CONTEXT_RANK = 1024  # below this the ring's messages outlast its attention
MOST_BATCH_ROUNDING = 1.25  # a layout may not win by growing the batch
MOST_LAYOUTS = 2_000_000
MOST_VARIANTS = 1024


@dataclass(frozen=True)
class Layouts:
    common: Settings
    arrays: Arrays  # of one length

    def __len__(self) -> int:
        return len(self.arrays[TP])

    def take(self, rows: Any) -> Layouts:
        return Layouts(self.common, {name: array[rows] for name, array in self.arrays.items()})


def layouts_of(space: Space, cluster: Cluster) -> Iterator[Layouts]:
    """All layouts whose sizes divide the devices, those that hold most first."""
    sizes = _parallel_sizes(space, cluster)
    variants = _variants(space, set(sizes))
    _refuse_too_many(len(variants) * len(sizes[TP]), MOST_LAYOUTS, "layouts")
    for variant in variants:
        plain = Layouts(space.common(cluster) | variant, sizes)
        if variant.get(SHARDED) and not space.sets(SHARDED, *NEED_SHARDING):
            plain = plain.take(sizes["gpus"] > sizes[TP] * sizes[PP])  # else nothing to shard
        for layouts in (plain, *_interleaved(space, plain)):
            if len(batched := _with_global_batch(space, layouts)):
                yield batched


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def cross(arrays: Arrays, name: str, values: Sequence[Any]) -> Arrays:
    """Every row of `arrays` with every one of `values`."""
    rows = len(next(iter(arrays.values()), [None]))
    _refuse_too_many(rows * len(values), MOST_LAYOUTS, "layouts")
    repeated = {known: np.repeat(array, len(values)) for known, array in arrays.items()}
    return repeated | {name: np.tile(np.array(values), rows)}


def _where(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _parallel_sizes(space: Space, cluster: Cluster) -> Arrays:
    counts = space.values("gpus", [cluster.gpus])
    splits = sorted({size for count in counts for size in divisors(count)})
    modern = space.modern(cluster)
    deepest = max(space.values("num_layers", [space.shape.max_layers]))
    longest = max(space.sequences)
    experts = math.lcm(*(count or 1 for count in space.values("num_experts")))
    usual = {
        TP: [size for size in splits if size <= cluster.gpus_per_node],
        PP: [size for size in splits if size <= deepest],
        CP: [1, *(n for n in splits[1:] if modern and longest / n >= LEAST_TOKENS_A_CONTEXT_RANK)],
    }
    rows = cross({}, "gpus", counts)
    for name, sizes in usual.items():
        rows = cross(rows, name, space.values(name, sizes))
        ranks = math.prod(rows[name] for name in usual if name in rows)
        rows = _where(rows, rows["gpus"] % ranks == 0)
    if cluster.device.kind == "neuron":
        rows = _where(rows, np.isin(rows[TP], neuron.tensor_sizes(cluster)))
    elif not space.sets(TP):  # no tensor group may straddle two nodes
        per_node = np.minimum(rows["gpus"], cluster.gpus_per_node)
        rows = _where(rows, per_node % rows[TP] == 0)
    rows = cross(rows, EP, space.values(EP, divisors(experts) if modern else [1]))
    rows = _with_sequence_parallel(space, rows)
    rows = cross(rows, "seq_length", space.sequences)
    rows = _with_micro_batch(space, rows)
    return _where(rows, np.lexsort((rows["micro_batch_size"], -rows[TP] * rows[PP] * rows[EP])))


def _with_sequence_parallel(space: Space, rows: Arrays) -> Arrays:
    usual = [False] if space.stack == "megatron-lm-2021" else [True, False]
    options = [bool(option) for option in space.values("sequence_parallel", usual)]
    rows = cross(rows, "sequence_parallel", options)
    if all(options):
        return rows
    return _where(rows, (rows[TP] > 1) | ~rows["sequence_parallel"])


def _with_micro_batch(space: Space, rows: Arrays) -> Arrays:
    if space.sets("micro_batch_size"):
        return cross(rows, "micro_batch_size", space.values("micro_batch_size"))
    sizes = [2**power for power in range(9)] + space.has_one_model * [3, 6, 12]
    rows = cross(rows, "micro_batch_size", sorted(sizes))
    size = rows["micro_batch_size"]
    tokens = size * rows["seq_length"] // rows[CP]
    return _where(rows, (size == 1) | (tokens <= MOST_TOKENS_A_MICROBATCH))


def _variants(space: Space, in_arrays: set[str]) -> list[Settings]:
    """Every combination of the settings that cannot be arrays, the leanest first."""
    usual: dict[str, Sequence[Any]] = {
        SHARDED: [True, False],
        "recompute_granularity": ["full", "selective", None],
    }
    if space.stack == "megatron-lm-2021":
        usual = {"recompute_granularity": ["full", None]}
    options = {name: values for name, values in usual.items() if not space.sets(name)}
    elsewhere = {*in_arrays, *SHAPE_FIELDS, "global_batch_size"}
    options |= {name: values for name, values in space.choices.items() if name not in elsewhere}
    count = math.prod(map(len, options.values()))
    _refuse_too_many(count, MOST_VARIANTS, "combinations of switches")
    return [dict(zip(options, values, strict=True)) for values in product(*options.values())]


def _interleaved(space: Space, plain: Layouts) -> Iterator[Layouts]:
    if space.sets(*INTERLEAVING):
        return
    depths = space.values("num_layers")
    chunks = [n for n in divisors(depths[0]) if 1 < n <= 32] if len(depths) == 1 else [2, 4]
    piped = plain.take(plain.arrays[PP] > 1)
    if chunks and len(piped):
        yield Layouts(plain.common, cross(piped.arrays, VIRTUAL, chunks))


def _with_global_batch(space: Space, layouts: Layouts) -> Layouts:
    rows = layouts.arrays
    if any(space.values("global_batch_size")):
        batches = space.values("global_batch_size")
        return Layouts(layouts.common, cross(rows, "global_batch_size", batches))
    wanted = np.maximum(TOKENS_PER_STEP // rows["seq_length"], SEQUENCES_PER_GPU * rows["gpus"])
    interleaved = VIRTUAL in rows or any(layouts.common.get(name) for name in INTERLEAVING)
    # An interleaved schedule takes its micro-batches a pipeline's worth at a time.
    replicas = rows["gpus"] // (rows[TP] * rows[CP] * (1 if interleaved else rows[PP]))
    batch = round_up(wanted, rows["micro_batch_size"] * replicas)
    near = (rows["micro_batch_size"] == 1) | (batch <= MOST_BATCH_ROUNDING * wanted)
    batched = Layouts(layouts.common, rows | {"global_batch_size": batch})
    return batched if space.sets("micro_batch_size") else batched.take(near)


def _refuse_too_many(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(
            f"The search has {count:,} {what}, and the limit is {limit:,}. "
            "Fix some settings, or give them fewer choices."
        )
