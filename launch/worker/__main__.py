"""`python -P -m launch.worker TRIAL_FOLDER`, on every rank of a trial."""

import os
import sys
from pathlib import Path

from launch.folder import TrialFolder
from launch.worker.run import run


def main() -> None:
    if len(sys.argv) != 2 or not (Path(sys.argv[1]) / "request.json").is_file():
        print("usage: python -P -m launch.worker TRIAL_FOLDER (with request.json)", file=sys.stderr)
        sys.exit(2)
    passed = run(TrialFolder(Path(sys.argv[1]).absolute()))
    sys.stdout.flush()
    sys.stderr.flush()
    # After a failure, a normal exit would wait for collectives that will never finish.
    os._exit(0 if passed else 1)


if __name__ == "__main__":
    main()
