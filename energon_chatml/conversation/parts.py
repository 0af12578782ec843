"""The typed parts of a message: text, media, reasoning and calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .media_uses import take_duration, take_options, use_of
from .model import Media, Turn
from .reading import Reading
from .tools import add_calls
from .values import Fields, as_text, fields_of, malformed, take
from .weights import take_weight, weigh_parts

_TEXT_KEYS = ("text", "value", "content", "refusal")
# Each is a type of part, and also the key under which such a part holds its file.
_MEDIA_TYPES = {kind: (kind.value, f"{kind.value}_url", f"input_{kind.value}") for kind in Media}


def add_parts(turn: Turn, parts: list[Any], place: str, reading: Reading) -> None:
    """Add `parts` to a turn that has none yet, and whose own weight is known."""
    weights: list[float] = []
    for number, part in enumerate(parts, 1):
        part_place = f"part {number} of {place}"
        fields = {"text": part} if isinstance(part, str) else fields_of(part, part_place)
        # Qwen's own examples leave the type out: {"image": "a.jpg"}.
        part_type = str(fields.pop("type", None) or next(filter(PART_TYPES.__contains__, fields), "")).lower()
        if part_type not in PART_TYPES:
            rule = "it must be text, image, video, audio (or their _url forms), reasoning or a tool call"
            raise malformed(f"the type of {part_place}", part_type or part, rule)
        stated = take_weight(fields, part_place)
        weight = turn.weight if stated is None else stated * (turn.weight or 1)
        add = PART_TYPES[part_type]
        if add is _add_text and fields.keys().isdisjoint(_TEXT_KEYS) and part.keys().isdisjoint(_TEXT_KEYS):
            raise malformed(part_place, part, 'a text part must have a "text" or a "value"')
        if add in (_add_reasoning, _add_call) and weight != turn.weight:
            raise malformed(f"the weight of {part_place}", stated, "reasoning and calls take their turn's")
        if stated and turn.role != "assistant":
            reading.note("the weight of a prompt")
        add(turn, fields, part_place, reading)
        weights += [weight] * (len(turn.parts) - len(weights))
        reading.leave(fields, "part.")
    if turn.role == "assistant":
        weigh_parts(turn, weights)


def _add_text(turn: Turn, fields: Fields, place: str, _reading: Reading) -> None:
    text = take(fields, *_TEXT_KEYS)
    if text is not None and text != "":
        turn.parts.append(as_text(text, place))


def _add_media(kind: Media, turn: Turn, fields: Fields, _place: str, reading: Reading) -> None:
    use = use_of(
        take(fields, *_MEDIA_TYPES[kind], "source", "value", "content", "url", "path"), kind, reading
    )
    if kind is Media.VIDEO and "num_frames" in fields:
        fields.setdefault("nframes", fields.pop("num_frames"))
    take_options(fields, kind, use)
    if kind is Media.AUDIO:
        take_duration(fields, use)
    turn.parts.append(kind)
    reading.parts.append((kind, use))


def _add_reasoning(turn: Turn, fields: Fields, place: str, _reading: Reading) -> None:
    text = as_text(take(fields, "reasoning", "thinking", *_TEXT_KEYS), place)
    turn.reasoning = (turn.reasoning or "") + text


def _add_call(turn: Turn, fields: Fields, place: str, reading: Reading) -> None:
    if (call := take(fields, "value", "tool_call")) is None:
        call = fields.copy()
        fields.clear()
    add_calls(turn, call, place, reading)


#: For each type of part, the function that adds it to a turn and takes the keys that it understands.
PART_TYPES: dict[str, Callable[[Turn, Fields, str, Reading], None]] = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _add_text),
    **dict.fromkeys(("reasoning", "thinking"), _add_reasoning),
    **dict.fromkeys(("tool_call", "tool_use"), _add_call),
    **{name: partial(_add_media, kind) for kind, names in _MEDIA_TYPES.items() for name in names},
}
