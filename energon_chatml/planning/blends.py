"""From the datasets of a blend, with their weights or repetitions, to an order and its windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .lengths import Lengths
from .order import Member, Order
from .windows import Packing, WindowMaker

BLEND_UNITS = ("samples", "tokens", "trained_tokens")


class Share(NamedTuple):
    """A dataset's totals in the table of lengths, and what the blend asks for: a weight or repetitions."""

    items: int
    samples: int
    width: int
    tokens: int
    trained_tokens: int
    weight: float | None = None
    repetitions: float = 1


def window_maker(
    lengths: Lengths,
    shares: Sequence[Share],
    *,
    seed: int | None,
    blend_by: str = "samples",
    capacity: int | None = None,
    least_packed_items: int = 1,
    one_kind_in: int | None = None,
) -> WindowMaker:
    """With no `seed`, an epoch is each dataset once, in turn and in order. With no `capacity`, no packing."""
    ends = np.cumsum([share.items for share in shares]).tolist()
    ranges = [range(end - share.items, end) for share, end in zip(shares, ends, strict=True)]
    is_weighted = seed is not None and len(shares) > 1 and shares[0].weight is not None
    if is_weighted:
        members = _weighted_members(ranges, shares, blend_by)
    else:
        repetitions = [1 if seed is None else share.repetitions for share in shares]
        # The small addend keeps 0.29 repetitions of 100 samples from rounding down to 28.
        draws = [int(share.items * times + 1e-6) for share, times in zip(shares, repetitions, strict=True)]
        members = [Member(items, count, count) for items, count in zip(ranges, draws, strict=True)]

    if not any(member.draws_in_epoch for member in members):
        raise UserError("The repetitions leave less than one sample in an epoch. Raise them.")

    def amounts(items: np.ndarray) -> np.ndarray:
        return lengths.take(items)[blend_by]

    counts_tokens = is_weighted and blend_by != "samples"
    order = Order(members, seed, not is_weighted, amounts if counts_tokens else None)
    if capacity is None:
        return WindowMaker(lengths, order, None, one_kind_in)
    mean_width = np.average(
        [share.width / max(share.items, 1) for share in shares], weights=[m.draws_in_epoch for m in members]
    )
    return WindowMaker(lengths, order, Packing(capacity, float(mean_width), least_packed_items))


def _weighted_members(ranges: list[range], shares: Sequence[Share], blend_by: str) -> list[Member]:
    """An epoch of a weighted blend has as many samples, or tokens, as its datasets have together."""
    amounts = [max(getattr(share, blend_by), 1) for share in shares]
    weights = [share.weight or 0 for share in shares]
    members = []
    for items, amount, weight in zip(ranges, amounts, weights, strict=True):
        wanted = sum(amounts) * weight / sum(weights)
        draws = wanted * len(items) / amount
        members.append(Member(items, draws, draws if blend_by == "samples" else wanted))
    return members
