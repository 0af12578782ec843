"""The marks between which a model writes its reasoning."""

import dataclasses
import re
from dataclasses import dataclass

from ....conversation import Media, Turn


@dataclass(frozen=True)
class ThoughtMarks:
    opening: str
    closing: str
    #: What the model writes inside the marks, on either side of the reasoning, and after them.
    padding: str
    gap: str

    def prefill_of(self, prompt: str) -> str:
        """The marks at the end of a generation prompt, which open a thought or close an empty one."""
        marks = rf"(?:{re.escape(self.opening)}\s*)?(?:{re.escape(self.closing)}\s*)?\Z"
        return re.findall(marks, prompt[-64:])[0]

    def split_empty_thought(self, text: str) -> tuple[str | None, str]:
        """The space after an empty thought that starts `text`, and the rest. Without one, None and `text`."""
        empty = re.match(rf"\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}(\s*)", text)
        return (empty[1], text[empty.end() :]) if empty else (None, text)

    def set_apart(self, turn: Turn) -> Turn:
        """The turn, with reasoning that its text spells out moved to `reasoning`."""
        first = turn.parts[0] if turn.parts else ""
        if turn.reasoning or isinstance(first, Media) or self.closing not in first:
            return turn
        thought, _, answer = first.partition(self.closing)
        thought = thought.strip().removeprefix(self.opening).strip()
        return dataclasses.replace(turn, parts=[answer.lstrip(), *turn.parts[1:]], reasoning=thought or None)


_KNOWN_MARKS = (
    ThoughtMarks("<think>", "</think>", padding="\n", gap="\n\n"),
    ThoughtMarks("<|channel>thought", "<channel|>", padding="\n", gap=""),  # Gemma 4
    ThoughtMarks("[THINK]", "[/THINK]", padding="", gap=""),  # Mistral
)
#: Any of the marks. Templates move them about, and change the space around them.
ANY_MARK = re.compile(
    "|".join(re.escape(mark) for marks in _KNOWN_MARKS for mark in (marks.opening, marks.closing))
)


def find_marks(template_source: str) -> ThoughtMarks | None:
    """The marks that a template mentions. Without any, its model doesn't reason, or does so in messages."""
    for marks in _KNOWN_MARKS:
        if marks.opening in template_source or marks.closing in template_source:
            return marks
    return None
