"""Holding back Ctrl-C while a job is being submitted or cancelled."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def held_back() -> Iterator[None]:
    """One interrupt waits until the block has ended. A second gets through at once."""
    in_main = threading.current_thread() is threading.main_thread()
    ours = [n for n in SIGNALS if in_main and signal.getsignal(n) is signal.default_int_handler]
    held: list[int] = []

    def hold(number: int, _frame: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    for number in ours:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt
