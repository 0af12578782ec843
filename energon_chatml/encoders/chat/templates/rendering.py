"""Rendering turns with a model's own chat template, in the message form which that template reads."""

import functools
import json
import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ....conversation import Turn
from ....errors import DataError
from .sandbox import compiled, variables_read_by

Message = dict[str, Any]
Tools = list[dict[str, Any]]

_STOCK_MODULES = ("transformers.tokenization_utils_base", "transformers.processing_utils")
_logger = logging.getLogger("energon_chatml")


@dataclass(frozen=True)
class Renderer:
    """Templates disagree on how messages are spelled. `probing` finds the settings that one needs."""

    owner: Any  # a tokenizer or a processor
    options: dict[str, Any] = field(default_factory=dict)
    typed_parts: bool = False
    arguments_as_json: bool = False
    needs_call_ids: bool = False

    def __call__(self, turns: list[Turn], tools: Tools | None = None, *, prompt: bool = False) -> str:
        """`prompt` ends the text with the header that asks the model to answer."""
        messages = [self._message(turn) for turn in turns]
        if self.needs_call_ids:
            _add_call_ids(messages)
        try:
            if self._variables is None:
                return self.owner.apply_chat_template(
                    messages,
                    tools=tools or None,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **self.options,
                )
            chat = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
            return compiled(self.owner.chat_template)(self._variables | chat)
        except Exception as error:  # a template is a program, and can fail in any way
            raise DataError(
                "template_refused",
                f"the chat template refuses this conversation ({error}). Mend or remove it.",
            ) from error

    @property
    def source(self) -> str:
        """The template's text. An owner with several templates gives them all."""
        template = self.owner.chat_template
        return template if isinstance(template, str) else "\n".join(template.values())

    def never_reads(self, variables: Iterable[str]) -> list[str]:
        """Those of `variables` that the template doesn't use. A message's field of that name is no use."""
        if not (variables := list(variables)):
            return []
        read = variables_read_by(self.source)
        return [variable for variable in variables if variable not in read]

    @functools.cached_property
    def _variables(self) -> dict[str, Any] | None:
        """What `apply_chat_template` gives the template beside the chat, or None if it must be called.

        It copies every message three times first, which takes longer than the rendering.
        """
        is_stock = self.owner.apply_chat_template.__module__ in _STOCK_MODULES
        if not is_stock or not isinstance(self.owner.chat_template, str) or "chat_template" in self.options:
            return None
        tokenizer = getattr(self.owner, "tokenizer", self.owner)
        return {"documents": None, **tokenizer.special_tokens_map, **self.options}

    def _message(self, turn: Turn) -> Message:
        message = turn.to_openai(typed_parts=self.typed_parts)
        if turn.reasoning is not None:
            message["thinking"] = message["reasoning"] = turn.reasoning  # other names for reasoning_content
        if self.arguments_as_json:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message


def find_renderer(processor: Any, options: dict[str, Any]) -> Renderer | None:
    """A renderer with the processor's template, or else its tokenizer's."""
    for owner in (processor, getattr(processor, "tokenizer", None)):
        if getattr(owner, "chat_template", None):
            render = Renderer(owner, options)
            # It is no error, since a program may well pass the same variables to several models.
            for variable in render.never_reads(options):
                _logger.warning("template_kwargs has %r, which the chat template never reads.", variable)
            return render
    return None


def _add_call_ids(messages: list[Message]) -> None:
    """ShareGPT has no call ids. Mistral's templates insist on nine letters or digits."""
    unanswered: deque[str] = deque()
    calls = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            calls += 1
            unanswered.append(call.setdefault("id", f"call{calls:05}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.popleft())
