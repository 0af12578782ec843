"""From a conversation to the sequences that are trained on, without decoding any media."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...conversation import Turn
from ...errors import DataError, UserError
from ..items import Item
from .example import Example, MediaItem, encoded_bytes
from .families.base import Expansion, ModelFamily
from .templates.template import Answer, ChatTemplate


@dataclass(kw_only=True, slots=True)
class TokenSequence(Item):
    """The one encoded form, which every layout starts from. Nothing in it is shifted yet."""

    ids: np.ndarray
    #: Which of the ids are targets.
    trained: np.ndarray
    media: list[MediaItem] = field(default_factory=list)
    media_context: str = ""
    #: What the model family made of `media`, once the sequence has its place in a batch.
    decoded: Any = None
    #: The number of tokens before truncation, if the chat was truncated.
    truncated_from: int | None = None

    @property
    def media_bytes(self) -> int:
        return encoded_bytes(self.media)


class SequenceMaker:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        family: ModelFamily,
        *,
        truncate: bool,
        last_turn_only: bool,
    ) -> None:
        self._template, self._family = template, family
        self._truncate, self._last_turn_only = truncate, last_turn_only
        self._media_ids = list(template.media_tokens.values())
        adds_bos = tokenizer.bos_token_id in tokenizer("a").input_ids[:1]
        self._document_start = np.array([tokenizer.bos_token_id] if adds_bos else [], np.uint32)
        self._eos_id = tokenizer.eos_token_id
        self._last_document: tuple[str | None, Any] = (None, None)

    def __call__(self, example: Example, max_tokens: int) -> list[TokenSequence]:
        conversation, media = example.conversation, example.media
        if conversation.text is not None:
            return self._document(conversation.text, max_tokens)
        turns = conversation.turns
        if self._last_turn_only:
            last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=0)
            turns = [dataclasses.replace(turn, weight=0) for turn in turns[:last]] + turns[last:]
        if not any(turn.is_trained for turn in turns):
            raise DataError("nothing_to_train", "the chat has no assistant turn with weight 1.")
        sequence, answer_ends = self._chat(turns, conversation.tools, media)
        if len(sequence.ids) > max_tokens:
            sequence = self._shorten(turns, conversation.tools, sequence, answer_ends, max_tokens)
        return [sequence]

    def untrained(
        self, turns: list[Turn], tools: list[Any], media: list[MediaItem]
    ) -> tuple[TokenSequence, list[Answer]]:
        """A chat with its media's tokens but no mask yet, and its assistant turns."""
        self._family.check_kinds(media)
        expansion = Expansion(self._template.render(turns, tools))
        if media:
            self._family.check_placeholders(expansion.text, media)
            expansion = self._family.expand(expansion.text, media)
        ids, answers = self._template.encode(expansion.text, sum(turn.role == "assistant" for turn in turns))
        if expansion.repeats:
            repeats = np.ones(len(ids), np.int64)
            repeats[self._family.is_placeholder(ids)] = expansion.repeats
            starts = [0, *repeats.cumsum().tolist()]
            ids = ids.repeat(repeats)
            answers = [Answer(starts[start], starts[end], text) for start, end, text in answers]
        trained = np.zeros(len(ids), bool)
        return TokenSequence(ids=ids, trained=trained, media=media, media_context=expansion.context), answers

    def _chat(
        self, turns: list[Turn], tools: list[Any], media: list[MediaItem]
    ) -> tuple[TokenSequence, dict[int, int]]:
        """Also returns where each trained turn ends in the ids, by the turn's index."""
        sequence, answers = self.untrained(turns, tools, media)
        indexes = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        answer_ends = {}
        for index, answer in zip(indexes, answers, strict=True):
            turn, span = turns[index], slice(answer.start, answer.end)
            if turn.is_trained:
                answer_ends[index] = answer.end
                sequence.trained[span] = (
                    ~np.isin(sequence.ids[span], self._media_ids) if media and turn.media else True
                )
                if not self._template.shows(turn, answer):
                    sequence.notes = (("partly_rendered", "the template left out some reasoning or text."),)
        return sequence, answer_ends

    def _shorten(
        self,
        turns: list[Turn],
        tools: list[Any],
        whole: TokenSequence,
        answer_ends: dict[int, int],
        max_tokens: int,
    ) -> TokenSequence:
        """Drop trailing turns. The rest is rendered again, as templates treat the last turn differently."""
        for index, end in reversed(answer_ends.items()):
            if self._truncate and end <= max_tokens:
                kept = turns[: index + 1]
                sequence, _ = self._chat(kept, tools, whole.media[: sum(len(turn.media) for turn in kept)])
                if len(sequence.ids) <= max_tokens:
                    cut = f"{len(whole.ids):,} tokens were cut to {len(sequence.ids):,}."
                    sequence.notes += (("truncated", cut),)
                    sequence.truncated_from = len(whole.ids)
                    return sequence
        cause = ", and no trained turn ends before that" if self._truncate else ""
        raise DataError(
            "too_long",
            f"the chat has {len(whole.ids):,} tokens where {max_tokens:,} fit{cause}. "
            "Raise seq_length, or lower the processor's pixel budget.",
        )

    def _document(self, text: str, max_tokens: int) -> list[TokenSequence]:
        if not text:
            raise DataError("nothing_to_train", "the document is empty.")
        if self._eos_id is None:
            raise UserError(
                "The data has documents, but the tokenizer has no eos_token to end them. Set one."
            )
        # Restoring a checkpoint asks for a document again for each of its pieces.
        if text != self._last_document[0]:
            tokenizer = self._template.tokenizer
            pieces = (
                self._document_start,
                tokenizer.encode(tokenizer.escape(text)),
                np.array([self._eos_id], np.uint32),
            )
            self._last_document = text, np.concatenate(pieces)
        ids = self._last_document[1]
        trained = np.ones(len(ids), bool)
        # A piece starts with the last token of the one before, so that every token is a target once.
        return [
            TokenSequence(ids=ids[start : start + max_tokens], trained=trained[start : start + max_tokens])
            for start in range(0, len(ids) - 1, max_tokens - 1)
        ]
