"""Rendering turns with a model's own chat template, in the message form which that template reads."""

import functools
import json
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ....conversation import Turn
from ....errors import DataError, UserError
from .sandbox import compiled, variables_read_by

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

ChatMessage = dict[str, Any]
Tools = list[dict[str, Any]]

_STOCK_MODULES = ("transformers.tokenization_utils_base", "transformers.processing_utils")
_SET_FOR_EACH_CHAT = ("messages", "tools", "add_generation_prompt")
_logger = logging.getLogger("energon_chatml")


class TemplateOwner(Protocol):
    """A tokenizer or a processor."""

    #: One template, or several by their names.
    chat_template: str | dict[str, str]

    def apply_chat_template(self, conversation: list[ChatMessage], **options: object) -> str: ...


@dataclass(frozen=True)
class Renderer:
    """Templates disagree on how messages are spelled. `probing` finds the settings that one needs."""

    owner: TemplateOwner
    #: The user's `template_kwargs`.
    options: Mapping[str, object] = field(default_factory=dict)
    #: Whether a message's content is always a list of typed parts, even where it is one text.
    typed_parts: bool = False
    #: Whether a call's arguments are given as JSON text, rather than as a dict.
    arguments_as_json: bool = False
    needs_call_ids: bool = False

    def __post_init__(self) -> None:
        if taken := sorted(self.options.keys() & _SET_FOR_EACH_CHAT):
            raise UserError(
                f"template_kwargs has {taken[0]!r}, which is set for each chat, so it would be ignored. "
                "Remove it. Tools belong in the data, or a transform can set conversation.tools."
            )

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
            return compiled(self.source)(self._variables | chat)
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
        """Those of `variables` that the template doesn't read. A message's fields don't count."""
        if not (variables := list(variables)):
            return []
        read = variables_read_by(self.source)
        return [variable for variable in variables if variable not in read]

    @functools.cached_property
    def _variables(self) -> dict[str, object] | None:
        """The variables that `apply_chat_template` would pass beside the chat, or None if it must be called.

        We avoid that method, because it copies every message three times, which is slower than rendering.
        """
        is_stock = self.owner.apply_chat_template.__module__ in _STOCK_MODULES
        if not is_stock or not isinstance(self.owner.chat_template, str) or "chat_template" in self.options:
            return None
        tokenizer: PreTrainedTokenizerBase = getattr(self.owner, "tokenizer", self.owner)
        return {"documents": None, **tokenizer.special_tokens_map, **self.options}

    def _message(self, turn: Turn) -> ChatMessage:
        message = turn.to_openai(typed_parts=self.typed_parts)
        if turn.reasoning is not None:
            message["thinking"] = message["reasoning"] = turn.reasoning  # other names for reasoning_content
        if self.arguments_as_json:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message


def find_renderer(
    processor: "ProcessorMixin | PreTrainedTokenizerBase", options: Mapping[str, object]
) -> Renderer | None:
    """A renderer with the processor's template, or else its tokenizer's."""
    for owner in (processor, getattr(processor, "tokenizer", processor)):
        if getattr(owner, "chat_template", None):
            render = Renderer(owner, options)
            # This is only a warning, since a program may well pass the same variables to several models.
            for variable in render.never_reads(options):
                _logger.warning("template_kwargs has %r, which the chat template never reads.", variable)
            return render
    return None


def _add_call_ids(messages: list[ChatMessage]) -> None:
    """ShareGPT has no call ids. Mistral's templates insist on nine letters or digits."""
    unanswered: deque[str] = deque()
    calls = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            calls += 1
            unanswered.append(call.setdefault("id", f"call{calls:05}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.popleft())
