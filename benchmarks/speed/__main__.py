"""Measure the planner's speed against its targets. Exits with 1 if one is missed."""

from __future__ import annotations

import argparse
import os
import platform
import sys

from benchmarks.speed import commands, rates


def main() -> int:
    # In this order, since a child's peak memory starts from that of its parent.
    parts = {"commands": commands.report, "rates": rates.report}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--repeats", type=int, default=5, help="each figure is their median")
    options = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    missed = []
    for name in [options.only] if options.only else parts:
        print()
        missed += parts[name](options.repeats)
    print("\nMissed: " + "; ".join(missed) if missed else "\nEvery target is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
