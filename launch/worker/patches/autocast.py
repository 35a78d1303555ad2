"""CUDA's automatic mixed precision, for devices that stand in for a GPU.

Torch has none for shape-only tensors, and on a CPU it follows other rules. These are CUDA's
(aten/src/ATen/autocast_mode.h), for the functions that BERT and GPT-2 call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

IN_HALF = {functional.linear, torch.matmul, torch.addmm}
IN_FP32 = {functional.layer_norm, functional.softmax}


class Autocast(TorchFunctionMode):
    def __init__(self, half: torch.dtype) -> None:
        super().__init__()
        self.half = half

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in IN_HALF or func in IN_FP32:
            dtype = self.half if func in IN_HALF else torch.float32
            args = tuple(arg.to(dtype) if isinstance(arg, torch.Tensor) else arg for arg in args)
        return func(*args, **kwargs or {})
