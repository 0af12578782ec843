"""What each task makes of an example: sequences to imitate, a preference pair, or answers with labels."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ...conversation import Box, Conversation, Turn
from ...errors import DataError, UserError
from ...media.images import Picture
from .chats import ChatTokenizer, too_long
from .documents import DocumentTokenizer
from .example import Example, Video
from .families import ModelFamily
from .layouts.rows import Geometry
from .sequences import ChatItem, Pair, TokenSequence


@dataclass(frozen=True)
class Room:
    """How long sequences may be, and whether longer ones are truncated or refused."""

    geometry: Geometry
    #: The cells of a row that samples may take.
    capacity: int
    truncate: bool

    def __post_init__(self) -> None:
        if self.capacity < 2:
            raise UserError(
                f"seq_length is {self.geometry.seq_length}, which leaves no room for a sample. Raise it."
            )

    @property
    def max_tokens(self) -> int:
        return self.capacity + self.geometry.shift

    def max_tokens_in_one_row(self, pair: list[TokenSequence]) -> int:
        """The largest limit on both sequences of a pair under which they fit in a row together."""
        multiple = self.geometry.pad_multiple
        half = self.capacity // 2 // multiple * multiple
        shorter = min(map(self.geometry.padded_length, pair))
        return (self.capacity - shorter if shorter <= half else half) + self.geometry.shift


class ItemMaker:
    def __init__(self, chats: ChatTokenizer, family: ModelFamily, room: Room) -> None:
        self._chats, self._family, self._room = chats, family, room
        self._documents = DocumentTokenizer(chats, family)

    def items(self, example: Example, task: str, *, packed: bool) -> list[ChatItem]:
        items: list[ChatItem]
        if task == "sft":
            items = [*self._sft(example)]
        elif task == "preference":
            items = [self._pair(example, packed=packed)]
        else:
            items = [*self._unpaired(example)]
        if example.media and not self._family.takes_soundtracks:
            videos = (item for item in example.media if isinstance(item, Video))
            if any(video.soundtrack for video in videos):
                items[0].notes += (("soundtrack_left_out", "this model takes a video without its sound."),)
        return items

    def _sft(self, example: Example) -> list[TokenSequence]:
        conversation, room = example.conversation, self._room
        if conversation.label is False:
            raise DataError(
                "labelled_bad", 'the answer is labelled bad. Only task="unpaired" learns from it.'
            )
        if conversation.text is not None:
            return self._documents.plain(conversation.text, room.max_tokens)
        if conversation.document:
            return self._documents.interleaved(conversation.document, example.media, room.max_tokens)
        turns = self._grounded(conversation.turns, example)
        sequences = self._chats.sequences(
            turns, conversation.tools, example.media, room.max_tokens, truncate=room.truncate
        )
        if conversation.rejected:
            note = 'only the chosen answer is trained. task="preference" learns from both.'
            sequences[0].notes += (("rejected_left_out", note),)
        return sequences

    def _pair(self, example: Example, *, packed: bool) -> Pair:
        if not example.conversation.rejected:
            raise DataError(
                "not_a_pair", 'the sample has no rejected answer, which task="preference" needs. Remove it.'
            )
        answers = self._answers(example)
        self._fit(answers, self._room.max_tokens_in_one_row(answers) if packed else self._room.max_tokens)
        chosen, rejected = answers
        notes = tuple(dict(chosen.notes + rejected.notes).items())
        return Pair(chosen=chosen, rejected=rejected, notes=notes)

    def _unpaired(self, example: Example) -> list[TokenSequence]:
        if example.conversation.label is None and not example.conversation.rejected:
            raise DataError(
                "no_label",
                'the sample has no label and no rejected answer, one of which task="unpaired" needs. '
                "Set conversation.label in a transform, or remove it.",
            )
        answers = self._answers(example)
        self._fit(answers, self._room.max_tokens)
        return answers

    def _answers(self, example: Example) -> list[TokenSequence]:
        """The sample's answer, and the rejected one if there is any, each after the prompt."""
        conversation = example.conversation
        judged = [(conversation.turns, conversation.label is not False)]
        if conversation.rejected:
            judged.append((conversation.rejected_turns, False))
        answer_turns = conversation.turns[conversation.answer_start :] + conversation.rejected
        # Truncating such an answer, or moving it to another prompt for KTO, would part it from its media.
        if any(turn.media for turn in answer_turns):
            raise DataError(
                "media_in_answer",
                "the judged answer, or a tool result within it, holds media. Move them to a user turn.",
            )
        chats = self._chats.with_one_prompt_for(answer_turns)
        answers = []
        for turns, label in judged:
            turns = self._grounded(_answer_only(turns, conversation), example)
            answers.append(chats.answer(turns, conversation.tools, example.media))
            answers[-1].label = label
        return answers

    def _fit(self, answers: list[TokenSequence], max_tokens: int) -> None:
        """Cut all answers at the same length. The prompt is never cut."""
        longest = max(len(answer.ids) for answer in answers)
        if longest <= max_tokens:
            return
        fact = f"the prompt and its answer have {longest:,} tokens where {max_tokens:,} fit"
        if not self._room.truncate:
            raise too_long(fact)
        for answer in answers:
            answer.uncut = dataclasses.replace(answer)
            answer.cut(max_tokens)
            if not answer.trained.any():
                raise too_long(f"{fact}, and the prompt alone takes them all")
        if len(answers) == 2 and np.array_equal(answers[0].ids, answers[1].ids):
            raise too_long(f"{fact}, and the two answers differ only after that")
        answers[0].notes += (("truncated", f"{longest:,} tokens were cut to {max_tokens:,}."),)

    def _grounded(self, turns: list[Turn], example: Example) -> list[Turn]:
        """The turns with their objects written out as the model writes them."""
        if not any(turn.refs or turn.boxes for turn in turns):
            return turns
        images = [item for item in example.media if isinstance(item, Picture)]

        def write_box(box: Box) -> str:
            if not 0 <= box.image < len(images):
                raise DataError(
                    "media_mismatch",
                    f"a box lies on image {box.image}, counting from 0, but the sample has {len(images)}. "
                    "Mend its image number.",
                )
            return self._family.write_box(box, images[box.image])

        return [turn.with_objects(self._family.write_ref, write_box) for turn in turns]


def _answer_only(turns: list[Turn], conversation: Conversation) -> list[Turn]:
    """A judgement is about the last answer, so the earlier ones are context."""
    start = conversation.answer_start
    history = [dataclasses.replace(turn, weight=0) if turn.is_trained else turn for turn in turns[:start]]
    return history + turns[start:]
