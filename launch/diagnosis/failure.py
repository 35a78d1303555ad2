"""Why a trial did not pass."""

from __future__ import annotations

from dataclasses import dataclass, field

from launch.trial import Allocation, Outcome, Phase


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    reason: str
    rank: int | None = None
    allocation: Allocation | None = None
    lines: list[str] = field(default_factory=list)
    phase: Phase | None = None  # by default, the rank's own
    vague: bool = False  # it says what is missing, and the log may say why
