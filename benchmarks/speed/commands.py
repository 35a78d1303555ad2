"""The time and memory of `plan` as a whole process, from its start to its last line."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

MOST_MIB = 1024
MOST_GROWTH = 3  # in time, for ten times the GPUs

# Each command, its exit status, and the seconds that it may take if it has a target.
COMMANDS = [
    ("--gpus 2 --mem 40G", 0, 1),
    ("--model gpt3-175b --gpu A100-80GB --gpus 1024", 0, 2),
    ("--gpu H100 --gpus 16384", 0, 5),
    ("--gpu H100 --gpus 1000000", 2, 1),
    ("--gpu H100 --gpus 512 --tokens 1T --days 30", 0, None),
    ("--model llama3-70b --gpu H100", 0, None),
    ("--model llama3-70b --gpu any", 0, None),
    ("--model llama3-8b --gpu H100 --gpus 8 --maximize seq-length", 0, None),
    ("--model deepseek-v3 --gpu H100 --gpus 2048", 0, None),
    (
        "check --model llama3-8b --gpu H100 --gpus 8 -- --seq-length 8192 --micro-batch-size 4",
        1,
        None,
    ),
]
GROWING = ["--gpu H100 --gpus {}", "--model gpt3-175b --gpu H100 --gpus {}"]
COUNTS = [(96, 960), (1024, 10_240), (12_288, 122_880)]


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float


def report(repeats: int) -> list[str]:
    missed = []
    print(f"{'Wall s':>7}{'CPU s':>7}{'MiB':>6}{'Target':>8}")
    for args, status, most_s in COMMANDS:
        cost = measure(args, status, repeats)
        target = f"{most_s} s" if most_s else ""
        print(f"{cost.wall_s:7.2f}{cost.cpu_s:7.2f}{cost.peak_mib:6.0f}{target:>8}  plan {args}")
        if cost.peak_mib > MOST_MIB or cost.wall_s > (most_s or cost.wall_s):
            missed.append(f"plan {args}")
    print(f"\nWall time for ten times the GPUs; the target is under {MOST_GROWTH} x")
    for args in GROWING:
        for counts in COUNTS:
            few, many = (measure(args.format(count), 0, repeats).wall_s for count in counts)
            both = args.format("{} to {}".format(*counts))
            print(f"{few:7.2f}{many:7.2f}{many / few:6.1f} x  plan {both}")
            missed += [f"plan {both}"] * (many / few >= MOST_GROWTH)
    return missed


def measure(args: str, status: int, repeats: int) -> Cost:
    return Cost(*map(median, zip(*(_once(args, status) for _ in range(repeats)), strict=True)))


def _once(args: str, status: int) -> Cost:
    command = [sys.executable, "-c", "from goingbig.cli.plan import main; main()"]
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, *shlex.split(args)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        complaint = process.stderr.read()
        _, ended, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ended)
    if process.returncode != status or "Traceback" in complaint:
        raise SystemExit(f"plan {args} ended with status {process.returncode}: {complaint}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Cost(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit
    )
