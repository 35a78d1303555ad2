"""What a trial takes besides device memory: disk, host memory and money."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil

from launch.executors import Executor
from launch.trial import Request
from planner.hardware import MIB
from planner.sizes import format_mib
from sweeps import standings
from sweeps.file import SweepFile
from sweeps.folder import Prediction, Trial, discard_checkpoint

DISK_MARGIN = 1.05  # for a checkpoint's metadata, and the logs


def lack_of_disk(path: Path, predicted: Prediction, flying: Sequence[Trial]) -> str | None:
    """Why the trial's checkpoint would not fit beside those of the running trials."""
    promised_mib = sum(trial.entry.predicted.checkpoint_mib for trial in flying)
    free_mib = shutil.disk_usage(path).free / MIB - promised_mib
    if predicted.checkpoint_mib * DISK_MARGIN <= free_mib:
        return None
    return (
        f"The next checkpoint takes {format_mib(predicted.checkpoint_mib)}, and {path} has "
        f"{format_mib(max(free_mib, 0))} free. Free some disk, or move the folder, and run again."
    )


def lack_of_host_memory(request: Request, predicted: Prediction) -> str | None:
    """Why this machine could not hold the job on CPU ranks."""
    ranks = request.job.gpus
    rank_mib = min(predicted.device_mib, request.cluster.budget_mib)
    host_mib = psutil.virtual_memory().total / MIB
    if ranks * rank_mib <= host_mib:
        return None
    return (
        f"On CPU ranks the next job takes {ranks} x {format_mib(rank_mib)}, and this machine has "
        f"{format_mib(host_mib)}. Give a smaller budget, such as --mem 400M, or --device virtual."
    )


def discard_beaten_checkpoints(file: SweepFile, trials: Sequence[Trial]) -> None:
    """A trial passes only once its checkpoint has loaded, so the winner's is always sound."""
    if file.keep_checkpoints == "all":
        return
    winner = standings.best(trials, file.objective)
    for trial in trials:
        wanted = trial is winner or (trial.passed and trial.entry.role != "search")
        if not wanted and trial.result.outcome != "running":
            discard_checkpoint(trial.folder)


def worst_case(file: SweepFile, executor: Executor, requests: Sequence[Request]) -> str:
    """What these jobs would cost if every attempt at each ran to its time limit."""
    attempts = 1 + file.retries
    hours = attempts * sum(map(executor.instance_hours, requests))
    of = f" of {requests[0].cluster.instance}" if requests[0].cluster.instance else ""
    retried = f", each tried up to {attempts} times," if file.retries else ""
    text = (
        f"At worst this takes {hours:,.1f} instance-hours{of}: "
        f"{len(requests)} jobs{retried} that all run to their time limit."
    )
    if file.device_hours:
        text += f" It stops before it has used {file.device_hours:g} device-hours."
    return text
