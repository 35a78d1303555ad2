"""The few shape-only tensors whose values matter.

In a mixture of experts, the size of a tensor depends on where the router sent the tokens. So the
routing map is given real values, and whatever is computed from it alone has them too.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from launch.worker.devices.operators import aten

ALL_GATHER = torch.ops.c10d._allgather_base_.default


class KnownValues:
    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __bool__(self) -> bool:
        return bool(self._storages)

    def remember(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = torch.UntypedStorage(storage.nbytes())
        weakref.finalize(storage, self._storages.pop, id(storage), None)
        self._values(tensor).copy_(values)

    def compute(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's result if it follows from known values, else None."""
        if operator is aten.masked_select.default and self._knows(args[1]):
            return args[0].new_empty(int(self._values(args[1]).count_nonzero()))
        if operator is ALL_GATHER and self._knows(args[1]):  # every rank routes as this one does
            mine = self._values(args[1]).flatten()
            self.remember(args[0], mine.repeat(args[0].numel() // len(mine)).view_as(args[0]))
            return None
        if not (args and self._knows(args[0])) or operator.namespace != "aten":
            return None
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not all(map(self._knows, tensors)):
            return None
        on_host = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
        values = operator(*tree_map_only(torch.Tensor, self._values, args), **on_host)
        if operator is aten._local_scalar_dense.default or str(kwargs.get("device")) == "cpu":
            return values
        result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not self._knows(result):
            self.remember(result, values)
        return result

    def _knows(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and id(value.untyped_storage()) in self._storages

    def _values(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = self._storages[id(tensor.untyped_storage())]
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype).set_(storage, *layout)
