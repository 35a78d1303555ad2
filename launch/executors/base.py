"""What every executor does. A trial is known by its folder, which holds its request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Protocol

from launch.folder import TrialFolder
from launch.trial import Result

State = Literal["queued", "running", "ended"]


class Executor(Protocol):
    poll_seconds: float
    """How long to wait between polls."""

    def describe(self, trial: TrialFolder) -> str:
        """The exact command, script or request that `submit` would use. Needs no credentials."""

    def submit(self, trial: TrialFolder) -> None:
        """Start the trial, and leave in its folder what `reattach` needs to find it."""

    def reattach(self, trial: TrialFolder) -> bool:
        """Take over a trial that another process submitted. False if it has to be run again."""

    def poll(self, trial: TrialFolder) -> State:
        """Where the trial stands. This also ends it once a rank has died or its time is up."""

    def logs(self, trial: TrialFolder) -> Iterator[str]:
        """The lines that the trial has printed so far."""

    def cancel(self, trial: TrialFolder) -> None:
        """End every process of the trial."""

    def collect(self, trial: TrialFolder) -> Result:
        """Bring an ended trial's log and reports into its folder, and store and give its result."""
