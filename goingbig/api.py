"""The Python API. It takes the options of `plan` and returns what `--json` prints.

The planner is imported on first use, since `sweep` passes through this package too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Flags = str | Sequence[str] | Mapping[str, Any]


def plan(flags: Flags = (), **options: Any) -> dict[str, Any]:
    """Search for jobs that fit, as the command `plan` does.

    `flags` are Megatron's: a string, a list of words, or a mapping. `options` are those of the
    command, with underscores; `--from` is `source` and `--set` is `variables`.

    >>> plan("--fp16", gpus=2, mem="40G")["candidates"][0]["verdict"]
    'fits'
    """
    from goingbig import answers, documents, questions
    from goingbig.options import convert

    return documents.of_plan(answers.plan(questions.ask(flags, **convert("plan", options))))


def check(flags: Flags = (), **options: Any) -> dict[str, Any]:
    """Judge one job, as the command `plan check` does. Its script or log is `source`."""
    from goingbig import checks, documents, questions
    from goingbig.options import convert

    options = convert("plan check", options)
    trace = options.pop("trace", False)
    return documents.of_check(checks.check(questions.ask(flags, searching=False, **options), trace))


def devices() -> dict[str, Any]:
    """The catalogue, and what this machine has, as `plan devices` lists them."""
    from goingbig import catalogue

    return catalogue.listing()


def frame(answer: Mapping[str, Any]) -> pd.DataFrame:
    """The answer of `plan` or `check` as a table: a row a job, with the columns of `--csv`."""
    import pandas as pd

    from goingbig import documents

    rows = documents.rows(answer.get("candidates", [answer]))
    return pd.DataFrame(rows, columns=documents.COLUMNS)
