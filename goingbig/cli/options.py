"""The options of `plan` and `plan check`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

Gpus = Annotated[int | None, Option(metavar="N", help="How many devices.")]
Gpu = Annotated[str | None, Option(metavar="NAME", help="A device of `plan devices`.")]
Mem = Annotated[str | None, Option(metavar="SIZE", help="Memory of each device, such as 40G.")]
GpusPerNode = Annotated[int | None, Option(metavar="N", help="Devices in a node.  [default: 8]")]
NetworkGbps = Annotated[float | None, Option(metavar="RATE", help="A node's network, in Gbit/s.")]
NeuronCores = Annotated[int | None, Option(metavar="N", help="How many NeuronCores.")]
Instance = Annotated[str | None, Option(metavar="TYPE", help="An AWS or Azure instance type.")]
Nodes = Annotated[int | None, Option(metavar="N", help="How many nodes or instances.")]
Headroom = Annotated[
    str | None, Option(metavar="SIZE", help="Memory to keep free, such as 2G or 5%.")
]

Family = Annotated[str | None, Option(metavar="NAME", help="gpt or bert.  [default: gpt]")]
Stack = Annotated[
    str | None,
    Option(metavar="NAME", help="megatron-core (default), megatron-lm-2023 or megatron-lm-2021."),
]

HeadSizes = Annotated[
    str | None, Option(metavar="LIST", help="Head sizes to try.  [default: 64,80,96,128]")
]
Aspect = Annotated[
    str | None, Option(metavar="LOW:HIGH", help="Hidden size over layers.  [default: 32:256]")
]
MaxLayers = Annotated[int | None, Option(metavar="N", help="The most layers.  [default: 256]")]
MinUtilisation = Annotated[
    float | None,
    Option(
        "--min-utilisation",
        "--min-utilization",
        metavar="SHARE",
        help="Leave out slower layouts.  [default: 0.1]",
    ),
]
Top = Annotated[int, Option(metavar="N", help="How many choices to show.")]

Trace = Annotated[
    bool, Option("--trace", help="Run Megatron Core at full size on shape-only tensors.")
]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
