"""This machine's accelerators, by the names that confine a trial to some of them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile

import pynvml

from launch.trial import Request

VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "neuron": "NEURON_RT_VISIBLE_CORES"}


@contextmanager
def nvml() -> Iterator[None]:
    """Raises `pynvml.NVMLError` where there is no driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def visible(request: Request, environment: Mapping[str, str]) -> list[str]:
    """The GPUs or NeuronCores that we may use."""
    listed = environment.get(VARIABLES[request.device])
    if listed is None:
        count = _gpu_count() if request.device == "cuda" else request.cluster.gpus
        return [str(index) for index in range(count)]
    names = [name.strip() for name in listed.split(",")]
    if request.device == "cuda":  # CUDA stops at the first entry that is no device, such as -1
        return list(takewhile(lambda name: name[:1].isalnum(), names))
    spans = [name.split("-") for name in names if name]
    return [str(core) for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]


def _gpu_count() -> int:
    with suppress(pynvml.NVMLError), nvml():
        return pynvml.nvmlDeviceGetCount()
    return 0


def choose(names: list[str], taken: Collection[str], count: int) -> list[str] | None:
    """Free devices: an aligned block if there is one, since neighbours share the fastest links."""
    blocks = [names[start : start + count] for start in range(0, len(names), count)]
    free = [name for name in names if name not in taken]
    choices = (block for block in (*blocks, free[:count]) if len(set(block) & set(free)) == count)
    return next(choices, None)


def confine(request: Request, names: list[str]) -> dict[str, str]:
    """The environment in which a trial sees only these devices."""
    if request.device == "neuron":
        return {VARIABLES["neuron"]: f"{names[0]}-{names[-1]}" if names[1:] else names[0]}
    numbered_by_nvml = VARIABLES["cuda"] not in os.environ
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if numbered_by_nvml else {}
    return {VARIABLES["cuda"]: ",".join(names)} | order
