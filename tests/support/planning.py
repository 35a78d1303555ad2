"""The `plan` command, run in the test's own process."""

import contextlib
import io
import json
import shlex
from dataclasses import dataclass

from goingbig.cli.plan import main

MAIN_JOB = "--fp16 --recompute-granularity full --seq-length 512 --vocab-size 32000"


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """Standard output without its line breaks."""
        return " ".join(self.out.split())

    @property
    def commands(self):
        """The arguments of each `plan` command that the output suggests."""
        lines = self.out.replace("\\\n", " ").splitlines()
        suggested = [line.partition(" > ")[0] for line in lines if line.startswith("  plan")]
        return [shlex.split(line)[1:] for line in suggested]


def plan(args=""):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(shlex.split(args) if isinstance(args, str) else args)
        except SystemExit as stop:
            return Ran(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("plan did not exit")
