"""The shape of a chat: all that templates branch on, as one character for each turn."""

import dataclasses
import re
from collections import Counter

from ....conversation import Media, ToolCall, Turn
from . import probing
from .rendering import Tools
from .thoughts import ThoughtMarks

_HAS_TOOLS = "+"
_LETTERS = {"system": "s", "user": "u", "tool": "t"}
# A turn of the assistant is a capital letter: "A", plus these for what it holds.
_TEXT, _REASONING, _EACH_CALL = 1, 2, 4
_MOST_CALLS = 2


def shape_of(turns: list[Turn], tools: Tools, marks: ThoughtMarks | None) -> str | None:
    """None if the chat has words that templates look for, so that its shape doesn't settle its rendering."""
    letters = [_HAS_TOOLS] if tools else []
    for turn in turns:
        if turn.role == "assistant":
            holds = _TEXT * any(turn.parts) + _REASONING * bool(turn.reasoning)
            if turn.tool_calls:
                holds += _EACH_CALL * min(len(turn.tool_calls), _MOST_CALLS)
            letters.append(chr(ord("A") + holds))
        else:
            letters.append(_LETTERS[turn.role])
        if marks and any(_steers_reasoning(part, marks) for part in turn.parts):
            return None
    return "".join(letters)


def abridged(shape: str) -> str:
    """The shape without the third and later of equal exchanges, and of equal rounds of calls in each."""

    def two_of_each(pieces: list[str]) -> str:
        seen: Counter[str] = Counter()
        kept = []
        for piece in pieces[:-1]:
            seen[piece] += 1
            if seen[piece] <= 2:
                kept.append(piece)
        return "".join(kept + pieces[-1:])

    exchanges = re.split("(?=u)", shape)
    return two_of_each([two_of_each(re.split("(?=[A-Z])", exchange)) for exchange in exchanges])


def made_up_chat(shape: str) -> tuple[list[Turn], Tools]:
    """A chat of this shape in which every turn of the assistant is trained."""
    turns = [_made_up_turn(letter, number) for number, letter in enumerate(shape.removeprefix(_HAS_TOOLS))]
    return turns, probing.TOOLS if shape.startswith(_HAS_TOOLS) else []


def _made_up_turn(letter: str, number: int) -> Turn:
    """No two turns are alike, because Mistral's templates know the last question by its words."""
    if letter == "t":
        return dataclasses.replace(probing.TOOL_RESULT, parts=[f"{probing.RESULT}{number}"])
    if letter.islower():
        return Turn("user" if letter == "u" else "system", [f"{probing.QUESTION}{number}"])
    holds = ord(letter) - ord("A")
    call = ToolCall("look_up", {"city": f"{probing.ARGUMENT}{number}"}, probing.CALL_ID)
    return Turn(
        "assistant",
        [f"{probing.ANSWER}{number}"] if holds & _TEXT else [],
        reasoning=f"{probing.THOUGHT}{number}" if holds & _REASONING else None,
        tool_calls=[call] * (holds // _EACH_CALL),
    )


def _steers_reasoning(part: str | Media, marks: ThoughtMarks) -> bool:
    """Templates cut a text at the end of a thought, and SmolLM3's obeys a "/think" or a "/no_think"."""
    return marks.closing in part or "/think" in part or "/no_think" in part
