"""A rank's report, kept up to date on disk."""

from __future__ import annotations

import time
from typing import Any

from launch.folder import TrialFolder
from launch.trial import RankReport


class Reporter:
    def __init__(self, folder: TrialFolder, rank: int, stage: int) -> None:
        self.folder = folder
        self.report = RankReport(rank=rank, stage=stage)
        self.update()

    def update(self, **changes: Any) -> None:
        """The time stands still at a failure, since the earliest one is the cause."""
        if self.report.outcome == "running":
            changes["updated_at"] = time.time()
        self.report = self.report.model_copy(update=changes)
        self.folder.write_report(self.report)

    def add(self, **more: Any) -> None:
        """Like `update`, but lists and mappings are extended."""
        for name, value in more.items():
            old = getattr(self.report, name)
            if isinstance(old, dict | list):
                more[name] = old | value if isinstance(old, dict) else [*old, *value]
        self.update(**more)
