"""Ctrl-C and its like: ending on them, and holding them back while a job is submitted."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def like_ctrl_c() -> AbstractContextManager[None]:
    """SIGTERM and SIGHUP raise KeyboardInterrupt too. Under nohup, SIGHUP stays ignored."""
    return _swapped(signal.SIG_DFL, signal.default_int_handler, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def held_back() -> Iterator[None]:
    """One interrupt waits until the block has ended. A second gets through at once."""
    held: list[int] = []

    def hold(number: int, _frame: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    with _swapped(signal.default_int_handler, hold, *SIGNALS):
        yield
    if held:
        raise KeyboardInterrupt


@contextmanager
def _swapped(old: Any, new: Any, *signals: signal.Signals) -> Iterator[None]:
    """Those of the signals that have the old handler get the new one for a while."""
    in_main = threading.current_thread() is threading.main_thread()
    ours = [number for number in signals if in_main and signal.getsignal(number) is old]
    for number in ours:
        signal.signal(number, new)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, old)
