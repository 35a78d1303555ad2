"""The trace against real GPUs: `python -m benchmarks.trace.measured [--all] [--explain ID]`.

The target is 3% on the standard runs with Megatron's local layers. `--all` adds the other runs
that the worker can trace, for which Transformer Engine has a stand-in.
"""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.trace.agreement import explain
from benchmarks.trace.stages import trace_stage, traced_peak_mib
from launch import support
from planner import flags, hardware
from planner.hardware import Cluster
from planner.job import Job

RUNS = Path(__file__).parents[1] / "accuracy" / "runs.jsonl"
TOLERANCE = 0.03

Run = dict[str, Any]


def traceable_runs() -> Iterator[tuple[Run, Job, Cluster]]:
    for run in map(json.loads, RUNS.read_text().splitlines()):
        if run["kind"] != "neuron" and run["stages"]:
            own = {name: run[name] for name in ("family", "stack", "gpus")}
            job = flags.make_job(flags.parse(shlex.split(run["args"])) | own)
            if not support.unsupported(job, "virtual"):
                yield run, job, Cluster(device=hardware.device(run["gpu"]), gpus=job.gpus)


def is_local(run: Run, job: Job) -> bool:
    return run["kind"] == "standard" and not job.transformer_engine


def errors(run: Run, job: Job, cluster: Cluster) -> Iterator[float]:
    """For each stage that was measured."""
    for stage in run["stages"]:
        if not (real := stage["peak_allocated_mib"]):
            continue
        report = trace_stage(job, cluster, stage["stage"])
        traced = traced_peak_mib(report)
        line = f"{real:9,.0f} {traced:9,.0f} {traced / real - 1:+7.1%}"
        for real_mib, traced_mib in (
            (stage["resident_mib"], report.resident_mib),
            (stage["peak_reserved_mib"], report.peak_reserved_mib),
        ):
            line += f" {traced_mib / real_mib - 1:+8.1%}" if real_mib and traced_mib else " " * 9
        print(f"{line}  {run['id']}, stage {stage['stage']} {report.reason}", flush=True)
        yield abs(traced / real - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--explain", metavar="ID", help="list one run's tensors")
    args = parser.parse_args()
    if args.explain:
        for run, job, cluster in traceable_runs():
            if run["id"] == args.explain:
                explain(job, cluster, run["stages"][0]["stage"], tensors=45)
        return 0
    print(" real MiB    traced   error  at rest reserved  run")
    found: dict[str, list[float]] = {"standard, local": []}
    for run, job, cluster in traceable_runs():
        if is_local(run, job) or args.all:
            kind = f"{run['kind']}, {'stand-in' if job.transformer_engine else 'local'}"
            found.setdefault(kind, []).extend(errors(run, job, cluster))
    for kind, all_ in found.items():
        print(
            f"{kind}: {len(all_)} stages, mean {sum(all_) / len(all_):.2%}, worst {max(all_):.2%}"
        )
    return 0 if max(found["standard, local"]) <= TOLERANCE else 1


if __name__ == "__main__":
    raise SystemExit(main())
