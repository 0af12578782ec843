"""Learning from a few made-up conversations how a chat template opens and ends the assistant's turns.

A template is a program, and says nowhere which of its output the model writes. So we render chats made of
words that no template holds, and look at what surrounds those words. With Qwen3.5's template:

    a question, with the generation prompt
        Qquestion<|im_end|>⏎<|im_start|>assistant⏎<think>⏎
    a question, without it
        Qquestion<|im_end|>⏎
    two exchanges
        Qquestion<|im_end|>⏎<|im_start|>assistant⏎Xanswer<|im_end|>⏎<|im_start|>user⏎
        Qquestion<|im_end|>⏎<|im_start|>assistant⏎<think>⏎⏎</think>⏎⏎Xanswer<|im_end|>⏎

1. After the question, the prompt and the answered chats agree as far as `assistant⏎`.
2. The second rendering shows that `<|im_end|>⏎` belongs to the question. What is left,
   `<|im_start|>assistant⏎`, is the opener: the text that starts every turn of the assistant.
3. The prompt goes on with `<think>⏎`. That is the prefill, which the model is given and never writes.
4. Both answers are followed by `<|im_end|>`, so that is the end token.

In a real chat, an answer then reaches from an opener and its prefill through the next end token. Further
probes, with reasoning, tool calls and their results, add any other openers and end tokens, and show which
parts of a chat the template would leave out.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ....conversation import ToolCall, Turn
from ....errors import DataError, UserError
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
_THINK = Turn("assistant", [ANSWER], reasoning=THOUGHT)
_CALL = Turn("assistant", [], tool_calls=[ToolCall("look_up", {"city": ARGUMENT}, CALL_ID)])
_TWO_CALLS = Turn("assistant", [], tool_calls=_CALL.tool_calls * 2)
TOOL_RESULT = Turn("tool", [RESULT], tool_call_id=CALL_ID, name="look_up")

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
    #: What must be added to a chat that ends with an answer, and to one that ends with tool calls. GLM's
    #: template writes nothing there, because its models stop on the token of the next role.
    closers: tuple[str, str]
    #: The added tokens that make up the conversation's frame.
    structure: frozenset[str]
    #: Which of `features_of` the template renders, and "reasoning" if it renders that of a last turn.
    renders: frozenset[str]


def features_of(turns: list[Turn], tools: Tools) -> set[str]:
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


def unusable(cause: str, remedy: str = "Use another template.") -> UserError:
    return UserError(f"Exact loss masks can't be made for this chat template: {cause}. {remedy}")


def probe(render: Renderer, tokenizer: Any, stop_token: str | None) -> TemplateTraits:
    return _Prober(tokenizer, _fit_spelling(render), stop_token).traits()


def _try(render: Renderer, turns: list[Turn], tools: Tools | None = None, *, prompt: bool = False) -> str:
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
    render = fit([ASK, _CALL, TOOL_RESULT], [ARGUMENT], arguments_as_json=(False, True))
    without_ids = [
        ASK,
        Turn("assistant", [], tool_calls=[ToolCall("look_up", {"city": ARGUMENT})]),
        Turn("tool", [RESULT]),
    ]
    return fit(without_ids, [ARGUMENT, RESULT], needs_call_ids=(False, True))


class _Prober:
    def __init__(self, tokenizer: Any, render: Renderer, stop_token: str | None) -> None:
        added = tokenizer.added_tokens_decoder.values()
        self._added = any_of(token.content for token in added if token.content.strip())
        self._units = re.compile(f"{self._added.pattern}|.", re.DOTALL)
        self._special = {token.content for token in added if token.special}
        self._eos = tokenizer.eos_token
        self._render, self._stop_token = render, stop_token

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
        after_result = _try(render, [ASK, _CALL, TOOL_RESULT, REPLY], TOOLS)
        shown = {
            "a system turn": SYSTEM in with_system,
            "a later system turn": SYSTEM in _try(render, [ASK, REPLY, Turn("system", [SYSTEM]), ASK, REPLY]),
            "tools": PURPOSE in _try(render, [ASK, REPLY], TOOLS),
            "a tool call": ARGUMENT in calling,
            "several calls in a turn": _try(render, [ASK, _TWO_CALLS], TOOLS).count(ARGUMENT) == 2,
            "a tool result": RESULT in after_result,
            "reasoning": THOUGHT in thinking,
        }

        answered = [single, double, thinking, calling if shown["a tool call"] else ""]
        opener, prefill = self._opener([_after(QUESTION, text) for text in answered if text])
        openers = {opener}
        after_earlier_answer = _after(ANSWER, double).partition(QUESTION)[0]
        end_tokens, closer = self._end_tokens(_after(ANSWER, single), after_earlier_answer, opener)
        call_closer = closer
        if closer and not self._stop_token and shown["a tool result"]:
            call_closer = next(iter(self._added.findall(after_result.removeprefix(calling))), closer)
            calling += call_closer
        elif closer:
            calling += closer
        # Calls, and reasoning that is a message of its own, may each end with another token.
        call_end = self._other_end(_after(ARGUMENT, calling), end_tokens)
        after_thought, is_own_message, _ = _after(THOUGHT, thinking).partition(ANSWER)[0].partition(opener)
        end_tokens |= call_end | self._other_end(after_thought if is_own_message else "", end_tokens)
        if shown["a tool result"] and opener not in (
            lead_in := _after(RESULT, after_result).partition(ANSWER)[0]
        ):
            prompted = _after(RESULT, _try(render, [ASK, _CALL, TOOL_RESULT], TOOLS, prompt=True))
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
            closers=(closer, call_closer),
            structure=frozenset(structure),
            renders=renders,
        )

    def _opener(self, answered_tails: list[str]) -> tuple[str, str]:
        """The opener and the prefill: steps 1 to 3 at the top of this file."""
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

    def _end_tokens(self, after_last: str, after_earlier: str, opener: str) -> tuple[set[str], str]:
        """The tokens that end an answer, and the one to add where the template ends a chat without any."""
        last, earlier = self._added.findall(after_last), self._added.findall(after_earlier)
        if self._stop_token:
            return {self._stop_token}, "" if self._stop_token in last else self._stop_token
        if not earlier:
            raise unusable(
                "it doesn't end the assistant's turn with a token, so a model couldn't learn to stop",
                "Name one as stop_token.",
            )
        if not last:
            return {earlier[0]}, earlier[0]
        shared = self._added.findall(self._common_prefix([after_last, after_earlier]))
        if self._eos in shared:
            return {self._eos}, ""
        # Of several tokens in a row, the model stops on the last.
        closing = [token for token in shared if token not in opener]
        return set(closing[-1:] or (last[0], earlier[0])), ""

    def _other_end(self, tail: str, end_tokens: set[str]) -> set[str]:
        """The last token of `tail`, unless one of the known end tokens is in it."""
        closing = self._added.findall(tail)
        return set(closing[-1:] if end_tokens.isdisjoint(closing) else ())

    def _common_prefix(self, texts: list[str]) -> str:
        """The start that all texts share, in whole tokens: <|end|> and <|eot|> share nothing."""
        columns = zip(*map(self._units.findall, texts), strict=False)
        return "".join(
            column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)
        )


def _after(word: str, text: str) -> str:
    return text.partition(word)[2]
