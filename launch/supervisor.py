"""Runs a trial on one node, and sees to it that the trial ends: `python -m launch.supervisor`.

Every executor starts one supervisor on each node. It needs nothing from the sweep, so a trial
keeps its time limit, and leaves no process behind, also when the sweep has been killed.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from launch import processes, ranks
from launch.folder import TrialFolder
from launch.ranks import Node
from launch.trial import Ending

POLL_S = 0.25
LOOK_S = 1.0  # between looks at the reports, which may lie on a shared file system
GRACE_S = 3.0  # after the first death, for tracebacks to be printed
TEARDOWN_S = 60.0  # for ranks that have all passed to exit


class Supervisor:
    def __init__(self, trial: TrialFolder, node: Node) -> None:
        self.trial = trial
        self.node = node
        self.request = trial.request()
        self.ranks: dict[int, psutil.Process] = {}
        self.signalled: signal.Signals | None = None
        self.folder = trial.path.stat()

    def run(self) -> Ending:
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        started = time.monotonic()
        launcher = subprocess.Popen(
            ranks.command(self.trial, self.node),
            env=ranks.environment(self.request, self.node),
            stdin=subprocess.DEVNULL,
            preexec_fn=processes.end_with_parent,
        )
        try:
            why = self._watch(launcher, started + self.request.timeout_s)
            how = self._end_ranks(launcher)
        finally:
            processes.kill(processes.descendants)
        ending = Ending(node=self.node.index, seconds=time.monotonic() - started, **why, **how)
        if not self._folder_is_gone():
            self.trial.write_ending(ending)
        return ending

    def _on_signal(self, number: int, _frame: object) -> None:
        self.signalled = signal.Signals(number)

    def _watch(self, launcher: subprocess.Popen[bytes], time_limit: float) -> dict[str, Any]:
        """Wait until the trial is over. If we cut it short, give the outcome and the reason."""
        give_up, next_look = float("inf"), 0.0
        while not _has_exited(launcher, POLL_S) and not self.signalled:
            now = time.monotonic()
            if now > give_up:
                break
            if now > time_limit:
                reason = f"It was still running at its time limit of {self.request.timeout_s:g} s."
                return {"outcome": "timeout", "reason": reason}
            if now > next_look:
                if self._folder_is_gone():
                    return {"outcome": "cancelled", "reason": "Its folder was moved or deleted."}
                give_up, next_look = min(give_up, now + self._patience()), now + LOOK_S
        if self.signalled:
            reason = f"It was stopped from outside, by {self.signalled.name}."
            return {"outcome": "infrastructure", "reason": reason}
        return {}

    def _patience(self) -> float:
        """How much longer the ranks may run, given what has become of them."""
        self._find_ranks()
        dead = [rank for rank, process in self.ranks.items() if not processes.alive(process)]
        outcomes = {report.rank: report.outcome for report in self.trial.reports()}
        failed = set(outcomes.values()) - {"running", "passed"}
        if failed or any(outcomes.get(rank) != "passed" for rank in dead):
            return GRACE_S
        if any(ending.exit_code != 0 for ending in self.trial.endings()):  # on another node
            return GRACE_S
        if list(outcomes.values()).count("passed") == self.request.job.gpus:
            return TEARDOWN_S
        return float("inf")

    def _find_ranks(self) -> None:
        """A rank's helpers inherit its number, but come after it among our descendants."""
        if self.request.device == "virtual":
            return
        if len(self.ranks) < self.request.job.gpus // self.node.count:
            for process in processes.descendants():
                if (rank := processes.variable(process, "RANK") or "").isdigit():
                    self.ranks.setdefault(int(rank), process)

    def _end_ranks(self, launcher: subprocess.Popen[bytes]) -> dict[str, Any]:
        """Kill the ranks first, so that torchrun can still tell how the others died."""
        if launcher.poll() is not None:
            return {"exit_code": launcher.returncode}
        self._find_ranks()
        living = {rank: found for rank, found in self.ranks.items() if processes.alive(found)}
        frozen = [r for r in living if processes.status(living[r]) == psutil.STATUS_STOPPED]
        processes.kill(lambda: list(living.values()))
        if len(living) < len(self.ranks):
            _has_exited(launcher, GRACE_S)
        return {"killed_ranks": sorted(living), "frozen_ranks": sorted(frozen)}

    def _folder_is_gone(self) -> bool:
        try:
            return not os.path.samestat(self.folder, self.trial.path.stat())
        except FileNotFoundError:
            return True


def _has_exited(process: subprocess.Popen[bytes], within_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(within_s)
    return process.returncode is not None


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Run one node's ranks of a trial.",
        epilog="Example: python -m launch.supervisor out/trials/3 --nodes 2 --node 0 --master n1",
    )
    parser.add_argument("folder", type=Path, help="the trial's folder, which holds its request")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node", type=int, default=0, help="this node's index")
    parser.add_argument("--master", default="127.0.0.1", help="the address of node 0")
    parser.add_argument("--port", type=int, help="on node 0; by default a free one")
    args = parser.parse_args()
    port = args.port or ranks.free_port()
    node = Node(index=args.node, count=args.nodes, master=args.master, port=port)
    os.environ.pop("RANK", None)  # only our ranks may look like ranks
    ending = Supervisor(TrialFolder(args.folder.absolute()), node).run()
    return 0 if ending.exit_code == 0 else 1


if __name__ == "__main__":
    raise SystemExit(main())
