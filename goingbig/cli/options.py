"""The options and the help of `plan` and its two sub-commands.

They use argparse, since importing typer would take a third of the second that `plan` may take.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from planner import flags
from planner.errors import InputError, did_you_mean

PLAN_HELP = """\
Find what you can train on the devices you have. Fix what you know, with
Megatron's flags after `--`, and the rest is searched. With no budget, it plans
for this machine.

Examples:
  plan --gpus 2 --mem 40G
  plan --gpus 2 --mem 40G -- --fp16 --seq-length 512
  plan --neuron-cores 32

Other commands:
  plan check      will this job fit, and why not
  plan devices    the catalogue, and what this machine has

Exit status: 0 something fits, 1 nothing does, 2 bad input."""

CHECK_HELP = """\
Say whether one job fits, and where its memory goes. A flag that is left out has
Megatron's default.

Examples:
  plan check --gpus 2 --mem 40G -- --num-layers 32 --hidden-size 2048 \\
    --num-attention-heads 32 --seq-length 512 --micro-batch-size 1 --fp16

Exit status: 0 fits, 1 any other verdict, 2 bad input."""

DEVICES_HELP = """\
List the catalogue's devices and instance types, and what this machine has.

Example:
  plan devices --json"""

Option = tuple[str, str, str]  # its spellings, what stands for its value, and its help

BUDGET: list[Option] = [
    ("--gpus", "N", "how many devices"),
    ("--gpu", "NAME", "a device that `plan devices` lists"),
    ("--mem", "SIZE", "memory of each device; 40G alone means an A100"),
    ("--gpus-per-node", "N", "devices in a node (default: 8)"),
    ("--network-gbps", "X", "a node's network, in Gbit/s"),
    ("--neuron-cores", "N", "how many NeuronCores"),
    ("--instance", "TYPE", "an AWS or Azure instance type"),
    ("--nodes", "N", "how many nodes or instances"),
    ("--headroom", "SIZE", "memory to keep free, such as 2G or 5%%"),
]
JOB: list[Option] = [
    ("--family", "NAME", "gpt (default) or bert"),
    ("--stack", "NAME", "megatron-core (default), megatron-lm-2023 or megatron-lm-2021"),
]
SEARCH: list[Option] = [
    ("--head-sizes", "LIST", "head sizes to try (default: 64,80,96,128)"),
    ("--aspect", "LOW:HIGH", "hidden size over layers (default: 32:256)"),
    ("--max-layers", "N", "the most layers (default: 256)"),
    ("--min-utilisation --min-utilization", "X", "leave out slower layouts (default: 0.1)"),
    ("--top", "N", "how many choices to show (default: 5)"),
]
TRACE: Option = ("--trace", "", "run Megatron Core at full size on shape-only tensors")
JSON: Option = ("--json", "", "print JSON and nothing else")

COMMANDS: dict[str, tuple[str, str, dict[str, list[Option]]]] = {
    "plan": (
        "[OPTIONS] [-- MEGATRON FLAGS]",
        PLAN_HELP,
        {"budget": BUDGET, "job": JOB, "search": SEARCH, "output": [JSON]},
    ),
    "plan check": (
        "[OPTIONS] [-- MEGATRON FLAGS]",
        CHECK_HELP,
        {"budget": BUDGET, "job": [*JOB, TRACE], "output": [JSON]},
    ),
    "plan devices": ("[--json]", DEVICES_HELP, {"output": [JSON]}),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


def parse(command: str, args: Sequence[str]) -> dict[str, Any]:
    """The values of a command's options, by their Python names."""
    usage, description, groups = COMMANDS[command]
    parser = _Parser(
        prog=command,
        usage=f"{command} {usage}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for names, metavar, help in options:
            kind = {"N": whole_number, "X": number}.get(metavar, str)
            how: dict[str, Any] = {"metavar": metavar, "type": kind}
            group.add_argument(
                *names.split(), help=help, **how if metavar else {"action": "store_true"}
            )
    values, unknown = parser.parse_known_args(args)
    if unknown:
        known = [option[0].split()[0] for options in groups.values() for option in options]
        raise InputError(_about_unknown(command, unknown[0].partition("=")[0], known))
    return vars(values)


def whole_number(text: str) -> int:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def number(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _about_unknown(command: str, word: str, known: list[str]) -> str:
    if not word.startswith("-"):
        if word in ("check", "devices"):
            return f"Put `{word}` first, as in `plan {word} --json`."
        hint = did_you_mean(word, ["check", "devices"])
        return f"Did not expect {word!r}.{hint} See `{command} --help`."
    if flags.canonical(word) in (*flags.BY_NAME, *flags.ALIASES, *flags.carried_flags()):
        return f"{word} is one of Megatron's flags. Put those at the end, after `--`."
    return f"There is no option {word}.{did_you_mean(word, known)} See `{command} --help`."
