"""The devices and workloads by name. Each is imported only when a trial asks for it."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from launch.trial import Request
from launch.worker.place import Place

if TYPE_CHECKING:
    from launch.worker.devices.base import Device
    from launch.worker.workloads.base import Workload

DEVICES = {
    "cuda": "cuda:Cuda",
    "cpu": "cpu:Cpu",
    "virtual": "virtual:Virtual",
}
WORKLOADS = {
    "gpt": "gpt:Gpt",
    "bert": "bert:Bert",
}


def make_device(request: Request, place: Place) -> Device:
    return resolve_name(f"launch.worker.devices.{DEVICES[request.device]}")(request, place)


def make_workload(request: Request, device: Device) -> Workload:
    """Megatron's workloads follow the job's family."""
    name = request.job.family if request.workload in ("gpt", "bert") else request.workload
    return resolve_name(f"launch.worker.workloads.{WORKLOADS[name]}")(request, device)
