"""A list of messages, in ShareGPT's, OpenAI's, Anthropic's, NeMo's or ms-swift's spelling, as turns."""

import json
from itertools import groupby, zip_longest

from .literals import read_literal
from .model import Turn
from .parts import PART_TYPES, add_parts
from .reading import Reading
from .tools import add_calls
from .values import Fields, as_text, fields_of, from_json, malformed, take
from .weights import take_weight, weigh_spans

_CALL_ROLES = ("function_call", "tool_call")
_TOOL_ROLES = ("tool", "observation", "observations", "function", "function_response", "tool_response")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", *_CALL_ROLES), "assistant"),
    **dict.fromkeys((*_TOOL_ROLES, "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_ASKERS, _ANSWERERS = ("user", "human", "input"), ("assistant", "gpt", "bot", "output")


def parse_messages(messages: object, reading: Reading) -> list[Turn]:
    messages = from_json(messages, "the list of messages")
    if isinstance(messages, dict) and all(isinstance(column, list) for column in messages.values()):
        # Hugging Face's Sequence feature stores a list of objects as an object of lists.
        messages = [dict(zip(messages, values, strict=False)) for values in zip_longest(*messages.values())]
    if not isinstance(messages, list) or not messages:
        raise malformed("the list of messages", messages, "it must be a list with at least one message")
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        if turn := _plain_turn(message):
            turns.append(turn)
        else:
            _add_message(turns, message, f"message {number}", reading)
    return turns


def exchange(prompt: object, answer: object, place: str) -> list[Turn]:
    prompt, answer = as_text(prompt, f"the prompt of {place}"), as_text(answer, f"the answer of {place}")
    return [Turn("user", [prompt] if prompt else []), Turn("assistant", [answer] if answer else [])]


def is_messages(value: object) -> bool:
    """Whether `value` is a message or a list of them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(name).lower() in ("role", "from") for name in first)


def decode_messages(value: object) -> object:
    """The messages, if `value` is a text that spells some out as JSON or Python does, or else `value`."""
    if type(value) is str and value.startswith(("[", "{")):
        match read_literal(value)[0]:
            # Other objects have a "role" or a "from" too, such as a list of staff or of mails.
            case [{"role": speaker} | {"from": speaker}, *_] as messages if is_speaker(speaker):
                return messages
            # A lone object may well be the answer itself, so it must be just an assistant's message.
            case {"role": "assistant", "content": _} | {"from": "gpt", "value": _} as message:
                return message
    return value


def is_speaker(name: object) -> bool:
    return str(name).strip().lower() in _ROLES


def _plain_turn(message: object) -> Turn | None:
    """Nearly all messages are just a role and a text, and take this short way."""
    if type(message) is not dict or len(message) != 2:
        return None
    role, text = message.get("role") or message.get("from"), message.get("content") or message.get("value")
    if type(role) is str and type(text) is str and role in _ROLES and role not in _CALL_ROLES:
        return Turn(_ROLES[role], [text])
    return None


def _add_message(turns: list[Turn], message: object, place: str, reading: Reading) -> None:
    fields = fields_of(message, place)
    speaker = take(fields, "role", "from")
    spelling = speaker.strip().lower().replace("-", "_") if isinstance(speaker, str) else ""
    if speaker is None and not (fields.keys().isdisjoint(_ASKERS) or fields.keys().isdisjoint(_ANSWERERS)):
        if system := take(fields, "system"):
            turns.append(Turn("system", [as_text(system, f"the system prompt of {place}")]))
        turns += exchange(take(fields, *_ASKERS), take(fields, *_ANSWERERS), place)
    elif spelling not in _ROLES:
        raise malformed(f"the role of {place}", speaker, f"it must be one of {', '.join(_ROLES)}")
    elif fields.get("type") in ("text", "image", "video", "audio") and isinstance(fields.get("value"), str):
        return _add_typed_message(turns, _ROLES[spelling], fields, place, reading)
    else:
        content = take(fields, *_CONTENT_KEYS)
        new = _turns_of(spelling, content, fields, place, reading)
        is_empty = content is None and not (new[0].tool_calls or new[0].reasoning)
        if is_empty and not _has_null_content(message):
            raise malformed(place, message, 'it must have a "content" or a "value"')
        turns += new
    return reading.leave(fields, "message.")


def _has_null_content(message: object) -> bool:
    return isinstance(message, dict) and any(str(name).lower() in _CONTENT_KEYS for name in message)


def _add_typed_message(turns: list[Turn], role: str, fields: Fields, place: str, reading: Reading) -> None:
    """NeMo gives each part of a turn as a message of its own."""
    turn = Turn(role, [])
    add_parts(turn, [fields], place, reading)
    if role == "user" and turns and turns[-1].role == "user":
        turns[-1].parts += turn.parts
    else:
        turns.append(turn)


def _turns_of(spelling: str, content: object, fields: Fields, place: str, reading: Reading) -> list[Turn]:
    turn = Turn(_ROLES[spelling], [])
    if turn.role in ("user", "tool") and isinstance(content, list) and any(map(_is_tool_result, content)):
        if take_weight(fields, place):
            reading.note("the weight of a prompt")
        return _split_tool_results(content, place, reading)
    _take_optional_fields(turn, fields, place, reading)
    if spelling in _CALL_ROLES:
        add_calls(turn, content, place, reading)
    elif turn.role == "tool" and not _is_text_or_parts(content):
        turn.parts.append(json.dumps(content, ensure_ascii=False, default=str))
    elif isinstance(content, list):
        add_parts(turn, content, place, reading)
    elif content is not None and content != "":
        turn.parts.append(as_text(content, f"the content of {place}"))
    if turn.role == "assistant" and (spans := take(fields, "train_detail", "training_detail")):
        weigh_spans(turn, spans, place)
    return [turn]


def _take_optional_fields(turn: Turn, fields: Fields, place: str, reading: Reading) -> None:
    weight = take_weight(fields, place)
    if turn.role == "assistant":
        turn.weight = 1 if weight is None else weight
    elif weight:
        reading.note("the weight of a prompt")
    if reasoning := take(fields, "reasoning_content", "reasoning", "thinking"):
        turn.reasoning = as_text(reasoning, f"the reasoning of {place}")
    if calls := take(fields, "tool_calls") or take(fields, "function_call"):
        add_calls(turn, calls, place, reading)
    if call_id := take(fields, "tool_call_id", "tool_use_id"):
        turn.tool_call_id = as_text(call_id, f"the tool_call_id of {place}")
    if name := take(fields, "name"):
        turn.name = as_text(name, f"the name of {place}")


def _is_text_or_parts(content: object) -> bool:
    if isinstance(content, list) and content:
        return all(isinstance(part, dict) and str(part.get("type")) in PART_TYPES for part in content)
    return content is None or isinstance(content, str)


def _is_tool_result(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _split_tool_results(parts: list[object], place: str, reading: Reading) -> list[Turn]:
    """Anthropic puts the results of calls among the parts of a user's message."""
    turns: list[Turn] = []
    for are_results, group in groupby(parts, _is_tool_result):
        if not are_results:
            turns.append(Turn("user", []))
            add_parts(turns[-1], list(group), place, reading)
            continue
        for result in group:
            fields = fields_of(result, place)
            del fields["type"]
            turns += _turns_of("tool", take(fields, "content"), fields, place, reading)
            reading.leave(fields, "part.")
    return turns
