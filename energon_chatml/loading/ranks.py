"""Which data-parallel rank this process is."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UserError


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    #: The process group of exactly these ranks, if there is one.
    group: Any = None

    @classmethod
    def find(cls, rank: int | None, world_size: int | None) -> "Ranks":
        """The given numbers, else Megatron's data-parallel group, else torch.distributed, else alone."""
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise UserError(
                    f"rank is {rank} and world_size {world_size}. Give both, with rank < world_size."
                )
            return cls(rank, world_size)
        if not (dist.is_available() and dist.is_initialized()):
            return cls(0, 1)
        megatron = sys.modules.get("megatron.core.parallel_state")  # if it isn't imported, it isn't in use
        group = (
            megatron.get_data_parallel_group() if megatron and megatron.is_initialized() else dist.group.WORLD
        )
        return cls(dist.get_rank(group), dist.get_world_size(group), group)

    def largest(self, value: int) -> int:
        """The largest of the group's values. Every rank must call this."""
        on_gpu = "gloo" not in dist.get_backend(self.group) and torch.cuda.is_available()
        tensor = torch.tensor(value, device="cuda" if on_gpu else "cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return int(tensor)
