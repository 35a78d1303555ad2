"""Collectives that NCCL has and gloo lacks. Experts need them: ranks get unequal token counts."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch import Tensor

from launch.worker.devices.ledger import Ledger
from launch.worker.patches import replace, wrap


def apply(undo: ExitStack, ledger: Ledger) -> None:
    def all_gather(plain: Any, parts: list[Tensor], mine: Tensor, *args: Any, **kw: Any) -> Any:
        if all(part.shape == mine.shape for part in parts):
            return plain(parts, mine, *args, **kw)
        group = kw["group"]
        parts[group.rank()].copy_(mine)
        for rank, part in zip(dist.get_process_group_ranks(group), parts, strict=True):
            dist.broadcast(part, rank, group)
        return None

    def reduce_scatter(mine: Tensor, parts: list[Tensor], group: dist.ProcessGroup) -> None:
        with ledger.host():
            for rank, part in zip(dist.get_process_group_ranks(group), parts, strict=True):
                dist.all_reduce(total := part.clone(), group=group)
                if rank == dist.get_rank():
                    mine.copy_(total)

    wrap(undo, dist, "all_gather", all_gather)
    replace(undo, dist, "reduce_scatter", reduce_scatter)
