"""Where a trial's files live."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from launch.trial import Ending, RankReport, Request, Result

READS = 3


@contextmanager
def drafted(path: Path, name: str = "") -> Iterator[Path]:
    """A file to write, which then replaces `path`. A reader never sees half of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(name or f".{path.name}.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _numbered_files(folder: Path) -> Iterator[bytes]:
    """On NFS, reading a file fails if another node replaces it meanwhile."""
    for path in sorted(folder.glob("[0-9]*.json"), key=lambda path: int(path.stem)):
        for _ in range(READS):
            try:
                yield path.read_bytes()
                break
            except OSError as error:
                if error.errno not in (errno.ESTALE, errno.ENOENT):
                    raise


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    @property
    def log(self) -> Path:
        """Standard output and error of all ranks."""
        return self.path / "output.log"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    def report_path(self, rank: int) -> Path:
        return self.path / "ranks" / f"{rank}.json"

    def write_request(self, request: Request) -> None:
        write_atomically(self.path / "request.json", request.model_dump_json(indent=1))

    def request(self) -> Request:
        return Request.model_validate_json((self.path / "request.json").read_bytes())

    def write_report(self, report: RankReport) -> None:
        write_atomically(self.report_path(report.rank), report.model_dump_json())

    def reports(self) -> list[RankReport]:
        return list(map(RankReport.model_validate_json, _numbered_files(self.path / "ranks")))

    def write_ending(self, ending: Ending) -> None:
        write_atomically(self.path / "nodes" / f"{ending.node}.json", ending.model_dump_json())

    def endings(self) -> list[Ending]:
        return list(map(Ending.model_validate_json, _numbered_files(self.path / "nodes")))

    def write_closing(self, closing: Ending) -> None:
        write_atomically(self.path / "closing.json", closing.model_dump_json())

    def closing(self) -> Ending | None:
        """How the whole job ended, by its scheduler's account."""
        path = self.path / "closing.json"
        return Ending.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_result(self, result: Result) -> None:
        write_atomically(self.path / "result.json", result.model_dump_json(indent=1))

    def result(self) -> Result | None:
        path = self.path / "result.json"
        return Result.model_validate_json(path.read_bytes()) if path.exists() else None

    def clear(self) -> None:
        """Remove what an earlier attempt left, so that none of it passes for the next one's."""
        for folder in (self.path / "ranks", self.path / "nodes", self.checkpoint):
            shutil.rmtree(folder, ignore_errors=True)
        for name in ("result.json", "closing.json"):
            (self.path / name).unlink(missing_ok=True)
        if self.log.exists():
            self.log.replace(self.path / "previous.log")
