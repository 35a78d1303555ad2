"""The `plan` command."""

import sys
from collections.abc import Sequence
from typing import Any

import typer

from goingbig import answers, catalogue
from goingbig.cli import options as o
from goingbig.cli import text, views
from goingbig.cli.common import new_app, print_json, run
from goingbig.questions import Question, ask
from planner import flags

plan_app, check_app, devices_app = (new_app("") for _ in range(3))
USAGE = "[OPTIONS] [-- MEGATRON FLAGS]"


@plan_app.command(options_metavar=USAGE)
def plan(
    context: typer.Context,
    gpus: o.Gpus = None,
    gpu: o.Gpu = None,
    mem: o.Mem = None,
    gpus_per_node: o.GpusPerNode = None,
    network_gbps: o.NetworkGbps = None,
    neuron_cores: o.NeuronCores = None,
    instance: o.Instance = None,
    nodes: o.Nodes = None,
    headroom: o.Headroom = None,
    family: o.Family = None,
    stack: o.Stack = None,
    head_sizes: o.HeadSizes = None,
    aspect: o.Aspect = None,
    max_layers: o.MaxLayers = None,
    min_utilisation: o.MinUtilisation = None,
    top: o.Top = 5,
    json: o.Json = False,
) -> None:
    """Find what you can train on the devices you have. Fix what you know, with Megatron's flags
    after `--`, and the rest is searched. With no budget, it plans for this machine.

    \b
    Examples:
      plan --gpus 2 --mem 40G
      plan --gpus 2 --mem 40G -- --fp16 --seq-length 512
      plan --neuron-cores 32

    \b
    Other commands:
      plan check      Will this job fit, and why not?
      plan devices    The catalogue, and what this machine has.

    Exit status: 0 something fits, 1 nothing does, 2 bad input.
    """
    answer = answers.plan(_question(context, but=["json"]))
    if json:
        print_json(answer.to_json())
    else:
        text.show(views.plan_screen(answer))
    raise typer.Exit(0 if answer.candidates else 1)


@check_app.command(options_metavar=USAGE)
def check(
    context: typer.Context,
    gpus: o.Gpus = None,
    gpu: o.Gpu = None,
    mem: o.Mem = None,
    gpus_per_node: o.GpusPerNode = None,
    network_gbps: o.NetworkGbps = None,
    neuron_cores: o.NeuronCores = None,
    instance: o.Instance = None,
    nodes: o.Nodes = None,
    headroom: o.Headroom = None,
    family: o.Family = None,
    stack: o.Stack = None,
    trace: o.Trace = False,
    json: o.Json = False,
) -> None:
    """Say whether one job fits, and where its memory goes. A flag that is left out has
    Megatron's default.

    \b
    Example:
      plan check --gpus 2 --mem 40G -- --num-layers 32 --hidden-size 2048 \\
        --num-attention-heads 32 --seq-length 512 --micro-batch-size 1 --fp16

    Exit status: 0 fits, 1 any other verdict, 2 bad input.
    """
    question = _question(context, but=["trace", "json"])
    found = answers.check(question, trace)
    if json:
        print_json(found.to_json())
    else:
        text.show(views.check_screen(question, found))
    raise typer.Exit(0 if found.verdict == "fits" else 1)


@devices_app.command()
def devices(json: o.Json = False) -> None:
    """List the devices and instance types of the catalogue, and what this machine has.

    \b
    Example:
      plan devices --json
    """
    if json:
        print_json(catalogue.listing())
    else:
        text.show(views.devices_screen(catalogue.listing()))


def _question(context: typer.Context, but: Sequence[str]) -> Question:
    options: dict[str, Any] = {k: v for k, v in context.params.items() if k not in but}
    return ask(context.obj, **options)


def main(args: Sequence[str] | None = None) -> None:
    """Megatron's flags are cut off first, so that `--` means the same to every command."""
    own = list(sys.argv[1:] if args is None else args)
    cut = own.index("--") if "--" in own else len(own)
    own, megatron_flags = own[:cut], own[cut + 1 :]
    app, name = plan_app, "plan"
    if named := {"check": check_app, "devices": devices_app}.get(own[0] if own else ""):
        app, name = named, f"plan {own.pop(0)}"
    run(app, name, own, hint=_hint, obj=megatron_flags)


def _hint(unknown_option: str) -> str:
    if flags.canonical(unknown_option) in (*flags.BY_NAME, *flags.ALIASES, *flags.carried_flags()):
        return f"{unknown_option} is Megatron's flag. Put it after `--`, at the end."
    return ""
