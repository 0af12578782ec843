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

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ....conversation import ToolCall, Turn
from ....errors import DataError, UserError
from .probes import (
    ANSWER,
    ARGUMENT,
    ASK,
    CALL,
    INSTRUCT,
    QUESTION,
    REPLY,
    RESULT,
    THINK,
    THOUGHT,
    TOOL_RESULT,
    TOOLS,
    rendered_features,
    try_render,
)
from .rendering import Renderer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

#: Data spells out these tokens on purpose, so they are not escaped.
_USED_ON_PURPOSE = re.compile("think|tool.call", re.IGNORECASE)


@dataclass(frozen=True)
class TemplateTraits:
    render: Renderer
    #: The texts after which the model starts to write.
    openers: frozenset[str]
    #: What the generation prompt puts after the opener, such as "<think>\n". The model never writes it.
    prefill: str
    end_tokens: frozenset[str]
    #: The end token that ends only tool calls, if there is one.
    call_end: tuple[str, ...]
    #: What must be added to a chat that ends with an answer, and to one that ends with tool calls. GLM's
    #: template writes nothing there, because its models stop on the token of the next role.
    closers: tuple[str, str]
    #: The added tokens that make up the conversation's frame.
    structure: frozenset[str]
    #: The parts of a chat that the template renders. See `rendered_features`.
    renders: frozenset[str]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` that matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")


def unusable(cause: str, remedy: str = "Use another template.") -> UserError:
    return UserError(f"Exact loss masks can't be made for this chat template: {cause}. {remedy}")


def probe(render: Renderer, tokenizer: "PreTrainedTokenizerBase", stop_token: str | None) -> TemplateTraits:
    return _Prober(tokenizer, _fit_spelling(render), stop_token).traits()


def _fit_spelling(render: Renderer) -> Renderer:
    """Change each of the renderer's settings if the template shows what it is given only after that."""

    def shows(render: Renderer, turns: list[Turn], *words: str) -> bool:
        text = try_render(render, turns, TOOLS if turns[1].tool_calls else None)
        return all(word in text for word in words)

    def better(usual: Renderer, other: Renderer, turns: list[Turn], *words: str) -> Renderer:
        return other if not shows(usual, turns, *words) and shows(other, turns, *words) else usual

    call_without_id = Turn("assistant", [], tool_calls=[ToolCall("look_up", {"city": ARGUMENT})])
    without_ids = [ASK, call_without_id, Turn("tool", [RESULT])]
    render = better(render, replace(render, typed_parts=True), [ASK, REPLY], QUESTION, ANSWER)
    render = better(render, replace(render, arguments_as_json=True), [ASK, CALL, TOOL_RESULT], ARGUMENT)
    return better(render, replace(render, needs_call_ids=True), without_ids, ARGUMENT, RESULT)


class _Prober:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", render: Renderer, stop_token: str | None
    ) -> None:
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

        with_system = try_render(render, [INSTRUCT, ASK])
        thinking = try_render(render, [ASK, THINK])
        calling = try_render(render, [ASK, CALL], TOOLS)
        after_result = try_render(render, [ASK, CALL, TOOL_RESULT, REPLY], TOOLS)
        renders = rendered_features(render)

        answered = [single, double, thinking, calling if "a tool call" in renders else ""]
        opener, prefill = self._opener([_after(QUESTION, text) for text in answered if text])
        openers = {opener}
        if "a tool result" in renders:
            openers.update(self._opener_after_result(after_result, opener))

        after_earlier_answer = _after(ANSWER, double).partition(QUESTION)[0]
        end_tokens, closer = self._end_tokens(_after(ANSWER, single), after_earlier_answer, opener)
        call_closer = closer
        if closer and not self._stop_token and "a tool result" in renders:
            # The model ends its calls with the token that opens their results.
            call_closer = next(iter(self._added.findall(after_result.removeprefix(calling))), closer)
        # Calls, and reasoning that is a message of its own, may each end with another token.
        call_end = self._other_end(_after(ARGUMENT, calling + call_closer), end_tokens)
        after_thought, is_own_message, _ = _after(THOUGHT, thinking).partition(ANSWER)[0].partition(opener)
        end_tokens |= call_end | self._other_end(after_thought if is_own_message else "", end_tokens)

        frame = self._added.findall("".join((with_system, try_render(render, [ASK]), *openers)))
        frame += self._special.intersection(self._added.findall(after_result + double))
        structure = {token for token in frame if not _USED_ON_PURPOSE.search(token)} | end_tokens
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

    def _opener_after_result(self, answered: str, usual_opener: str) -> list[str]:
        """Some templates write no header after a tool's result. Its last token then opens the answer."""
        before_answer = _after(RESULT, answered).partition(ANSWER)[0]
        if usual_opener in before_answer:
            return []
        prompted = _after(RESULT, try_render(self._render, [ASK, CALL, TOOL_RESULT], TOOLS, prompt=True))
        return self._added.findall(self._common_prefix([before_answer, prompted]))[-1:]

    def _opener(self, answered_tails: list[str]) -> tuple[str, str]:
        """The opener and the prefill: steps 1 to 3 at the top of this file."""
        unprompted, prompted = (
            _after(QUESTION, try_render(self._render, [ASK], prompt=flag)) for flag in (False, True)
        )
        between = self._common_prefix([prompted, *answered_tails])
        # Even where every answer starts with "<think>", that belongs to the prefill and not to the header.
        if think := re.search(r"[<\[]\W*think", between, re.IGNORECASE):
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
