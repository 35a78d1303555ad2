"""What hardware achieves of its peak rates. These are all of the time model's fitted constants.

Each was fitted to the step times in `benchmarks/accuracy`, within the range that is usual for it.
"""

from __future__ import annotations

from planner import kernels
from planner.hardware import Device
from planner.job import Job

MATMUL = {"before Hopper": 0.85, "Hopper on": 0.72, "neuron": 0.6}
"""A large matrix product's share of the peak. Since Hopper, power limits the clock."""

TILED_ATTENTION = 0.55
"""Flash and fused attention's share of the peak."""

BANDWIDTH = 0.75
"""A streaming kernel's share of the memory bandwidth."""

LINK = 0.7
NETWORK = 0.8
"""A large collective's share of the link within a node, and of the network between nodes."""

HOP_S = 5e-6
"""The latency of one hop of a ring."""

KERNEL_S = 5e-6
"""The device's time to start and drain one kernel."""

LAUNCH_S = 30e-6
"""The host's time to launch one kernel from Python; a device that is faster has to wait."""

HIDDEN = 0.7
"""The share of an overlapped transfer that costs nothing; the rest slows the computation."""

HOST_ADAM_GB_S = 12
"""Gradients and weights cross PCIe and Adam runs on the CPU at this rate, for each rank. Assumed."""


def matmul_flops(job: Job, device: Device, *, fp8: bool = False) -> float:
    """Operations a second in a large matrix product."""
    if device.kind == "neuron":
        return peak_flops(job, device) * MATMUL["neuron"]
    share = MATMUL["Hopper on" if device.capability >= kernels.HOPPER else "before Hopper"]
    return peak_flops(job, device) * share * (2 if fp8 else 1)


def peak_flops(job: Job, device: Device) -> float:
    return (device.fp32_tflops if job.precision == "fp32" else device.half_tflops) * 1e12


def memory_bytes(device: Device) -> float:
    """Bytes a second to or from device memory."""
    return device.memory_gb_s * 1e9 * BANDWIDTH
