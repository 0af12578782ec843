"""Learning from a few made-up conversations how a chat template opens and ends the assistant's turns."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ....conversation import ToolCall, Turn
from ....errors import DataError, UserError
from .rendering import Renderer

# Words that no template holds, so that each can be found in the rendered text.
SYSTEM, QUESTION, ANSWER, THOUGHT, RESULT = "Qsystem", "Qquestion", "Xanswer", "Ythought", "Zresult"
ARGUMENT, PURPOSE, CALL_ID = "Zargument", "Zpurpose", "Zcallid01"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": PURPOSE, "parameters": _PARAMETERS}}
]

ASK = Turn("user", [QUESTION])
REPLY = Turn("assistant", [ANSWER])
_THINK = Turn("assistant", [ANSWER], reasoning=THOUGHT)
_CALL = Turn("assistant", [], tool_calls=[ToolCall("look_up", {"city": ARGUMENT}, CALL_ID)])
_TWO_CALLS = Turn("assistant", [], tool_calls=_CALL.tool_calls * 2)
_RESULT = Turn("tool", [RESULT], tool_call_id=CALL_ID, name="look_up")

_USED_ON_PURPOSE = re.compile("think|tool.call", re.IGNORECASE)


@dataclass(frozen=True)
class TemplateTraits:
    render: Renderer
    #: The texts after which the model starts to write.
    openers: frozenset[str]
    #: What the generation prompt puts after the opener, such as "<think>\n". The model never writes it.
    prefill: str
    end_tokens: frozenset[str]
    #: The one among them, if any, that ends tool calls alone.
    call_end: tuple[str, ...]
    #: The added tokens that make up the conversation's frame.
    structure: frozenset[str]
    #: Which of `features_of` the template renders, and doesn't leave out.
    renders: frozenset[str]


def features_of(turns: list[Turn], tools: list[Any]) -> set[str]:
    """What a chat has that some templates leave out without a word."""
    features = {"tools"} if tools else set()
    for index, turn in enumerate(turns):
        if turn.role == "system":
            features.add("a later system turn" if index else "a system turn")
        elif turn.role == "tool":
            features.add("a tool result")
        elif turn.tool_calls:
            features.add("several calls in a turn" if len(turn.tool_calls) > 1 else "a tool call")
    return features


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` that matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def unusable(cause: str) -> UserError:
    return UserError(f"Exact loss masks can't be made for this chat template: {cause}. Use another template.")


def probe(render: Renderer, tokenizer: Any) -> TemplateTraits:
    return _Prober(tokenizer, _fit_spelling(render)).traits()


def _try(render: Renderer, turns: list[Turn], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
    try:
        return render(turns, tools, prompt=prompt)
    except DataError:
        return ""


def _fit_spelling(render: Renderer) -> Renderer:
    """For each setting, take the first value under which the template shows what it was given."""

    def fit(turns: list[Turn], words: list[str], **choices: tuple[Any, ...]) -> Renderer:
        for values in itertools.product(*choices.values()):
            candidate = dataclasses.replace(render, **dict(zip(choices, values, strict=True)))
            text = _try(candidate, turns, TOOLS if turns[1].tool_calls else None)
            if all(word in text for word in words):
                return candidate
        return render

    render = fit([ASK, REPLY], [QUESTION, ANSWER], typed_parts=(False, True))
    render = fit([ASK, _THINK], [THOUGHT], reasoning_key=("reasoning_content", "thinking", "reasoning"))
    render = fit([ASK, _CALL, _RESULT], [ARGUMENT], arguments_as_json=(False, True))
    without_ids = [
        ASK,
        Turn("assistant", [], tool_calls=[ToolCall("look_up", {"city": ARGUMENT})]),
        Turn("tool", [RESULT]),
    ]
    return fit(without_ids, [ARGUMENT, RESULT], needs_call_ids=(False, True))


class _Prober:
    def __init__(self, tokenizer: Any, render: Renderer) -> None:
        added = tokenizer.added_tokens_decoder.values()
        self._added = any_of(token.content for token in added if token.content.strip())
        self._units = re.compile(f"{self._added.pattern}|.", re.DOTALL)
        self._special = {token.content for token in added if token.special}
        self._eos = tokenizer.eos_token
        self._render = render

    def traits(self) -> TemplateTraits:
        render = self._render
        try:
            single, double = render([ASK, REPLY]), render([ASK, REPLY, ASK, REPLY])
        except DataError as error:
            raise unusable(f"it fails on a plain conversation ({error.__cause__})") from error
        if not double.count(QUESTION) == double.count(ANSWER) == 2:
            raise unusable("it doesn't show each turn of a plain conversation once")

        with_system = _try(render, [Turn("system", [SYSTEM]), ASK])
        thinking = _try(render, [ASK, _THINK])
        calling = _try(render, [ASK, _CALL], TOOLS)
        after_result = _try(render, [ASK, _CALL, _RESULT, REPLY], TOOLS)
        shown = {
            "a system turn": SYSTEM in with_system,
            "a later system turn": SYSTEM in _try(render, [ASK, REPLY, Turn("system", [SYSTEM]), ASK, REPLY]),
            "tools": PURPOSE in _try(render, [ASK, REPLY], TOOLS),
            "a tool call": ARGUMENT in calling,
            "several calls in a turn": _try(render, [ASK, _TWO_CALLS], TOOLS).count(ARGUMENT) == 2,
            "a tool result": RESULT in after_result,
        }

        answered = [single, double, thinking, calling if shown["a tool call"] else ""]
        opener, prefill = self._opener([_after(QUESTION, text) for text in answered if text])
        openers = {opener}
        end_tokens = self._end_tokens(_after(ANSWER, single), _after(ANSWER, double).partition(QUESTION)[0])
        # Calls, and reasoning that is a message of its own, may each end with another token.
        call_end = self._other_end(_after(ARGUMENT, calling), end_tokens)
        after_thought, is_own_message, _ = _after(THOUGHT, thinking).partition(ANSWER)[0].partition(opener)
        end_tokens |= call_end | self._other_end(after_thought if is_own_message else "", end_tokens)
        if shown["a tool result"] and opener not in (
            lead_in := _after(RESULT, after_result).partition(ANSWER)[0]
        ):
            prompted = _after(RESULT, _try(render, [ASK, _CALL, _RESULT], TOOLS, prompt=True))
            openers.update(self._added.findall(self._common_prefix([lead_in, prompted]))[-1:])

        frame = self._added.findall("".join((with_system, _try(render, [ASK]), *openers)))
        frame += self._special.intersection(self._added.findall(after_result + double))
        structure = {token for token in frame if not _USED_ON_PURPOSE.search(token)} | end_tokens
        renders = frozenset(name for name, is_shown in shown.items() if is_shown)
        return TemplateTraits(
            render=render,
            openers=frozenset(openers),
            prefill=prefill,
            end_tokens=frozenset(end_tokens),
            call_end=tuple(call_end),
            structure=frozenset(structure),
            renders=renders,
        )

    def _opener(self, answered_tails: list[str]) -> tuple[str, str]:
        """What lies between a question and every kind of answer, less the question's own closing."""
        unprompted, prompted = (
            _after(QUESTION, _try(self._render, [ASK], prompt=flag)) for flag in (False, True)
        )
        between = self._common_prefix([prompted, *answered_tails])
        if think := re.search(r"[<\[]\W*think", between, re.IGNORECASE):  # always there, but not the header
            between = between[: think.start()]
        header = between[len(self._common_prefix([between, unprompted])) :]
        # A bare "Assistant:" is safer to find with the token before it, and Mistral has no header at all.
        opener = header if self._added.search(header) else between
        if not opener.strip():
            raise unusable("nothing in it marks where the assistant's turn starts")
        return opener, prompted[len(between) :]

    def _end_tokens(self, after_last_answer: str, after_earlier_answer: str) -> set[str]:
        if self._eos in self._added.findall(self._common_prefix([after_last_answer, after_earlier_answer])):
            return {self._eos}
        ends = [self._added.search(tail) for tail in (after_last_answer, after_earlier_answer)]
        if not all(ends):
            raise unusable(
                "it doesn't end the assistant's turn with a token, so a model couldn't learn to stop"
            )
        return {end[0] for end in ends if end}

    def _other_end(self, tail: str, end_tokens: set[str]) -> set[str]:
        closing = self._added.findall(tail)
        return set(closing[-1:] if end_tokens.isdisjoint(closing) else ())

    def _common_prefix(self, texts: list[str]) -> str:
        """Cut between tokens: <|end|> and <|eot|> have nothing in common."""
        columns = zip(*map(self._units.findall, texts), strict=False)
        return "".join(
            column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)
        )


def _after(word: str, text: str) -> str:
    return text.partition(word)[2]
