"""Operators on tensors that have a shape and no data.

Most of torch's shape functions are Python, and slow. A model repeats the same few hundred calls,
so each result's layout is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload

from launch.worker.devices.operators import allocates, aten
from launch.worker.devices.values import KnownValues

META = torch.device("meta")

Recipe = Callable[[tuple[Any, ...]], Any]
"""Makes an operator's results again, from its arguments."""


class Shapes:
    def __init__(self) -> None:
        self.known = KnownValues()
        self._recipes: dict[Hashable, Recipe] = {}

    def compute(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.is_view or operator is aten._unsafe_view.default:
            return operator(*args, **kwargs)
        if self.known and (result := self.known.compute(operator, args, kwargs)) is not None:
            return result
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()  # no overflow, and a loss of 0
        if operator.namespace != "aten":
            coalesced = operator.namespace == "c10d" and "coalesced" in operator.name()
            return FakeWork().boxed() if coalesced else operator(*args, **kwargs)  # none for meta
        key = (operator, _signature(args), tuple(kwargs), _signature(kwargs.values()))
        if recipe := self._recipes.get(key):
            return recipe(args)
        if _only_writes(operator) and _first_tensor(args).is_meta:
            self._recipes[key] = _first if operator._schema.returns else _nothing
            return self._recipes[key](args)
        result = operator(*args, **kwargs)
        if allocates(operator) and (recipe := _recipe(result)):
            self._recipes[key] = recipe
        return result


def _signature(values: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (value.shape, value.stride(), value.dtype, value.is_meta)
            if isinstance(value, torch.Tensor)
            else _signature(value)
            if isinstance(value, list | tuple)
            else (type(value), value)
            for value in values
        ]
    )


def _only_writes(operator: OpOverload) -> bool:
    """Whether it does no more than change the data of its first argument."""
    written = operator._schema.arguments[0].alias_info
    reshapes = torch.Tag.inplace_view in operator.tags
    return bool(written and written.is_write) and not reshapes and not allocates(operator)


def _first_tensor(args: tuple[Any, ...]) -> torch.Tensor:
    return args[0][0] if isinstance(args[0], list) else args[0]


def _first(args: tuple[Any, ...]) -> Any:
    return args[0]


def _nothing(args: tuple[Any, ...]) -> None:
    return None


def _recipe(result: Any) -> Recipe | None:
    """How to make new tensors like these. None if one of them is not on the device."""
    single = isinstance(result, torch.Tensor)
    tensors = [result] if single else result
    if not all(tensor is None or tensor.is_meta for tensor in tensors):
        return None
    layouts: list[Any] = [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
    if single:
        return lambda args: _empty(*layouts[0])
    container = type(result)
    return lambda args: container(layout and _empty(*layout) for layout in layouts)


def _empty(shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=META)
