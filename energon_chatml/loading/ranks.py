"""Which data-parallel rank this process is."""

import logging
import sys
from dataclasses import dataclass

import torch.distributed as dist

from ..errors import UserError

logger = logging.getLogger("energon_chatml")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    #: The process group of exactly these ranks, if there is one.
    group: dist.ProcessGroup | None = None

    @classmethod
    def find(cls, group: dist.ProcessGroup | None, rank: int | None, world_size: int | None) -> "Ranks":
        """The given group or numbers, else Megatron's data-parallel group, else all of torch's ranks."""
        if rank is not None or world_size is not None:
            if group is not None:
                raise UserError("group is given beside rank and world_size. Give one or the other.")
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise UserError(
                    f"rank is {rank} and world_size {world_size}. Give both, with rank < world_size."
                )
            return cls(int(rank), int(world_size))
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return cls()
        group = _default_group() if group is None else group
        if dist.get_rank(group) < 0:
            raise UserError("This process isn't in group. Pass the data-parallel group that it belongs to.")
        return cls(dist.get_rank(group), dist.get_world_size(group), group)


def _default_group() -> dist.ProcessGroup | None:
    megatron = sys.modules.get("megatron.core.parallel_state")  # if it isn't imported, it isn't in use
    if megatron and megatron.is_initialized():
        return megatron.get_data_parallel_group()
    if dist.get_world_size() > 1 and dist.get_rank() == 0:
        logger.warning(
            "No group was given, so each of the %d ranks gets different data. That is wrong under tensor, "
            "pipeline or context parallelism: there, pass the data-parallel group as group=. Otherwise "
            "group=torch.distributed.group.WORLD silences this message.",
            dist.get_world_size(),
        )
    return dist.group.WORLD
