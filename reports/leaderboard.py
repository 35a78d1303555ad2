"""The leaderboard: one HTML file that needs nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes

from launch.folder import write_atomically
from planner.estimate import EVIDENCE_IN_WORDS
from reports.canvas import COLOUR, render
from reports.records import SweepRecord, TrialRecord
from reports.redact import Redactor


def write_leaderboard(path: Path, sweeps: Sequence[SweepRecord]) -> None:
    templates = Environment(
        loader=PackageLoader("reports"), autoescape=True, undefined=StrictUndefined
    )
    boards = [
        {
            "sweep": sweep,
            "trials": sorted(sweep.trials, key=lambda trial, s=sweep: _rank(s, trial)),
            "plot": render(lambda axes, s=sweep: _predicted_against_measured(axes, s)),
            "redact": Redactor(sweep.secrets),
        }
        for sweep in sweeps
    ]
    page = templates.get_template("leaderboard.html")
    write_atomically(path, page.render(boards=boards, words=EVIDENCE_IN_WORDS))


def _rank(sweep: SweepRecord, trial: TrialRecord) -> tuple[bool, bool, float]:
    failed = trial.result.outcome != "passed"
    return trial.role != "search", failed, -trial.scores.get(sweep.objectives[0], 0)


def _predicted_against_measured(axes: Axes, sweep: SweepRecord) -> None:
    passed = [t for t in sweep.trials if t.result.outcome == "passed"]
    measured = [t.result.measured_peak_mib for t in passed]
    axes.plot([t.predicted_peak_mib for t in passed], measured, "o", color=COLOUR["good"])
    axes.axline((0, 0), slope=1, color=COLOUR["muted"])
    axes.set(xlabel="Predicted peak (MiB)", ylabel="Measured peak (MiB)")
