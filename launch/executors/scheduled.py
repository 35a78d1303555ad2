"""What the executors have in common that hand a trial to a scheduler.

A job's name is unique, and is written down before the scheduler hears of it. So whenever the
sweep dies, the next one can ask for the job by that name.
"""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

from launch import ranks
from launch.diagnosis import diagnose, log
from launch.executors.base import State
from launch.executors.config import ScheduledConfig
from launch.folder import TrialFolder, write_atomically
from launch.trial import Ending, Request, Result, Stored
from planner.errors import InputError

START_S = 900  # beyond a trial's own limit: to pull an image, install, and copy data
MASK = "[hidden]"

ConfigT = TypeVar("ConfigT", bound=ScheduledConfig)


class Unavailable(InputError):
    """The service cannot do it now, and may later. It reaches the user only if we cannot wait."""

    def __init__(self, message: str, answered: bool = False) -> None:
        super().__init__(message)
        self.answered = answered  # if not, the call may have taken effect all the same


class Ticket(Stored):
    name: str


def new_name(trial: TrialFolder) -> str:
    number = trial.path.name[-8:]
    return "-".join(["goingbig", *[number] * number.isdecimal(), uuid.uuid4().hex[:12]])


def job_name(trial: TrialFolder) -> str | None:
    path = trial.path / "job.json"
    return Ticket.model_validate_json(path.read_bytes()).name if path.exists() else None


class ScheduledExecutor(ABC, Generic[ConfigT]):
    paid: bool
    default_slots: int

    def __init__(self, config: ConfigT) -> None:
        self.config = config
        self.poll_seconds = config.poll_seconds
        self._running_since: dict[str, float] = {}

    def slots(self, request: Request) -> int:
        return self.config.max_jobs or self.default_slots

    def instance_hours(self, request: Request) -> float:
        return ranks.node_count(request) * self._time_limit_s(request) / 3600

    def submit(self, trial: TrialFolder) -> None:
        if (earlier := job_name(trial)) and not trial.closing():
            self._stop(trial, earlier)
        (trial.path / "job.json").unlink(missing_ok=True)
        trial.clear()
        name = new_name(trial)
        write_atomically(trial.path / "job.json", Ticket(name=name).model_dump_json())
        self._submit_as(trial, name)

    def reattach(self, trial: TrialFolder) -> bool:
        name = job_name(trial)
        return name is not None and (trial.closing() is not None or self._adopt(trial, name))

    def poll(self, trial: TrialFolder) -> State:
        name = job_name(trial)
        if name is None or trial.closing():
            return "ended"
        try:
            found = self._look(trial, name)
        except Unavailable:  # the job does not depend on us, and has its own time limit
            return "running" if name in self._running_since else "queued"
        if found == "running":
            self._running_since.setdefault(name, time.monotonic())
        if not isinstance(found, Ending):
            return found
        trial.write_closing(found)
        return "ended"

    def logs(self, trial: TrialFolder) -> Iterator[str]:
        return log.lines(trial.log)

    def cancel(self, trial: TrialFolder) -> None:
        if trial.closing():
            return
        if name := job_name(trial):
            self._stop(trial, name)
        seconds = time.monotonic() - self._running_since.get(name or "", time.monotonic())
        reason = "It was cancelled."
        trial.write_closing(Ending(outcome="cancelled", reason=reason, seconds=max(seconds, 0)))

    def collect(self, trial: TrialFolder) -> Result:
        name = job_name(trial)
        result = self._result(trial, name) if name else diagnose(trial)
        trial.write_result(result)
        return result

    def discard(self, trial: TrialFolder) -> bool:
        return False

    def _submit_as(self, trial: TrialFolder, name: str) -> None:
        try:
            self._create(trial, name)
        except Unavailable as refusal:
            if refusal.answered:  # otherwise the next poll will tell whether the job got through
                trial.write_closing(Ending(outcome="infrastructure", reason=str(refusal)))

    def _time_limit_s(self, request: Request) -> int:
        return round(request.timeout_s) + START_S

    @abstractmethod
    def _create(self, trial: TrialFolder, name: str) -> None:
        """Submit the job. Like the others, this may raise `Unavailable`."""

    @abstractmethod
    def _adopt(self, trial: TrialFolder, name: str) -> bool:
        """Whether the job is, or was, with the scheduler."""

    @abstractmethod
    def _look(self, trial: TrialFolder, name: str) -> State | Ending:
        """Where the job stands, or how it ended."""

    @abstractmethod
    def _stop(self, trial: TrialFolder, name: str) -> None:
        """End the job, if there is one."""

    @abstractmethod
    def _result(self, trial: TrialFolder, name: str) -> Result:
        """Fetch what the job left, and judge it."""
