import random
import tracemalloc

import pytest

from launch.diagnosis import log

OOM = b"CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 3.00 GiB already allocated)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "output.log"


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [2**25, pytest.param(2**30, marks=pytest.mark.slow)])
def test_a_huge_log_without_line_ends_is_read_in_bounded_memory(path, size):
    with path.open("wb") as file:
        file.seek(size)  # a hole, which takes no disk
        file.write(OOM)
    (finding, count), peak = peak_bytes(lambda: (log.scan(path), sum(1 for _ in log.lines(path))))
    assert finding.allocation.requested_mib == 2048
    assert len(finding.line) <= 2 * log.LONGEST_LINE
    assert count > 1
    assert peak < 10 * log.BLOCK


def test_invalid_bytes_colours_and_progress_bars(path):
    noise = random.Random(0).randbytes(50_000)
    path.write_bytes(noise + b"\r\n 50%\r\x1b[31m[rank3]: \xff" + OOM + b"\x1b[0m\r\n" + noise)
    finding = log.scan(path)
    assert (finding.rank, finding.line) == (3, "\ufffd" + OOM.decode())
    assert any(OOM.decode() in line for line in log.lines(path))


@pytest.mark.parametrize("filler", [b"x", b"\n"])
def test_a_message_on_the_border_of_two_blocks_is_whole(path, filler, monkeypatch):
    monkeypatch.setattr(log, "BLOCK", 20_000)
    line = b"\n[rank3]: " + OOM + b"\n"
    for before in range(log.BLOCK - 100, log.BLOCK + 4 * log.LONGEST_LINE + 100, 37):
        path.write_bytes(filler * before + line)
        finding = log.scan(path)
        assert (finding.rank, finding.allocation.allocated_mib) == (3, 3072), before


def test_a_missing_log_is_an_empty_one(path):
    assert (log.scan(path), list(log.lines(path)), log.rank_exits(path)) == (None, [], {})
