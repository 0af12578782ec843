"""From the turns of a chat to the sequences that are trained on, without decoding any media."""

import dataclasses
import itertools
from bisect import bisect_left
from collections.abc import Mapping

import numpy as np

from ...conversation import Media, Turn
from ...errors import DataError
from ...media.images import Picture
from .example import MediaItem
from .families import ModelFamily
from .sequences import TokenSequence
from .templates.escaping import BOOKMARK
from .templates.probes import ASK, QUESTION
from .templates.rendering import Tools
from .templates.splitting import ChatSplitter, Transcript
from .templates.template import ChatTemplate, no_template
from .weights import weighted_spans

_PARTLY_RENDERED = ("partly_rendered", "the template left out some reasoning or text.")


class ChatTokenizer:
    """With `splits`, a chat becomes several sequences where its template rewrites earlier turns."""

    def __init__(self, template: ChatTemplate, family: ModelFamily, *, splits: bool) -> None:
        self.template, self._family = template, family
        self._splits = splits
        self._splitter = ChatSplitter(template, splits=splits) if template.has_chats else None
        self._thinking: ChatTokenizer | None = None

    def with_variables(self, variables: Mapping[str, object]) -> "ChatTokenizer":
        return ChatTokenizer(self.template.with_variables(variables), self._family, splits=self._splits)

    def with_one_prompt_for(self, turns: list[Turn]) -> "ChatTokenizer":
        """A tokenizer for judged answers, which must share their prompt.

        If one of `turns` needs the template's thinking switched on, this has it on for all of them.
        """
        if self._splitter and self._splits:
            for turn in turns:
                if turn.is_trained and (switch := self._splitter.replier.switch_for(turn)):
                    self._thinking = self._thinking or self.with_variables(switch)
                    return self._thinking
        return self

    def sequences(
        self, turns: list[Turn], tools: Tools, media: list[MediaItem], max_tokens: int, *, truncate: bool
    ) -> list[TokenSequence]:
        """Sequences that together train each turn once. `truncate` leaves out the turns that don't fit."""
        sequences, overflow = self._fitting(turns, tools, media, max_tokens, truncate=truncate)
        if not sequences:
            cause = ", and no trained turn ends before that" if truncate else ""
            raise too_long(f"the chat has {overflow:,} tokens where {max_tokens:,} fit{cause}")
        if overflow:
            kept = max(len(sequence.ids) for sequence in sequences)
            sequences[-1].notes += (("truncated", f"{overflow:,} tokens were cut to {kept:,}."),)
        if len(sequences) > 1:
            why = f"the chat is {len(sequences)} sequences, because the template rewrites earlier turns."
            notes = {"split": why}
            for sequence in sequences:  # each reason is counted once for the chat
                notes.update(sequence.notes)
                sequence.notes = ()
            sequences[0].notes = tuple(notes.items())
        return sequences

    def answer(self, turns: list[Turn], tools: Tools, media: list[MediaItem]) -> TokenSequence:
        """A prompt and its answer as one sequence of any length, to be scored."""
        first, *others = self._split(turns, tools, None)
        if others:
            raise DataError(
                "template_refused",
                "the answer has several turns, and the template rewrites the earlier ones, so it can't be "
                'scored as one sequence. Judge one turn at a time, or use context="whole_chat".',
            )
        # As in TRL, the score includes what the template puts after the end token.
        last, (start, _) = next(reversed(first.answers.items()))
        first.answers[last] = start, len(first.text)
        return self._tokenize(first, turns, media)[0]

    def untrained_image(self, picture: Picture) -> TokenSequence:
        """A short sequence that holds the picture and has no loss."""
        if self.template.has_chats:
            text = self.template.render([Turn("user", [Media.IMAGE]), Turn("assistant", [])], [])
        else:
            text = self.placeholder(Media.IMAGE) + (self.template.hf_tokenizer.eos_token or "\n")
        ids, _, context = self.expanded(text, [picture], [])
        return TokenSequence(
            ids=ids, trained=np.zeros(len(ids), bool), media=[picture], media_context=context
        )

    def placeholder(self, kind: Media) -> str:
        """The text that stands for one image, video or clip: what the template adds to a question for it."""
        token = self._family.placeholders[kind]
        if not self.template.has_chats:
            if self._family.needs_template:
                raise self._family.template_needed()
            return token
        with_media = self.template.render([Turn("user", [kind, QUESTION])], []).partition(QUESTION)[0]
        without = self.template.render([ASK], []).partition(QUESTION)[0]
        added = with_media[len(without) :] if with_media.startswith(without) else ""
        return added if added.count(token) == 1 else token

    def expanded(
        self, text: str, media: list[MediaItem], places: list[int], cut: int | None = None
    ) -> tuple[np.ndarray, list[int], str]:
        """Tokenize `text`, with each placeholder expanded into its media's tokens.

        Returns the ids, the index among them of each of `places`, and the family's context for decoding.
        `places` are offsets into `text`, in rising order. `cut` is one of them, which no token may cross.
        """
        if not media:
            return *self.template.aligner.encode(text, places, cut), ""
        self._family.check_placeholders(text, media)
        marked = BOOKMARK.join([text[start:end] for start, end in itertools.pairwise([0, *places, None])])
        expansion = self._family.expand(marked, media)
        if expansion.text != marked:  # the family wrote more than a placeholder, so the places have moved
            pieces = expansion.text.split(BOOKMARK)
            moved = list(itertools.accumulate(map(len, pieces[:-1])))
            cut = None if cut is None else moved[places.index(cut)]
            text, places = "".join(pieces), moved
        ids, indexes = self.template.aligner.encode(text, places, cut)
        if expansion.repeats:
            placeholders = self._family.is_placeholder(ids).nonzero()[0].tolist()
            ids, indexes = _with_repeats(ids, indexes, placeholders, expansion.repeats)
        return ids, indexes, expansion.context

    def _split(self, turns: list[Turn], tools: Tools, max_tokens: int | None) -> list[Transcript]:
        end = len(turns)
        while end and not turns[end - 1].is_trained:  # what follows the last trained turn teaches nothing
            end -= 1
        if not end:
            raise DataError("nothing_to_train", "the chat has no assistant turn with a weight above 0.")
        if self._splitter is None:
            raise no_template()
        return self._splitter(turns[:end], tools, max_tokens)

    def _fitting(
        self, turns: list[Turn], tools: Tools, media: list[MediaItem], max_tokens: int, *, truncate: bool
    ) -> tuple[list[TokenSequence], int]:
        """The sequences that fit, and the length of the longest that didn't, or 0."""
        sequences, overflow = [], 0
        for transcript in self._split(turns, tools, max_tokens):
            sequence, ends = self._tokenize(transcript, turns, media)
            if len(sequence.ids) <= max_tokens or max(ends.values()) <= max_tokens:
                sequence.cut(max_tokens)  # this drops no more than the newline after the last answer
                sequences.append(sequence)
                continue
            if not truncate:
                return [], len(sequence.ids)
            overflow = max(overflow, len(sequence.ids))
            if kept := {index for index, end in ends.items() if end <= max_tokens}:
                # The turns that fit are rendered again, because templates treat the last turn differently.
                shorter = [
                    turn if index in kept else dataclasses.replace(turn, weight=0)
                    for index, turn in enumerate(turns)
                ]
                sequences += self._fitting(shorter, tools, media, max_tokens, truncate=True)[0]
        return sequences, overflow

    def _tokenize(
        self, transcript: Transcript, turns: list[Turn], media: list[MediaItem]
    ) -> tuple[TokenSequence, dict[int, int]]:
        """The sequence, and where each trained turn ends in its ids, by the turn's index."""
        text, answers = transcript.text, transcript.answers
        places: list[int] = []
        spans: list[tuple[int, float]] = []  # for each start and end in `places`, its turn and its weight
        for index, span in answers.items():
            turn = turns[index]
            if not turn.part_weights:
                places += span
                spans.append((index, turn.weight))
                continue
            for start, end, weight in weighted_spans(turn, text, span, self.template.tokenizer.escape):
                places += start, end
                spans.append((index, weight))

        if media:
            if left_out := turns[max(answers) + 1 :]:
                media = media[: len(media) - sum(len(turn.media) for turn in left_out)]
            self._family.check_kinds(media)
        ids, indexes, context = self.expanded(text, media, places, transcript.cut)
        sequence = TokenSequence(
            ids=ids, trained=np.zeros(len(ids), bool), media=media, media_context=context
        )
        ends = {}
        for (index, weight), start, end in zip(spans, indexes[::2], indexes[1::2], strict=True):
            ends[index] = end
            if weight:
                sequence.trained[start:end] = True
                if media and Media in map(type, turns[index].parts):
                    sequence.trained[start:end] = ~self.template.is_media(ids[start:end])
            if weight not in (0, 1):
                if sequence.weights is None:
                    sequence.weights = np.ones(len(ids), np.float32)
                sequence.weights[start:end] = weight
        if not transcript.is_whole:
            sequence.notes = (_PARTLY_RENDERED,)
        return sequence, ends


def _with_repeats(
    ids: np.ndarray, indexes: list[int], placeholders: list[int], repeats: tuple[int, ...]
) -> tuple[np.ndarray, list[int]]:
    """The ids with the token at each of `placeholders` repeated, and where `indexes` then lie.

    It joins bytes, because that takes a third of the time of `np.repeat`.
    """
    data, size = ids.tobytes(), ids.itemsize
    pieces: list[bytes] = []
    tokens_added, done = [0], 0
    for placeholder, count in zip(placeholders, repeats, strict=True):
        start, end = placeholder * size, (placeholder + 1) * size
        pieces += data[done:start], data[start:end] * count
        tokens_added.append(tokens_added[-1] + count - 1)
        done = end
    repeated = np.frombuffer(bytearray().join([*pieces, data[done:]]), ids.dtype)
    return repeated, [index + tokens_added[bisect_left(placeholders, index)] for index in indexes]


def too_long(fact: str) -> DataError:
    return DataError("too_long", f"{fact}. Raise seq_length, or lower max_pixels or max_frames.")
