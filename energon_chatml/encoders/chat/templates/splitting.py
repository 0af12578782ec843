"""Splitting a chat into as few texts as it takes to train each turn after the prompt it has at inference.

Many templates rewrite the past. Qwen3's drops the reasoning of all but the last exchange, so one rendering
of a chat can't both show the first answer's reasoning and give the second answer its true context.

The exact way renders each trained turn with its own prompt (see `replies`). It then goes from the last turn
to the first, and starts a new text for each turn that no later text holds already. That takes two
renderings for each turn, so it is first tried, once, on a made-up chat of the same shape. If that comes out
as one text, equal to the rendering of the whole, real chats of this shape take one rendering and one scan.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ....conversation import Turn
from ....errors import DataError
from . import probes, probing
from .rendering import Tools
from .replies import Replier, Reply
from .shapes import abridged, made_up_chat, shape_of
from .template import ChatTemplate, Span

_CACHED_SHAPES = 10_000
_CHARACTERS_AROUND_A_CUT = 24


class Transcript(NamedTuple):
    """The escaped text of one sequence."""

    text: str
    #: What the model writes in each turn that is trained here, by the turn's index, in order.
    answers: dict[int, Span]
    #: Where the last prompt ends, if the text must be tokenized in two pieces to keep its tokens.
    cut: int | None = None
    #: Whether the answers hold all of their turns' reasoning and text.
    is_whole: bool = True


class ChatSplitter:
    """With `splits` False, a chat is always one text, as the template renders it whole."""

    def __init__(self, template: ChatTemplate, *, splits: bool) -> None:
        self._template, self._splits = template, splits
        self.replier = Replier(template)
        self._prompt_ends = [opener + template.traits.prefill for opener in sorted(template.traits.openers)]
        #: The transcript of the made-up chat of each shape, or None if one rendering won't do.
        self._trials: dict[str, Transcript | None] = {}
        self._check_on_a_probe()

    def __call__(self, turns: list[Turn], tools: Tools, max_tokens: int | None = None) -> list[Transcript]:
        """The texts of a chat whose last turn is trained.

        Turns whose prompts alone have more than `max_tokens` may be left out. One of them is always kept, so
        that the caller sees the overflow.
        """
        template = self._template
        turns = list(map(template.tokenizer.escape_turn, turns))
        tools = tools and template.tokenizer.escape_json(tools)
        shape = shape_of(turns, tools, template.thought_marks) if self._splits else None
        if shape is not None and (trial := self._trial(shape)):
            whole = self._in_one_rendering(turns, tools)
            # If the template left out text here but not in the made-up chat, that chat was no guide.
            is_like_the_trial = whole.is_whole or not trial.is_whole
            if is_like_the_trial and self._starts_as_at_inference(whole):
                return [whole]
        template.check_renders(turns, tools)
        if not self._splits:
            return [self._in_one_rendering(turns, tools)]
        return self._turn_by_turn(turns, tools, max_tokens)

    def _in_one_rendering(self, turns: list[Turn], tools: Tools) -> Transcript:
        template = self._template
        text = template.traits.render(turns, tools) + template.closer_of(turns[-1])
        indexes = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        answers, is_whole = {}, True
        for index, span in zip(indexes, template.find_answers(text, len(indexes)), strict=True):
            if turns[index].weight > 0:
                answers[index] = span
                is_whole = is_whole and self.replier.shows(turns[index], text[span[0] : span[1]])
        return Transcript(text, answers, None, is_whole)

    def _starts_as_at_inference(self, whole: Transcript) -> bool:
        """Whether each answer follows the usual end of a prompt, and starts with a token of its own.

        The made-up chat can't show that, because it depends on the words: an answer may start with a newline.
        """
        text = whole.text
        for start, _ in whole.answers.values():
            for prompt_end in self._prompt_ends:
                if text.endswith(prompt_end, 0, start):
                    break
            else:
                return False
            # A space merges with the prompt's newline only if another newline follows it.
            end = start + (_CHARACTERS_AROUND_A_CUT if text[start].isspace() else 1)
            if self._template.aligner.would_merge(prompt_end, text[start:end]):
                return False
        return True

    def _turn_by_turn(self, turns: list[Turn], tools: Tools, max_tokens: int | None) -> list[Transcript]:
        transcripts: list[Transcript] = []
        for index, reply in reversed(list(self._replies(turns, tools, max_tokens))):
            prompt, text = reply.prompt, reply.text
            merges = self._template.aligner.would_merge(
                prompt[-_CHARACTERS_AROUND_A_CUT:], text[:_CHARACTERS_AROUND_A_CUT]
            )
            for number, later in enumerate([] if merges else transcripts):
                if span := self._find(reply, later.text):
                    answers, is_whole = {index: span, **later.answers}, later.is_whole and reply.is_whole
                    transcripts[number] = later._replace(answers=answers, is_whole=is_whole)
                    break
            else:
                answers = {index: (len(prompt), len(prompt) + len(text))}
                cut = len(prompt) if merges else None
                transcripts.insert(0, Transcript(prompt + text + reply.tail, answers, cut, reply.is_whole))
        return transcripts

    def _replies(
        self, turns: list[Turn], tools: Tools, max_tokens: int | None
    ) -> Iterable[tuple[int, Reply]]:
        """The reply of each trained turn, with its index.

        Once a prompt is too long, the later ones of its exchange are too, so they aren't rendered.
        """
        overflows = False
        for index, turn in enumerate(turns):
            if turn.role == "user":  # this exchange may fit again, without the reasoning of the last
                overflows = False
            elif turn.is_trained and not overflows:
                reply = self.replier.reply(turns[:index], turn, tools)
                yield index, reply
                if max_tokens and len(reply.prompt) > max_tokens:
                    overflows = len(self._template.tokenizer.encode(reply.prompt)) > max_tokens
                if overflows and turns[index - 1].role == "user":
                    return

    def _find(self, reply: Reply, text: str) -> Span | None:
        """Where a later text holds the reply after the same prompt. It may lack an empty thought there."""
        if not text.startswith(reply.prompt):
            return None
        start, end_tokens, marks = len(reply.prompt), self._template.end_tokens, self._template.thought_marks
        *_, last_end = end_tokens.finditer(reply.text)
        written = reply.text[: last_end.start()]
        for form in (written, marks.split_empty_thought(written)[1] if marks else written):
            if text.startswith(form, start) and (end := end_tokens.match(text, start + len(form))):
                return start, end.end()
        return None

    def _trial(self, shape: str) -> Transcript | None:
        """One rendering of a made-up chat of this shape, or None if the exact way gives another result."""
        if shape not in self._trials:
            if len(self._trials) >= _CACHED_SHAPES:
                self._trials.clear()
            shorter = abridged(shape)
            self._trials[shape] = (
                self._try(*made_up_chat(shape)) if shorter == shape else self._trial(shorter)
            )
        return self._trials[shape]

    def _try(self, turns: list[Turn], tools: Tools) -> Transcript | None:
        try:
            self._template.check_renders(turns, tools)
            whole = self._in_one_rendering(turns, tools)
            return whole if [whole] == self._turn_by_turn(turns, tools, None) else None
        except DataError:
            return None

    def _check_on_a_probe(self) -> None:
        try:
            transcripts = self([probes.ASK, probes.REPLY] * 2, [])
        except DataError as error:
            raise probing.unusable(str(error)) from error
        for transcript in transcripts:
            for start, end in transcript.answers.values():
                trained = transcript.text[start:end]
                if trained.count(probes.ANSWER) != 1 or probes.QUESTION in trained:
                    raise probing.unusable(f"it would train on {trained!r} for the answer {probes.ANSWER!r}")
