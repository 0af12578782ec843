"""What the planner and a checkpoint record of an item: its size, and the arrays that identify it."""

import numpy as np

from ..items import Size
from .families import ModelFamily
from .layouts.rows import Geometry
from .sequences import ChatItem, TokenSequence
from .templates.template import ChatTemplate


def sequence_size(
    sequence: TokenSequence, geometry: Geometry, family: ModelFamily, template: ChatTemplate
) -> Size:
    tokens, width = len(sequence.ids) - geometry.shift, geometry.padded_length(sequence)
    trained_tokens = int(np.count_nonzero(sequence.trained[1:]))
    if not sequence.media:
        return Size(width, tokens, trained_tokens, squared_tokens=tokens**2)
    patches = family.patch_counts(sequence.media)
    return Size(
        width=width,
        tokens=tokens,
        trained_tokens=trained_tokens,
        media_tokens=int(np.count_nonzero(template.is_media(sequence.ids))),
        squared_tokens=tokens**2,
        patches=sum(patches),
        squared_patches=sum(count**2 for count in patches),
    )


def pair_size(chosen: Size, rejected: Size, *, packed: bool) -> Size:
    """Packed, the two answers lie in one row. Unpacked, each has its own, so the wider one counts."""
    total = Size._make(map(sum, zip(chosen, rejected, strict=True)))
    return total if packed else total._replace(width=max(chosen.width, rejected.width))


def identifying_arrays(item: ChatItem, template: ChatTemplate) -> list[np.ndarray]:
    arrays = []
    for sequence in item.sequences:
        # A run must resume on another day too, so the prompts don't count if they hold today's date.
        arrays.append(sequence.ids[sequence.trained] if template.writes_date else sequence.ids)
        arrays.append(sequence.trained)
        if sequence.weights is not None:
            arrays.append(sequence.weights)
    return arrays
