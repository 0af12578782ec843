"""Tool definitions, calls and results, in OpenAI's form, which is the one that chat templates expect."""

import re
from itertools import groupby
from operator import attrgetter
from typing import Any

from ..errors import DataError
from .model import Conversation, ToolCall, Turn
from .reading import Reading
from .values import as_list, as_text, fields_of, from_json, malformed, merged, take

# In a schema these hold a value, which may well be null.
_VALUES = ("default", "const")
_ROLE = attrgetter("role")
_CALL_BLOCK = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_RESULT_BLOCK = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_TOOLS_BLOCK = re.compile(r"\n?<tools>\s*[\[{].*?</tools>", re.DOTALL)
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)""")


def parse_tools(tools: object) -> list[dict[str, Any]]:
    definitions = []
    for entry in as_list(from_json(tools or None, '"tools"')):
        tool = from_json(entry, 'an entry of "tools"')
        if not isinstance(tool, dict):
            raise malformed('an entry of "tools"', tool, "it must be a JSON object")
        if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):  # Gemini
            definitions += parse_tools(declared)
        elif "function" in tool:
            definitions.append(_without_padding(tool))
        else:
            function = {"parameters" if name == "input_schema" else name: item for name, item in tool.items()}
            if function.get("type") == "function":
                del function["type"]
            definitions.append({"type": "function", "function": _without_padding(function)})
    return definitions


def _without_padding(schema: dict[str, object]) -> dict[str, object]:
    """Arrow gives each schema the keys of all the others, as nulls, and an export to JSON keeps them."""
    return {
        name: _without_padding(item) if isinstance(item, dict) and name not in _VALUES else item
        for name, item in schema.items()
        if item is not None or name in _VALUES
    }


def add_calls(turn: Turn, calls: object, place: str, reading: Reading) -> None:
    place = f"the tool call of {place}"
    if turn.role != "assistant":
        raise malformed(place, calls, "only an assistant turn may call tools")
    if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
        reasoning, _, calls = calls.lstrip().removeprefix("<think>").partition("</think>")
        turn.reasoning = reasoning.strip("\n")
    for call in as_list(from_json(calls, place)):
        fields = fields_of(from_json(call, place), place)
        fields = merged(fields_of(fields.pop("function", {}), place), fields)
        fields.pop("type", None)
        name, call_id = take(fields, "name"), take(fields, "id", "call_id")
        arguments = take(fields, "arguments", "parameters", "args", "input", "params", "kwargs")
        arguments = from_json(arguments or {}, f"the arguments of {place}")
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise malformed(place, call, 'it must have a "name", and "arguments" that are a JSON object')
        call_id = None if call_id is None else as_text(call_id, f"the id of {place}")
        turn.tool_calls.append(ToolCall(name, arguments, call_id))
        reading.leave(fields, "call.")


def settle_tools(conversation: Conversation, reading: Reading) -> None:
    """Bring a chat that uses tools to the form that templates render, with each tag and tool once."""
    turns = conversation.turns
    lists_tools = turns[0].role == "system" and any("<tools>" in part for part in turns[0].parts)
    if not (conversation.tools or lists_tools or "tool" in map(_ROLE, turns)):
        return
    if lists_tools and conversation.tools:
        _list_tools_once(conversation)
    conversation.turns = _settled(turns, conversation.tools, reading)
    conversation.rejected = _settled(conversation.rejected, conversation.tools, reading)


def _settled(turns: list[Turn], tools: list[dict[str, Any]], reading: Reading) -> list[Turn]:
    settled: list[Turn] = []
    for role, group in groupby(turns, _ROLE):
        if role == "tool":
            results = [result for turn in group for result in _untagged_results(turn)]
            settled += _in_order_of_calls(results, settled[-1].tool_calls if settled else [])
            continue
        for turn in group:
            if role == "assistant":
                _untag_calls(turn, reading)
                _drop_padded_arguments(turn.tool_calls, tools)
            settled.append(turn)
    return settled


def _list_tools_once(conversation: Conversation) -> None:
    """Hermes rows list their tools in a column and again in the system prompt. The fuller list stays."""
    system = conversation.turns[0]
    in_prompt = {
        name for block in _TOOLS_BLOCK.findall("".join(system.parts)) for name in _NAME.findall(block)
    }
    in_column = set(_NAME.findall(repr(conversation.tools)))
    if in_prompt and in_prompt <= in_column and not system.media:
        system.parts = [text for part in system.parts if (text := _TOOLS_BLOCK.sub("", part))]
    elif in_column and in_column <= in_prompt:
        conversation.tools = []


def _untag_calls(turn: Turn, reading: Reading) -> None:
    """Calls that are written out in Hermes' tags at the end of an answer. Anything else stays text."""
    if turn.tool_calls or not turn.parts or not turn.parts[-1].rstrip().endswith("</tool_call>"):
        return
    text, *blocks = _CALL_BLOCK.split(turn.parts[-1])
    if any(blocks[1::2]) or turn.part_weights[-1:] not in ([], [1]):
        return
    try:
        add_calls(turn, blocks[::2], "an answer", reading)
    except DataError:
        turn.tool_calls = []
        return
    turn.parts[-1:] = [text] if text else []
    turn.part_weights = turn.part_weights[: len(turn.parts)]


def _untagged_results(turn: Turn) -> list[Turn]:
    if len(turn.parts) != 1 or "</tool_response>" not in turn.parts[0]:
        return [turn]
    pieces = _RESULT_BLOCK.split(turn.parts[0])
    if any(pieces[::2]):
        return [turn]
    return [
        Turn("tool", [text] if text else [], tool_call_id=turn.tool_call_id, name=turn.name)
        for text in pieces[1::2]
    ]


def _in_order_of_calls(results: list[Turn], calls: list[ToolCall]) -> list[Turn]:
    """Most templates show no ids, so only its place says which call a result answers."""
    places = {call.id: place for place, call in enumerate(calls) if call.id is not None}
    if all(result.tool_call_id in places and not result.media for result in results):
        return sorted(results, key=lambda result: places[result.tool_call_id or ""])
    return results


def _drop_padded_arguments(calls: list[ToolCall], tools: list[dict[str, Any]]) -> None:
    """A null for a parameter that the tool doesn't have is Arrow's padding."""
    for call in calls:
        if None not in call.arguments.values():
            continue
        for tool in tools:
            match tool["function"]:
                case {"name": call.name, "parameters": {"properties": dict(known)}}:
                    arguments = call.arguments.items()
                    call.arguments = {
                        name: item for name, item in arguments if item is not None or name in known
                    }
