"""A chat template with all that `probing` learnt of it: rendering a chat, and finding the answers in it.

The answers are found by one scan for the template's openers and end tokens. That is safe because the data
can't spell them (see `escaping`), and takes time in proportion to the chat's length.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ....conversation import Turn
from ....errors import DataError, UserError
from ....tokenization import TextTokenizer
from . import probes, probing
from .alignment import Aligner
from .escaping import EscapingTokenizer
from .probing import any_of
from .rendering import Renderer, Tools
from .thoughts import find_marks
from .token_sets import TokenSet

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

#: A start and an end in a text.
Span = tuple[int, int]

_MEDIA_TOKEN = re.compile(r"[<\[]\D*(image|img|video|vision|audio)\D*", re.IGNORECASE)


class ChatTemplate:
    """`render` is None for a tokenizer without a chat template, which can encode only documents."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        render: Renderer | None,
        *,
        stop_token: str | None = None,
        media_tokens: Collection[str] = (),
        text_tokenizer: TextTokenizer | None = None,
    ) -> None:
        added = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        if stop_token is not None and stop_token not in added:
            raise UserError(
                f"stop_token is {stop_token!r}, which isn't one of the tokenizer's added tokens. "
                f"Name one that is, such as {tokenizer.eos_token!r}."
            )
        self.hf_tokenizer, self._stop_token = tokenizer, stop_token
        self._text_tokenizer = text_tokenizer or TextTokenizer(tokenizer)
        self._traits = traits = render and probing.probe(render, tokenizer, stop_token)
        self.thought_marks = find_marks(render.source) if render else None
        self.writes_date = render is not None and "strftime_now" in render.source
        self.media_tokens = {
            token: added[token] for token in added if token in media_tokens or _MEDIA_TOKEN.fullmatch(token)
        }
        self.is_media = TokenSet(self.media_tokens.values())
        named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
        control = {*self.media_tokens, *added.keys() & named, *(traits.structure if traits else ())}
        openers = traits.openers if traits else ()
        # An opener such as Llama 2's "[/INST]" is ordinary text, which the data must not spell either.
        plain_openers = [opener.strip() for opener in openers if not any_of(control).search(opener)]
        self.tokenizer = EscapingTokenizer(self._text_tokenizer, control, plain_openers)
        self.aligner = Aligner(tokenizer, self.tokenizer, [added[token] for token in control])
        #: All that decides the ids of a text, by the names that users know.
        self.length_settings: dict[str, object] = {
            "tokenizer": (self._text_tokenizer.definition, named),
            "chat template": render and render.owner.chat_template,
            "template_kwargs": render and render.options,
            "stop_token": stop_token,
        }
        if traits:
            self.openers = any_of(traits.openers)
            end_token = f"(?:{any_of(traits.end_tokens).pattern})"
            self.end_tokens = re.compile(f"{end_token}{end_token}*")  # with "+", the search is far slower
            # Some templates write today's date, and tomorrow's may have another number of tokens.
            probe = self.render([probes.ASK, probes.REPLY], [])
            self.length_settings["length of the template's own text"] = len(self.tokenizer.encode(probe))

    @property
    def has_chats(self) -> bool:
        return self._traits is not None

    @property
    def pad_id(self) -> int:
        choices = (self.hf_tokenizer.pad_token_id, self.hf_tokenizer.eos_token_id, 0)
        return next(token_id for token_id in choices if token_id is not None)

    @property
    def traits(self) -> probing.TemplateTraits:
        if not self._traits:
            raise no_template()
        return self._traits

    def with_variables(self, variables: Mapping[str, object]) -> "ChatTemplate":
        """The same template with further `template_kwargs`."""
        render = self.traits.render
        return ChatTemplate(
            self.hf_tokenizer,
            dataclasses.replace(render, options={**render.options, **variables}),
            stop_token=self._stop_token,
            media_tokens=self.media_tokens,
            text_tokenizer=self._text_tokenizer,
        )

    def render(self, turns: list[Turn], tools: Tools) -> str:
        """The escaped text of a whole chat."""
        self.check_renders(turns, tools)
        escaped = [self.tokenizer.escape_turn(turn) for turn in turns]
        return self.traits.render(escaped, self.tokenizer.escape_json(tools)) + self.closer_of(turns[-1])

    def check_renders(self, turns: list[Turn], tools: Tools) -> None:
        """Refuse a chat if the template would silently leave out a part of it."""
        if lost := probes.features_of(turns, tools) - self.traits.renders:
            raise DataError(
                "template_refused",
                f"the chat has {' and '.join(sorted(lost))}, which this template doesn't render. "
                "Use a template that does.",
            )

    def closer_of(self, last_turn: Turn) -> str:
        """The end token that the template leaves off a chat's last turn, if it does."""
        if last_turn.role != "assistant":
            return ""
        after_answer, after_calls = self.traits.closers
        return after_calls if last_turn.tool_calls else after_answer

    def find_answers(self, text: str, count: int) -> list[Span]:
        """Where each of the assistant's `count` turns lies, from after its prefill through its end token."""
        prefill, call_end = self.traits.prefill, self.traits.call_end
        openers = [opener.span() for opener in self.openers.finditer(text)]
        openers.append((len(text), len(text)))
        messages: list[Span] = []
        for (_, start), (limit, _) in itertools.pairwise(openers):
            end = self.end_tokens.search(text, start, limit)
            if end is None or text.startswith(call_end, start):
                continue  # this opener stands between two tool results
            if prefill and text.startswith(prefill, start, end.start()):
                start += len(prefill)
            messages.append((start, end.end()))
        answers = messages if len(messages) == count else self._merge_messages(text, messages)
        if len(answers) != count:
            raise DataError(
                "template_refused",
                f"the chat has {count} assistant turns, but the template renders {len(messages)}, so the "
                "loss mask can't be exact. Join assistant turns that follow each other.",
            )
        return answers

    def _merge_messages(self, text: str, messages: list[Span]) -> list[Span]:
        """Join the messages that make up one turn.

        gpt-oss writes its reasoning and its answer as two messages, and generates the header between them.
        """
        merged: list[Span] = []
        for start, end in messages:
            if merged and self.openers.fullmatch(text[merged[-1][1] : start].lstrip()):
                start = merged.pop()[0]
            merged.append((start, end))
        return merged


def no_template() -> UserError:
    return UserError("The data has chats, but the tokenizer has no chat template. Set one.")
