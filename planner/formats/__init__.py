"""The files that users already have, and the files that they run next.

Each reader and writer is imported when it is used, since `plan` has a second for everything.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from planner.errors import InputError, did_you_mean
from planner.estimate import Estimate
from planner.formats.launch_script import launch_command, sbatch_script, torchrun_script
from planner.formats.models import read_model
from planner.formats.presets import PRESETS
from planner.formats.source import Measured, Source
from planner.formats.spelling import stack_args

__all__ = [
    "EXPORTS",
    "PRESETS",
    "Measured",
    "Source",
    "export",
    "launch_command",
    "read_model",
    "stack_args",
]

EXPORTS = ("flags", "torchrun", "sbatch", "sweep")


def export(kind: str, estimates: Sequence[Estimate], budget: Sequence[str] = ()) -> str:
    """The first estimate's job as flags or a script, or a sweep file that tries them all."""
    match kind.lower():
        case "flags":
            return shlex.join(stack_args(estimates[0].job)) + "\n"
        case "torchrun":
            return torchrun_script(estimates[0])
        case "sbatch":
            return sbatch_script(estimates[0])
        case "sweep":
            from planner.formats.sweep_file import sweep_file

            return sweep_file(estimates, budget)
    hint = did_you_mean(kind, EXPORTS)
    raise InputError(f"--export is one of {', '.join(EXPORTS)}, not {kind!r}.{hint}")
