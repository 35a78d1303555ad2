import errno
from pathlib import Path

from launch.folder import TrialFolder
from launch.trial import RankReport


def test_a_report_that_nfs_calls_stale_is_read_again(tmp_path, monkeypatch):
    trial = TrialFolder(tmp_path)
    for rank in (10, 9):
        trial.write_report(RankReport(rank=rank))
    read, failures = Path.read_bytes, [OSError(errno.ESTALE, "Stale file handle")]

    def flaky(path):
        if failures:
            raise failures.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", flaky)
    assert [report.rank for report in trial.reports()] == [9, 10]
