"""What a row says about which text is trained, and joining messages that make one turn."""

from collections.abc import Sequence
from itertools import groupby

from ..errors import DataError
from .model import Media, Turn
from .values import Fields, as_flag, as_list, as_number, fields_of, malformed

_SCALES = ("weight", "loss_weight", "loss_scale", "loss", "train", "training", "trainable", "loss_mask")
_MASKS = ("masked", "mask")
WEIGHT_KEYS = frozenset((*_SCALES, *_MASKS))


def take_weight(fields: Fields, place: str) -> float | None:
    """The product of all the flags and weights in `fields`, or None if there are none."""
    weight = None
    for name in sorted(WEIGHT_KEYS.intersection(fields)):
        value = fields.pop(name)
        if value == "":
            continue
        flag = as_flag(value)
        if name in _MASKS and flag is None:
            raise malformed(f'"{name}" of {place}', value, "it must be true or false")
        factor = as_number(value, f'"{name}" of {place}') if flag is None else int(flag != (name in _MASKS))
        weight = factor if weight is None else weight * factor
    return weight


def weigh_parts(turn: Turn, weights: Sequence[float]) -> None:
    """Give each of the turn's parts the weight that it is to have in the loss."""
    highest = max(weights, default=turn.weight)
    if not (turn.reasoning or turn.tool_calls):
        turn.weight = highest
    elif highest and not turn.weight:
        raise _inseparable()
    factors = [weight / turn.weight if turn.weight else 1 for weight in weights]
    turn.part_weights = factors if any(factor != 1 for factor in factors) else []


def weigh_spans(turn: Turn, spans: object, place: str) -> None:
    """Axolotl's "train_detail". A span includes its `end_offset`, and text in no span isn't trained."""
    if len(turn.parts) != 1 or isinstance(text := turn.parts[0], Media):
        raise malformed(f"the content of {place}", turn.parts, 'with "train_detail" it must be one text')
    weights = [0.0] * len(text)
    for span in as_list(spans):
        fields = fields_of(span, f"a span of {place}")
        weight = take_weight(fields, f"a span of {place}")
        begin, end = fields.pop("begin_offset", None), fields.pop("end_offset", None)
        is_inside = isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= min(end, len(text) - 1)
        if fields or weight is None or not is_inside:
            rule = 'it must have just a "begin_offset" inside the text, an "end_offset" and "train"'
            raise malformed(f"a span of {place}", span, rule)
        weights[begin : end + 1] = [weight * (turn.weight or 1)] * len(text[begin : end + 1])
    turn.parts, run_weights, start = [], [], 0
    for weight, run in groupby(weights):
        end = start + len(list(run))
        turn.parts.append(text[start:end])
        run_weights.append(weight)
        start = end
    weigh_parts(turn, run_weights)


def join_answers(turns: list[Turn]) -> list[Turn]:
    """Neighbouring assistant messages are one turn, as long as they run: reasoning, text, calls."""
    joined: list[Turn] = []
    for turn in turns:
        if joined and turn.role == "assistant" == joined[-1].role and _continues(joined[-1], turn):
            _absorb(joined[-1], turn)
        else:
            joined.append(turn)
    return joined


def _continues(first: Turn, second: Turn) -> bool:
    if first.name and second.name and first.name != second.name:
        return False
    if first.tool_calls:
        return not (second.parts or second.reasoning)
    return not (first.parts and second.reasoning)


def _absorb(first: Turn, second: Turn) -> None:
    weights = [turn.weight * factor for turn in (first, second) for _, factor in turn.weighted_parts()]
    # Reasoning and calls have no weight of their own, so they decide the turn's.
    deciding = {turn.weight for turn in (first, second) if turn.reasoning or turn.tool_calls}
    if len(deciding) > 1:
        raise _inseparable()
    first.weight = deciding.pop() if deciding else second.weight
    first.parts = first.parts + second.parts
    first.tool_calls = first.tool_calls + second.tool_calls
    first.reasoning = (first.reasoning or "") + (second.reasoning or "") or None
    first.name = first.name or second.name
    weigh_parts(first, weights)


def _inseparable() -> DataError:
    return DataError(
        "malformed_row",
        "an answer leaves its reasoning or a call out of the loss, or weighs them differently, but they "
        "can only be weighed with the whole turn. Give them the turn's weight.",
    )
