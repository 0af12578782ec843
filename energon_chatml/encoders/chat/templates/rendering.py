"""Rendering turns with a model's own chat template, in the message form which that template reads."""

import json
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ....conversation import Turn
from ....errors import DataError


@dataclass(frozen=True)
class Renderer:
    """Templates disagree on how messages are spelled. `probing` finds the settings that one needs."""

    owner: Any  # a tokenizer or a processor
    options: dict[str, Any] = field(default_factory=dict)
    typed_parts: bool = False
    reasoning_key: str = "reasoning_content"
    arguments_as_json: bool = False
    needs_call_ids: bool = False

    def __call__(self, turns: list[Turn], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """`prompt` ends the text with the header that asks the model to answer."""
        messages = [self._message(turn) for turn in turns]
        if self.needs_call_ids:
            _add_call_ids(messages)
        try:
            return self.owner.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt, **self.options
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise DataError(
                "template_refused",
                f"the chat template refuses this conversation ({error}). Mend or remove it.",
            ) from error

    def _message(self, turn: Turn) -> dict[str, Any]:
        message = turn.to_openai(typed_parts=self.typed_parts)
        if turn.reasoning is not None:
            message[self.reasoning_key] = message.pop("reasoning_content")
        if self.arguments_as_json:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message


def _add_call_ids(messages: list[dict[str, Any]]) -> None:
    """ShareGPT has no call ids. Mistral's templates insist on nine letters or digits."""
    unanswered: deque[str] = deque()
    calls = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            calls += 1
            unanswered.append(call.setdefault("id", f"call{calls:05}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.popleft())
