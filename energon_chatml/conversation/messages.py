"""One message, in ShareGPT's, OpenAI's or LLaMA-Factory's spelling, as a turn."""

import json
from typing import Any

from .model import Media, ToolCall, Turn
from .values import as_list, as_text, fields_of, first_of, from_json, malformed

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_MEDIA_PARTS = {
    name: kind for kind in Media for name in (kind.value, f"{kind.value}_url", f"input_{kind.value}")
}

#: For each kind, one entry for each typed part: the file that the part names, or None.
Payloads = dict[Media, list[Any]]


def parse_message(message: Any, place: str, payloads: Payloads) -> Turn:
    """Parse `message`, and append what its typed media parts refer to onto `payloads`."""
    fields = fields_of(message, place)
    speaker = first_of(fields, "role", "from")
    spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
    if spelling not in _ROLES:
        raise malformed(f"the role of {place}", speaker, f"it must be one of {', '.join(_ROLES)}")
    turn = Turn(_ROLES[spelling], [])

    content = first_of(fields, "content", "value", "text", "refusal")
    if spelling in _CALL_ROLES:
        _add_calls(turn, content, place)
    elif turn.role == "tool" and not _is_text_or_parts(content):
        turn.parts.append(_tool_result_text(content))
    elif isinstance(content, list):
        for number, part in enumerate(content, 1):
            _add_part(turn, part, f"part {number} of {place}", payloads)
    elif content is not None:
        _add_text(turn, as_text(content, f"the content of {place}"))

    if len(fields) > 2 or content is None:
        _add_optional_fields(turn, fields, place)
    if content is None and not (turn.tool_calls or turn.reasoning or _has_null_content(message)):
        raise malformed(place, message, 'it must have a "content" or a "value"')
    return turn


def parse_tools(tools: Any) -> list[dict[str, Any]]:
    """Tool definitions in OpenAI's form, which is the one that chat templates expect."""
    definitions = []
    for entry in as_list(from_json(tools or None, '"tools"')):
        tool = from_json(entry, 'an entry of "tools"')
        if not isinstance(tool, dict):
            raise malformed('an entry of "tools"', tool, "it must be a JSON object")
        definitions.append(tool if "function" in tool else {"type": "function", "function": tool})
    return definitions


def _has_null_content(message: dict[str, Any]) -> bool:
    return any(str(name).lower() in ("content", "value") for name in message)


def _is_text_or_parts(content: Any) -> bool:
    if isinstance(content, list) and content:
        return all(isinstance(part, dict) and part.get("type") in ("text", *_MEDIA_PARTS) for part in content)
    return content is None or isinstance(content, str)


def _tool_result_text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=str)


def _add_optional_fields(turn: Turn, fields: dict[str, Any], place: str) -> None:
    if reasoning := first_of(fields, "reasoning_content", "reasoning", "thinking"):
        turn.reasoning = as_text(reasoning, f"the reasoning of {place}")
    if calls := first_of(fields, "tool_calls", "function_call"):
        _add_calls(turn, calls, place)
    if call_id := fields.get("tool_call_id"):
        turn.tool_call_id = as_text(call_id, f"the tool_call_id of {place}")
    if name := fields.get("name"):
        turn.name = as_text(name, f"the name of {place}")
    weight = first_of(fields, "weight", "loss_weight", "loss")
    if weight is not None and turn.role == "assistant":
        if weight not in (0, 1):
            raise malformed(f"the weight of {place}", weight, "it must be 0 (context only) or 1 (trained)")
        turn.weight = int(weight)


def _add_text(turn: Turn, text: str) -> None:
    if text:
        turn.parts.append(text)


def _add_part(turn: Turn, part: Any, place: str, payloads: Payloads) -> None:
    if isinstance(part, str):
        return _add_text(turn, part)
    fields = fields_of(part, place)
    # Qwen's own examples leave the type out: {"image": "a.jpg"}.
    part_type = str(fields.get("type") or next(iter(fields), "")).lower()
    if part_type in ("text", "input_text", "output_text"):
        text = first_of(fields, "text", "value", "content")
        if text is None and not any(name in part for name in ("text", "value", "content")):
            raise malformed(place, part, 'a text part must have a "text" or a "value"')
        _add_text(turn, as_text("" if text is None else text, place))
    elif part_type in _MEDIA_PARTS:
        kind = _MEDIA_PARTS[part_type]
        turn.parts.append(kind)
        payloads[kind].append(_payload(first_of(fields, part_type, kind.value, "value", "url", "path")))
    elif part_type in ("reasoning", "thinking"):
        turn.reasoning = (turn.reasoning or "") + as_text(first_of(fields, part_type, "value", "text"), place)
    elif part_type == "tool_call":
        _add_calls(turn, fields.get("value", part), place)
    else:
        rule = "it must be text, image, video, audio (or their _url forms), reasoning or tool_call"
        raise malformed(f"the type of {place}", part_type, rule)
    return None


def _payload(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get("url"):
            return value["url"]
        if value.get("data"):  # OpenAI's input_audio: bare base64
            return f"data:application/octet-stream;base64,{value['data']}"
    return value or None


def _add_calls(turn: Turn, calls: Any, place: str) -> None:
    place = f"the tool call of {place}"
    if turn.role != "assistant":
        raise malformed(place, calls, "only an assistant turn may call tools")
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
        reasoning, _, calls = calls.lstrip().removeprefix("<think>").partition("</think>")
        turn.reasoning = reasoning.strip("\n")
    for call in as_list(from_json(calls, place)):
        fields = fields_of(from_json(call, place), place)
        function = fields_of(fields.get("function", fields), place)
        arguments = from_json(
            first_of(function, "arguments", "parameters") or {}, f"the arguments of {place}"
        )
        if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
            raise malformed(place, call, 'it must have a "name", and "arguments" that are a JSON object')
        call_id = as_text(fields["id"], f"the id of {place}") if "id" in fields else None
        turn.tool_calls.append(ToolCall(function["name"], arguments, call_id))
