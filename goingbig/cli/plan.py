"""The `plan` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from goingbig import answers, catalogue
from goingbig.cli import options, text, views
from goingbig.cli.common import finish, print_json
from goingbig.questions import ask


def plan(flags: list[str], json: bool, **asked: Any) -> int:
    answer = answers.plan(ask(flags, **asked))
    if json:
        print_json(answer.to_json())
    else:
        text.show(views.plan_screen(answer))
    return 0 if answer.candidates else 1


def check(flags: list[str], json: bool, trace: bool, **asked: Any) -> int:
    question = ask(flags, **asked)
    found = answers.check(question, trace)
    if json:
        print_json(found.to_json())
    else:
        text.show(views.check_screen(question, found))
    return 0 if found.verdict == "fits" else 1


def devices(flags: list[str], json: bool) -> int:
    if json:
        print_json(catalogue.listing())
    else:
        text.show(views.devices_screen(catalogue.listing()))
    return 0


def main(args: Sequence[str] | None = None) -> None:
    own = list(sys.argv[1:] if args is None else args)
    cut = own.index("--") if "--" in own else len(own)
    own, flags = own[:cut], own[cut + 1 :]
    name = f"plan {own.pop(0)}" if own[:1] in (["check"], ["devices"]) else "plan"
    command: Any = {"plan": plan, "plan check": check, "plan devices": devices}[name]
    finish(name, lambda: command(flags, **options.parse(name, own)))
