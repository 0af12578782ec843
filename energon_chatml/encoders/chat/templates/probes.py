"""Made-up turns with which to try a template, and the parts of a chat that it would leave out."""

from ....conversation import ToolCall, Turn
from ....errors import DataError
from .rendering import Renderer, Tools

# Words that no template holds, so that each can be found in the rendered text.
SYSTEM, QUESTION, ANSWER, THOUGHT, RESULT = "Qsystem", "Qquestion", "Xanswer", "Ythought", "Zresult"
ARGUMENT, PURPOSE, CALL_ID = "Zargument", "Zpurpose", "Zcallid01"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": PURPOSE, "parameters": _PARAMETERS}}
]

ASK = Turn("user", [QUESTION])
REPLY = Turn("assistant", [ANSWER])
INSTRUCT = Turn("system", [SYSTEM])
THINK = Turn("assistant", [ANSWER], reasoning=THOUGHT)
CALL = Turn("assistant", [], tool_calls=[ToolCall("look_up", {"city": ARGUMENT}, CALL_ID)])
_TWO_CALLS = Turn("assistant", [], tool_calls=CALL.tool_calls * 2)
TOOL_RESULT = Turn("tool", [RESULT], tool_call_id=CALL_ID, name="look_up")


def try_render(
    render: Renderer, turns: list[Turn], tools: Tools | None = None, *, prompt: bool = False
) -> str:
    """The chat's text, or nothing if the template refuses it."""
    try:
        return render(turns, tools, prompt=prompt)
    except DataError:
        return ""


def features_of(turns: list[Turn], tools: Tools) -> set[str]:
    """What a chat has that some templates leave out silently."""
    features = {"tools"} if tools else set()
    has_system_turn = follows_a_call = False
    for index, turn in enumerate(turns):
        if turn.role == "tool":
            features.add("a tool result" if follows_a_call else "a tool result that follows no call")
            continue
        follows_a_call = bool(turn.tool_calls)
        if turn.role == "system":
            features.add("a later system turn" if index else "a system turn")
            if has_system_turn:
                features.add("several system turns")
            has_system_turn = True
        elif turn.tool_calls:
            features.add("several calls in a turn" if len(turn.tool_calls) > 1 else "a tool call")
    return features


def rendered_features(render: Renderer) -> frozenset[str]:
    """The features that the template renders, and "reasoning" if it renders that of a last turn."""

    def count(word: str, *turns: Turn, tools: Tools | None = None) -> int:
        return try_render(render, list(turns), tools).count(word)

    shown = {
        "a system turn": count(SYSTEM, INSTRUCT, ASK),
        "a later system turn": count(SYSTEM, ASK, REPLY, INSTRUCT, ASK, REPLY),
        "several system turns": count(SYSTEM, INSTRUCT, ASK, REPLY, INSTRUCT, ASK, REPLY) >= 2,
        "tools": count(PURPOSE, ASK, REPLY, tools=TOOLS),
        "a tool call": count(ARGUMENT, ASK, CALL, tools=TOOLS),
        "several calls in a turn": count(ARGUMENT, ASK, _TWO_CALLS, tools=TOOLS) == 2,
        "a tool result": count(RESULT, ASK, CALL, TOOL_RESULT, REPLY, tools=TOOLS),
        "a tool result that follows no call": count(RESULT, ASK, REPLY, TOOL_RESULT, REPLY, tools=TOOLS),
        "reasoning": count(THOUGHT, ASK, THINK),
    }
    return frozenset(feature for feature, is_shown in shown.items() if is_shown)
