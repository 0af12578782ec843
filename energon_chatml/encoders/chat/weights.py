"""How much each token counts in the loss: weights on the spans of a turn, and on whole samples."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from ...conversation import Media, Turn
from ...errors import DataError
from .sequences import ChatItem, TokenSequence
from .templates.template import Span
from .templates.thoughts import ANY_MARK

#: For each choice of `weigh_by`, the power of a sample's length by which its tokens' weights are divided.
LENGTH_POWERS = {"tokens": 0, "sqrt_tokens": 0.5, "samples": 1}
#: A sample with this many trained tokens keeps their weights. Megatron rounds the sum of a batch's weights
#: down to a whole number, which would be far off if each sample's summed to 1.
TYPICAL_TRAINED_TOKENS = 1024

_MEDIA = "\ufffc"  # stands for an image, a video or a clip among a turn's characters
_BETWEEN_RUNS = re.compile(f"({_MEDIA}|{ANY_MARK.pattern})")


def weigh_sample(sequences: list[TokenSequence], weigh_by: str) -> None:
    """Scale the weights of all the sequences that one sample gave."""
    trained_tokens = sum(int(np.count_nonzero(sequence.trained[1:])) for sequence in sequences)
    factor = np.float32((TYPICAL_TRAINED_TOKENS / max(trained_tokens, 1)) ** LENGTH_POWERS[weigh_by])
    for sequence in sequences:
        weights = np.ones(len(sequence.ids), np.float32) if sequence.weights is None else sequence.weights
        sequence.weights = weights * factor


def refuse_weights(items: list[ChatItem], layout_name: str) -> None:
    for item in items:
        for sequence in item.sequences:
            if sequence.weights is not None:
                raise DataError(
                    "unsupported_weights",
                    f"the sample has weights other than 0 and 1, and the {layout_name} layout has no "
                    'loss_mask to carry them. Use layout="megatron" or "bridge", or round them.',
                )


def weighted_spans(
    turn: Turn, text: str, answer: Span, escape: Callable[[str], str]
) -> list[tuple[int, int, float]]:
    """Stretches that cover `answer`, the turn's place in the escaped `text`, each with its weight.

    The turn's reasoning, calls and end token have the turn's own weight. A token that lies across two
    stretches, as " world" does in "Hello " and "world", belongs to the second.
    """
    parts = [(_MEDIA if isinstance(part, Media) else part, factor) for part, factor in turn.weighted_parts()]
    own_text = "".join(part for part, _ in parts)
    part_ends = list(itertools.accumulate(len(part) for part, _ in parts))
    spans: list[tuple[int, int, float]] = []

    def extend_to(end: int, weight: float) -> None:
        start = spans[-1][1] if spans else answer[0]
        if end <= start:
            return
        if spans and spans[-1][2] == weight:  # the last stretch grows
            start = spans.pop()[0]
        spans.append((start, end, weight))

    # What comes before the first run has the first part's weight if that part spells it out, as it can
    # "<think>". Otherwise the template wrote it, and it has the turn's weight.
    opening_factor = parts[0][1] if _BETWEEN_RUNS.match(own_text.lstrip()) else 1
    part = 0
    for offset, run, found in _located_runs(own_text, turn, text, answer, escape):
        while part_ends[part] <= offset:
            part += 1
        # What lies between two runs, such as "</think>", goes with the run before it.
        extend_to(found, spans[-1][2] if spans else turn.weight * opening_factor)
        while part_ends[part] < offset + len(run):
            extend_to(found + len(escape(run[: part_ends[part] - offset])), turn.weight * parts[part][1])
            part += 1
        extend_to(found + len(escape(run)), turn.weight * parts[part][1])
    extend_to(answer[1], turn.weight)
    return spans


def _located_runs(
    own_text: str, turn: Turn, text: str, answer: Span, escape: Callable[[str], str]
) -> Iterator[tuple[int, str, int]]:
    """Each run of the turn's text, after its offset in `own_text` and before its offset in `text`.

    A run is the stripped text between media and the marks of a thought. Templates copy it unchanged, while
    they may move the marks and change the space around them.
    """
    cursor, end = answer
    if turn.reasoning:  # it may quote the answer, so the search starts after it
        reasoning = escape(turn.reasoning.strip())
        if (found := text.find(reasoning, cursor, end)) >= 0:
            cursor = found + len(reasoning)
    offset = 0
    for number, piece in enumerate(_BETWEEN_RUNS.split(own_text)):
        if number % 2 == 0 and (run := piece.strip()):
            found = text.find(escape(run), cursor, end)
            if found < 0:
                raise DataError(
                    "template_refused",
                    f"the template changes or leaves out the text {run[:40]!r}, so its weight has no place. "
                    "Weigh the whole turn instead.",
                )
            yield offset + piece.index(run), run, found
            cursor = found + len(escape(run))
        offset += len(piece)
