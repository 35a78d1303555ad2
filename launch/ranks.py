"""The command that starts a trial's ranks on one node."""

from __future__ import annotations

import os
import site
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from launch.folder import TrialFolder
from launch.trial import Request

CODE_ROOT = Path(__file__).resolve().parent.parent
"""The folder that holds our packages."""


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine's place in a trial."""

    index: int = 0
    count: int = 1
    master: str = "127.0.0.1"
    port: int


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def python_module(module: str, python: str = sys.executable) -> list[str]:
    """`-P` keeps the working folder off the import path, where a `launch.py` would shadow us."""
    return [python, "-P", "-m", module]


def with_our_code(environment: dict[str, str]) -> dict[str, str]:
    """The environment, changed so that a child imports this very copy of our code."""
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    if CODE_ROOT in (Path(folder).resolve() for folder in installed):
        return environment
    paths = filter(None, [str(CODE_ROOT), environment.get("PYTHONPATH")])
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


def command(trial: TrialFolder, node: Node) -> list[str]:
    request = trial.request()
    worker = [*python_module("launch.worker"), str(trial.path)]
    if request.device == "virtual":
        return worker
    return [
        *python_module("torch.distributed.run"),
        f"--nnodes={node.count}",
        f"--node-rank={node.index}",
        f"--nproc-per-node={request.job.gpus // node.count}",
        f"--master-addr={node.master}",
        f"--master-port={node.port}",
        "--max-restarts=0",
        "--no-python",
        *worker,
    ]


def environment(request: Request, node: Node) -> dict[str, str]:
    """The ranks' environment. What the user has set stands."""
    defaults = {
        "PYTHONUNBUFFERED": "1",  # a killed rank's last lines must reach the log
        "PYTHONFAULTHANDLER": "1",
        "PYTHONSAFEPATH": "1",  # `-P`, for the helpers that ranks start
    }
    if request.device == "virtual":
        defaults["OMP_NUM_THREADS"] = "1"
    if request.device == "cpu":
        defaults["OMP_NUM_THREADS"] = str(max(1, cores() * node.count // request.job.gpus))
    return defaults | dict(os.environ)


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
