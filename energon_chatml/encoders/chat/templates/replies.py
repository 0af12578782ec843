"""One turn as it would happen at inference: the prompt that the model is given, and what it then writes."""

import dataclasses
import re
from typing import NamedTuple

from ....conversation import Media, Turn
from ....errors import DataError
from .probes import ASK, QUESTION
from .rendering import Renderer, Tools
from .template import ChatTemplate
from .thoughts import ANY_MARK, ThoughtMarks

#: The variables with which templates turn reasoning on.
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Reply(NamedTuple):
    #: The turns before, with the generation prompt.
    prompt: str
    #: What the model writes, through its end token.
    text: str
    #: What the template puts after that at the end of a chat, such as a newline.
    tail: str
    #: Whether `text` holds all of the turn's reasoning and text.
    is_whole: bool


class _Rendered(NamedTuple):
    """A last turn as the template writes it. `body` starts where the prompt's `prefill` does."""

    prompt: str
    prefill: str
    body: str
    tail: str


class Replier:
    """Renders one turn at a time. The turns and tools that it is given must be escaped already."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._marks = template, template.thought_marks
        self._render = template.traits.render
        self._switch = _thinking_switch(self._render, self._marks)
        self._thinking_render = dataclasses.replace(
            self._render, options={**self._render.options, **self._switch}
        )

    def switch_for(self, turn: Turn) -> dict[str, bool]:
        """The variable that must be set for the prompt to allow this turn's reasoning, if there is one."""
        return self._switch if self._switch and self._marks and self._marks.set_apart(turn).reasoning else {}

    def reply(self, history: list[Turn], turn: Turn, tools: Tools) -> Reply:
        marks, render = self._marks, self._thinking_render if self.switch_for(turn) else self._render
        rendered = self._rendered(render, history, turn, tools)
        if marks is None or self._follows_prompt(turn, rendered):
            return self._as_rendered(turn, rendered)

        # The template drops the reasoning, or starts the turn in another way than its prompt does.
        turn = asked = marks.set_apart(turn)
        if marks.closing in rendered.prefill:  # the user has turned reasoning off
            turn = dataclasses.replace(turn, reasoning=None)
        rendered = self._rendered(render, history, turn, tools)
        if not self._follows_prompt(turn, rendered):
            if self._shows_reasoning(turn, rendered.body):  # but in a form that can't follow the prompt
                rendered = self._rendered(render, history, dataclasses.replace(turn, reasoning=None), tools)
            rendered = rendered._replace(body=_with_thought(marks, turn.reasoning, rendered))
        return self._as_rendered(asked, rendered)

    def shows(self, turn: Turn, body: str) -> bool:
        """Whether all of the turn's reasoning and text are in its rendering. Some templates drop one."""
        for part in turn.parts:
            if isinstance(part, Media) or part.strip() in body:
                continue
            if not all(piece.strip() in body for piece in ANY_MARK.split(part)):
                return False
        return not (turn.reasoning and turn.reasoning.strip()) or self._shows_reasoning(turn, body)

    def _shows_reasoning(self, turn: Turn, body: str) -> bool:
        reasoning = (turn.reasoning or "").strip()
        if not reasoning:
            return False
        if self._marks:
            return reasoning in body.rpartition(self._marks.closing)[0]
        return "reasoning" in self._template.traits.renders and reasoning in body

    def _follows_prompt(self, turn: Turn, rendered: _Rendered) -> bool:
        """Whether the template's own rendering of the turn is what the model should write."""
        assert self._marks
        spelled = sum(part.count(self._marks.closing) for part in turn.parts)
        # Some templates put an empty thought before one that the text spells out.
        has_two_thoughts = (
            spelled and not turn.reasoning and rendered.body.count(self._marks.closing) > spelled
        )
        return (
            rendered.body.startswith(rendered.prefill)
            and self.shows(turn, rendered.body)
            and not has_two_thoughts
        )

    def _as_rendered(self, turn: Turn, rendered: _Rendered) -> Reply:
        text = rendered.body.removeprefix(rendered.prefill)
        return Reply(rendered.prompt, text, rendered.tail, self.shows(turn, rendered.body))

    def _first_prompt(self, whole: str) -> str:
        """The prompt of a turn that opens the chat. Templates can't render a chat without any turn."""
        if not (opener := self._template.openers.search(whole)):
            raise DataError(
                "template_refused",
                "the chat starts with the assistant, and the template doesn't mark where that turn starts. "
                "Put a turn before it, or give it weight 0.",
            )
        return whole[: opener.end()] + self._template.traits.prefill

    def _rendered(self, render: Renderer, history: list[Turn], turn: Turn, tools: Tools) -> _Rendered:
        template = self._template
        whole = render([*history, turn], tools)
        prompt = render(history, tools, prompt=True) if history else self._first_prompt(whole)
        prefill = self._marks.prefill_of(prompt) if self._marks else ""
        if prompt.endswith(template.traits.prefill) and len(template.traits.prefill) > len(prefill):
            prefill = template.traits.prefill
        before = prompt.removesuffix(prefill)
        if whole.startswith(before):
            body = whole[len(before) :]
        else:  # the template writes the history in another way once it has been answered
            body = template.openers.split(render([ASK, turn], tools).partition(QUESTION)[2], maxsplit=1)[-1]
        body += template.closer_of(turn)
        ends = [end.end() for end in template.end_tokens.finditer(body)]
        if not ends:
            raise DataError(
                "template_refused",
                "the template doesn't end one of the assistant's turns with a token, so the model couldn't "
                "learn to stop there. Mend or remove the chat.",
            )
        return _Rendered(prompt, prefill, body[: ends[-1]], body[ends[-1] :])


def _thinking_switch(render: Renderer, marks: ThoughtMarks | None) -> dict[str, bool]:
    """The variable that turns reasoning on, where the template has that off and the user didn't choose."""
    if marks is None or not render.options.keys().isdisjoint(_THINKING_SWITCHES):
        return {}
    if marks.closing not in marks.prefill_of(render([ASK], prompt=True)):
        return {}
    switches = [switch for switch in _THINKING_SWITCHES if re.search(rf"\b{switch}\b", render.source)]
    return dict.fromkeys(switches[:1], True)


def _with_thought(marks: ThoughtMarks, reasoning: str | None, rendered: _Rendered) -> str:
    """A body that starts with the prefill and holds `reasoning`, made from one that has no reasoning."""
    gap, answer = marks.split_empty_thought(rendered.body)
    prefill = rendered.prefill
    if marks.closing in prefill:
        return prefill + answer
    if marks.opening not in prefill:
        if not reasoning:
            return prefill + rendered.body.removeprefix(prefill)
        prefill += marks.opening + marks.padding
    thought = reasoning.strip() + marks.padding if reasoning else ""
    return prefill + thought + marks.closing + (marks.gap if gap is None else gap) + answer
