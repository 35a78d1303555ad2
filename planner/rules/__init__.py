"""What Megatron accepts, from its `validate_args`, `TransformerConfig`, layers and schedules."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from planner.errors import InputError
from planner.job import Job, Num
from planner.rules import huggingface, layout, model, training
from planner.rules.rule import Rule

__all__ = ["check", "valid"]


def check(job: Job) -> None:
    """Raise an InputError for the first rule that one job breaks."""
    for rule in _rules(job):
        if not rule.holds:
            raise InputError(rule.message())


def valid(job: Job) -> Num:
    """Whether the job keeps every rule; a mask for a job of arrays."""
    mask = np.True_
    for rule in _rules(job):
        if getattr(rule.holds, "ndim", 0):
            mask = mask & rule.holds
        elif not rule.holds:
            return mask & False  # later rules may rely on this one
    return mask


def _rules(job: Job) -> Iterator[Rule]:
    for part in (model, huggingface, layout, training):
        yield from part.rules(job)
