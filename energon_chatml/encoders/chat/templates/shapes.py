"""The shape of a chat: all that templates branch on, as one character for each turn."""

import dataclasses
import re
from collections import Counter

from ....conversation import Media, ToolCall, Turn
from . import probes
from .rendering import Tools
from .thoughts import ThoughtMarks

_HAS_TOOLS = "+"
_LETTERS = {"system": "s", "user": "u", "tool": "t"}
# A turn of the assistant is a capital letter, whose distance from "A" is the sum of these for what it holds.
_TEXT, _REASONING, _EACH_CALL = 1, 2, 4
_MOST_CALLS = 2


def shape_of(turns: list[Turn], tools: Tools, marks: ThoughtMarks | None) -> str | None:
    """A text such as "suBuD". It is None if the chat has words that change what a template does."""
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
    """A shorter shape that templates treat alike, so that a long chat needs no long trial.

    Of equal exchanges, and of equal rounds of calls in an exchange, the first two are kept, and so is the
    last of all. "uBuBuBuBuD" becomes "uBuBuD".
    """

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
    return turns, probes.TOOLS if shape.startswith(_HAS_TOOLS) else []


def _made_up_turn(letter: str, number: int) -> Turn:
    """No two turns are alike, because Mistral's templates know the last question by its words."""
    if letter == "t":
        return dataclasses.replace(probes.TOOL_RESULT, parts=[f"{probes.RESULT}{number}"])
    if letter.islower():
        return Turn("user" if letter == "u" else "system", [f"{probes.QUESTION}{number}"])
    holds = ord(letter) - ord("A")
    call = ToolCall("look_up", {"city": f"{probes.ARGUMENT}{number}"}, probes.CALL_ID)
    return Turn(
        "assistant",
        [f"{probes.ANSWER}{number}"] if holds & _TEXT else [],
        reasoning=f"{probes.THOUGHT}{number}" if holds & _REASONING else None,
        tool_calls=[call] * (holds // _EACH_CALL),
    )


def _steers_reasoning(part: str | Media, marks: ThoughtMarks) -> bool:
    """Templates cut a text at the end of a thought, and SmolLM3's obeys a "/think" or a "/no_think"."""
    return marks.closing in part or "/think" in part or "/no_think" in part
