"""A question to the planner, as the command line and the Python API both put it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from planner import flags
from planner.budget import Budget
from planner.errors import InputError, did_you_mean
from planner.job import Settings
from planner.search import ShapeLimits
from planner.settings import Family, Stack

Flags = str | Sequence[str] | Mapping[str, Any]
MOST_CHOICES = 100


@dataclass(frozen=True, kw_only=True)
class Question:
    budget: Budget
    settings: Settings  # what the user fixed
    family: Family = "gpt"
    stack: Stack = "megatron-core"
    shape: ShapeLimits
    min_utilisation: float | None = None
    top: int = 5

    def __post_init__(self) -> None:
        _check_choice("--family", self.family, get_args(Family))
        _check_choice("--stack", self.stack, get_args(Stack))
        if not 1 <= self.top <= MOST_CHOICES:
            raise InputError(f"--top must be from 1 to {MOST_CHOICES}, not {self.top}.")


def ask(megatron_flags: Flags = (), **options: Any) -> Question:
    """A question from Megatron's flags and our own options, as a user writes them."""
    given = {name: value for name, value in options.items() if value is not None}
    budget = Budget(**_take(given, [field.name for field in fields(Budget)]))
    shape = _shape_limits(**_take(given, ["head_sizes", "aspect", "max_layers"]))
    given |= {name: value.lower() for name, value in _take(given, ["family", "stack"]).items()}
    return Question(budget=budget, settings=_settings(megatron_flags), shape=shape, **given)


def _take(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _settings(given: Flags) -> Settings:
    if isinstance(given, Mapping):
        return flags.from_mapping(given)
    return flags.parse(shlex.split(given) if isinstance(given, str) else list(map(str, given)))


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        hint = did_you_mean(value, choices)
        raise InputError(f"{option} is one of {', '.join(choices)}, not {value!r}.{hint}")


def _shape_limits(head_sizes: Any = None, aspect: Any = None, **limits: Any) -> ShapeLimits:
    if head_sizes is not None:
        try:
            limits["head_sizes"] = tuple(map(int, _items(head_sizes, ",")))
        except ValueError:
            raise InputError(
                f"--head-sizes is a list such as 64,128, not {head_sizes!r}."
            ) from None
    if aspect is not None:
        try:
            limits["min_aspect"], limits["max_aspect"] = map(float, _items(aspect, ":"))
        except ValueError:
            raise InputError(f"--aspect is a range such as 32:256, not {aspect!r}.") from None
    return ShapeLimits(**limits)


def _items(value: Any, separator: str) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else str(value).split(separator)
