"""From a question to its answer, as data. `goingbig.cli.views` puts it into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from goingbig.questions import Question
from planner import flags, neuron, search
from planner.errors import InputError
from planner.estimate import Estimate
from planner.estimator import estimate
from planner.hardware import Cluster
from planner.search import Space
from planner.search.space import ANY_SHAPE, MIN_UTILISATION, SHAPE_FIELDS
from planner.sizes import format_count, format_mib


@dataclass(frozen=True, kw_only=True)
class Plan:
    question: Question
    kind: Literal["biggest", "fastest"]
    space: Space  # as it was searched in the end
    cluster: Cluster
    candidates: tuple[Estimate, ...]  # best first
    notes: tuple[str, ...] = ()  # with no candidate, the first says why
    smallest: Estimate | None = None  # the job that needs least memory, if none fits

    def to_json(self) -> dict[str, Any]:
        return {
            "candidates": [found.to_json() for found in self.candidates],
            "question": self.kind,
            "assumed": self.cluster.assumption,
            "held": self.space.held(self.cluster),
            "notes": list(self.notes),
            "smallest": self.smallest and self.smallest.to_json(),
        }


def check(question: Question, trace: bool = False) -> Estimate:
    """Judge one job. With no count of devices, it gets the fewest that its layout allows."""
    job = flags.make_job(question.settings | {"family": question.family, "stack": question.stack})
    cluster = question.budget.cluster(default_gpus=max(job.tp * job.pp * job.cp, 1))
    job = job.replace(gpus=cluster.gpus)
    neuron.check_tensor_size(job, cluster)
    if not trace:
        return estimate(job, cluster)
    if cluster.device.kind == "neuron":
        raise InputError("--trace models CUDA's allocator, not Neuron's compiler. Drop --trace.")
    from launch.trace import trace as run_trace

    return run_trace(job, cluster)


def plan(question: Question) -> Plan:
    cluster = question.budget.cluster()
    floor = question.min_utilisation
    asked = Space(
        fixed=question.settings,
        family=question.family,
        stack=question.stack,
        shape=question.shape,
        min_utilisation=MIN_UTILISATION if floor is None else floor,
    )
    asked = search.workable(asked, cluster)
    kind: Literal["biggest", "fastest"] = "fastest" if asked.has_one_model else "biggest"
    empty = Plan(question=question, kind=kind, space=asked, cluster=cluster, candidates=())
    find = search.fastest if asked.has_one_model else search.biggest
    for space, notes in _attempts(asked, may_drop_floor=floor is None):
        if jobs := find(space, cluster, question.top):
            found = tuple(estimate(job, cluster) for job in jobs)
            if found[0].verdict == "unknown":
                break
            return replace(empty, space=space, candidates=found, notes=notes)
    smallest = estimate(search.smallest(space, cluster), cluster)
    return replace(empty, notes=(_why_nothing(space, smallest),), smallest=smallest)


def _attempts(space: Space, may_drop_floor: bool) -> Iterator[tuple[Space, tuple[str, ...]]]:
    """The space, then looser ones: a default of ours must not hide the only answer."""
    notes: tuple[str, ...] = ()
    yield space, notes
    if space.has_one_model:
        return
    if may_drop_floor:
        notes += (f"Nothing that fits reaches {space.min_utilisation:.0%} utilisation.",)
        space = replace(space, min_utilisation=0)
        yield space, notes
    if space.sets(*SHAPE_FIELDS) and space.shape == search.ShapeLimits():
        notes = ("With the sizes that you fixed, nothing of the usual proportions fits.",)
        yield replace(space, shape=replace(ANY_SHAPE, head_sizes=space.shape.head_sizes)), notes


def _why_nothing(space: Space, smallest: Estimate) -> str:
    cluster = smallest.cluster
    if smallest.verdict == "unknown":
        names = ", ".join(flags.unmodelled(smallest.job))
        return (
            f"Nothing can be promised to fit with {names}, whose memory is not modelled. "
            "Plan without it, and confirm the job with a sweep."
        )
    if smallest.verdict == "fits":
        return (
            f"Nothing that fits reaches {space.min_utilisation:.0%} utilisation. "
            "Lower --min-utilisation."
        )
    need = format_mib(smallest.fullest.device_mib + smallest.error_mib)
    what = "leanest layout" if space.has_one_model else "smallest job"
    return (
        f"Nothing fits. The {what}, of {format_count(smallest.parameters)} parameters, would "
        f"need {need} on each device, and the budget is {format_mib(cluster.budget_mib)}."
    )
