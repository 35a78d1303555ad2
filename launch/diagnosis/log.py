"""Reading a log of any size, and any bytes, in bounded memory."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from launch.diagnosis import signs
from launch.diagnosis.signs import EXCEPTION, SIGNS, Finding, Sign, Weight

BLOCK = 2**20
LONGEST_LINE = 2000  # characters kept of one line
OVERLAP = 4 * LONGEST_LINE  # of blocks, so that a message on the border is whole in one of them
CONTEXT_LINES = 8

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# torchrun's own exceptions say only that a rank failed.
_EXCEPTION = re.compile(
    rb"^(?:\[\w+\]: ?)?(?![\w.]*(?:ChildFailedError|SignalException))"
    rb"[A-Za-z_][\w.]*(?:Error|Exception|Interrupt)(?::|\r?$)",
    re.MULTILINE,
)
_TORCHRUN_STEPS_IN = re.compile(
    r"^.{0,300}elastic.multiprocessing.api(?:\.py:\d+\] |:)(?:Sending|failed)", re.MULTILINE
)
_RANK_EXIT = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)")


def _text(raw: bytes) -> str:
    return _COLOUR.sub("", raw.decode(errors="replace"))


def lines(path: Path) -> Iterator[str]:
    """The log's lines. One that is longer than a block comes in pieces."""
    if path.exists():
        with path.open("rb") as file:
            while line := file.readline(BLOCK):
                yield _text(line).rstrip("\r\n")


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - BLOCK))
        return _text(file.read(BLOCK))


def last_words(path: Path) -> list[str]:
    """The log's last lines, before those of torchrun, which never name the cause."""
    text = _TORCHRUN_STEPS_IN.split(_tail(path), maxsplit=1)[0]
    return text[-LONGEST_LINE:].splitlines()[-CONTEXT_LINES:]


def rank_exits(path: Path) -> dict[int, int]:
    """Each failed rank's exit code, from torchrun's summary. Negative for a signal."""
    exits = {int(rank): int(code) for rank, code in _RANK_EXIT.findall(_tail(path))}
    return {rank: code for rank, code in exits.items() if code != -signal.SIGTERM} or exits


def classify(message: str) -> Finding | None:
    """What an exception's message, or a piece of a log, shows. None if nothing that we know."""
    return _first_cause([message.encode(errors="replace")])


def scan(path: Path) -> Finding | None:
    """The first cause in the log, or failing that the best lesser sign."""
    return _first_cause(_blocks(path)) if path.exists() else None


def _blocks(path: Path) -> Iterator[bytes]:
    """Whole lines, and each block begins with the end of the one before."""
    with path.open("rb") as file:
        before = b""
        while block := file.read(BLOCK):
            block = before + block + b"".join(file.readline(LONGEST_LINE) for _ in range(4))
            yield block
            before = block[-OVERLAP:]
            before = before[before.find(b"\n") + 1 :]


def _first_cause(blocks: Iterable[bytes]) -> Finding | None:
    best: Finding | None = None
    for block in blocks:
        to_beat = best.sign.weight if best else -1
        found = [hit for s in SIGNS if s.weight > to_beat for hit in _first_hits(block, s)]
        if to_beat < Weight.HINT:
            found += _first_exception(block)
        for _, finding in sorted(found, key=lambda hit: hit[0]):
            if best is None or finding.sign.weight > best.sign.weight:
                best = finding
        if best and best.sign.weight == Weight.CAUSE:
            break
    return best


def _first_hits(block: bytes, sign: Sign) -> Iterator[tuple[int, Finding]]:
    """For each key, the lines that have it, up to the first that is no look-alike."""
    for key in map(str.encode, sign.keys):
        position = block.find(key)
        while position >= 0:
            if finding := _read_at(block, position, sign):
                yield position, finding
                if finding.sign.weight == sign.weight:
                    break
            position = block.find(key, position + 1)


def _first_exception(block: bytes) -> list[tuple[int, Finding]]:
    """The first exception that has no key: those that have one are judged by it."""
    if b"Error" in block or b"Exception" in block or b"Interrupt" in block:
        for found in _EXCEPTION.finditer(block):
            finding = _read_at(block, found.start(), EXCEPTION)
            if finding and not any(key in finding.line for sign in SIGNS for key in sign.keys):
                return [(found.start(), finding)]
    return []


def _read_at(block: bytes, position: int, sign: Sign) -> Finding | None:
    before = re.split(rb"\r?\n|\r", block[max(0, position - LONGEST_LINE) : position])
    rest, _, following = block[position : position + LONGEST_LINE].partition(b"\n")
    line = _text(before[-1][-LONGEST_LINE // 4 :] + rest).rstrip()
    finding = signs.read(sign, line, _text(following))
    context = (*map(_text, before[-CONTEXT_LINES:-1]), line)
    return finding and replace(finding, context=context)
