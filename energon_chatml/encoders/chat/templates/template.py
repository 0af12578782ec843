"""A conversation's token ids, and which of them the assistant wrote.

The conversation is rendered once, with the unedited template, and tokenized once. The assistant's turns are
found by one scan for the openers and end tokens that `probing` learnt. That is safe because the data can't
spell them (see `escaping`), and linear in the conversation's length.
"""

import re
from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from ....conversation import Media, Turn
from ....errors import DataError, UserError
from . import probing
from .escaping import EscapingTokenizer
from .probing import any_of
from .rendering import Renderer

Span = tuple[int, int]


class Answer(NamedTuple):
    """An assistant turn as rendered: its range in the ids, and its escaped text."""

    start: int
    end: int
    text: str


_MEDIA_TOKEN = re.compile(r"[<\[]\D*(image|img|video|vision|audio)\D*", re.IGNORECASE)
_LONGEST_CACHED_LEAD = 64


class ChatTemplate:
    """With `render` None there is no template, and only documents can be encoded."""

    def __init__(self, tokenizer: Any, render: Renderer | None) -> None:
        self._traits = traits = render and probing.probe(render, tokenizer)
        added = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        self.media_tokens = {token: added[token] for token in added if _MEDIA_TOKEN.fullmatch(token)}
        named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
        control = {*self.media_tokens, *added.keys() & named, *(traits.structure if traits else ())}
        openers = traits.openers if traits else ()
        # An opener such as Llama 2's "[/INST]" is ordinary text, which the data must not spell either.
        plain_openers = [opener.strip() for opener in openers if not any_of(control).search(opener)]
        self.tokenizer = EscapingTokenizer(tokenizer, control, plain_openers)
        self._is_control = np.zeros(max(len(tokenizer), max(added.values(), default=0) + 1), bool)
        self._is_control[[added[token] for token in control]] = True
        self._decode = tokenizer.decode
        #: All that decides the ids of a text, by the names that users know.
        self.length_settings = {
            "tokenizer": (self.tokenizer.definition, named),
            "chat template": render and render.owner.chat_template,
            "template_kwargs": render and render.options,
        }
        self._lead_ids: dict[str, list[int]] = {}
        if traits:
            self._openers, self._end_tokens = any_of(traits.openers), any_of(traits.end_tokens)
            self._check_on_a_probe()

    @property
    def traits(self) -> probing.TemplateTraits:
        if not self._traits:
            raise UserError("The data has chats, but the tokenizer has no chat template. Set one.")
        return self._traits

    def render(self, turns: list[Turn], tools: list[Any]) -> str:
        """The escaped text. What the template would leave out without a word is an error."""
        if lost := probing.features_of(turns, tools) - self.traits.renders:
            raise DataError(
                "template_refused",
                f"the chat has {' and '.join(sorted(lost))}, which this template doesn't render. "
                "Use a template that does.",
            )
        return self.traits.render(self.tokenizer.escape(turns), self.tokenizer.escape(tools))

    def encode(self, text: str, answers: int) -> tuple[np.ndarray, list[Answer]]:
        """The ids of a rendered text, and its `answers` assistant turns."""
        spans = self._find_answers(text, answers)
        ids = self.tokenizer.encode(text)
        # The n-th control token of the text is the n-th among the ids, so no offsets are needed.
        starts = [match.start() for match in self.tokenizer.control.finditer(text)]
        indexes = np.flatnonzero(self._is_control[ids]).tolist()
        if len(starts) != len(indexes):
            raise DataError("template_refused", "the tokenizer splits one of the template's special tokens.")
        found = []
        for start, end in spans:
            before = bisect_left(starts, start) - 1
            lead_start, first = (starts[before], indexes[before]) if before >= 0 else (0, 0)
            first += self._tokens_within(text[lead_start:start], ids[first:])
            found.append(Answer(first, indexes[bisect_left(starts, end) - 1] + 1, text[start:end]))
        return ids, found

    def shows(self, turn: Turn, answer: Answer) -> bool:
        """Whether the turn's reasoning and text both begin in its rendering. Templates drop either."""
        for text in (turn.reasoning, *turn.parts[:1]):
            if text and not isinstance(text, Media):
                beginning = text[:200].strip().removeprefix("<think>").lstrip().partition("</think>")[0]
                beginning = beginning.partition("\n")[0][:40].rstrip()
                if beginning not in answer.text and beginning not in self.tokenizer.unescape(answer.text):
                    return False
        return True

    def _tokens_within(self, lead: str, ids: np.ndarray) -> int:
        """How many of the first `ids` lie wholly in `lead`. The model writes one that reaches out."""
        alone = self._encode_lead(lead)
        actual = ids[: len(alone)].tolist()
        if actual == alone:
            return len(alone)
        # The answer's first characters changed how the header's last ones are split.
        same = count = next((n for n, token in enumerate(actual) if token != alone[n]), len(actual))
        rest = self._decode(alone[same:])
        while count < len(ids) and rest.startswith(self._decode(ids[same : count + 1].tolist())):
            count += 1
        return count

    def _encode_lead(self, lead: str) -> list[int]:
        if (ids := self._lead_ids.get(lead)) is None:
            ids = self.tokenizer.encode(lead).tolist()
            if len(lead) <= _LONGEST_CACHED_LEAD and len(self._lead_ids) < 100:
                self._lead_ids[lead] = ids
        return ids

    def _find_answers(self, text: str, answers: int) -> list[Span]:
        prefill = self.traits.prefill
        openers = list(self._openers.finditer(text))
        blocks: list[Span] = []
        merged: list[Span] = []
        for opener, following in zip(openers, [*openers[1:], None], strict=False):
            end = self._end_tokens.search(text, opener.end(), following.end() if following else len(text))
            if end is None or text.startswith(self.traits.call_end, opener.end()):
                continue  # between two tool results in a row
            start = opener.end() + (
                len(prefill) if text.startswith(prefill, opener.end(), end.start()) else 0
            )
            blocks.append((start, end.end()))
            # gpt-oss writes its reasoning and its answer as two messages, and the header between them too.
            if merged and not text[merged[-1][1] : opener.start()].strip():
                start = merged.pop()[0]
            merged.append((start, end.end()))
        for spans in (blocks, merged):
            if len(spans) == answers:
                return spans
        raise DataError(
            "template_refused",
            f"the chat has {answers} assistant turns, but the template renders {len(blocks)}, so the loss "
            "mask can't be exact. Join assistant turns that follow each other.",
        )

    def _check_on_a_probe(self) -> None:
        try:
            ids, answers = self.encode(self.render([probing.ASK, probing.REPLY] * 2, []), answers=2)
        except DataError as error:
            raise probing.unusable(str(error)) from error
        for start, end, _ in answers:
            trained = self._decode(ids[start:end].tolist())
            if trained.count(probing.ANSWER) != 1 or probing.QUESTION in trained:
                raise probing.unusable(f"it would train on {trained!r} for the answer {probing.ANSWER!r}")
