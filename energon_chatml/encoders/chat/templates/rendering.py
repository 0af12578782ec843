"""Rendering turns with a model's own chat template, in the message form which that template reads."""

import functools
import json
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jinja2.nodes

from ....conversation import Turn
from ....errors import DataError

Message = dict[str, Any]
Tools = list[dict[str, Any]]

_STOCK_MODULES = ("transformers.tokenization_utils_base", "transformers.processing_utils")
_DICT_ATTRIBUTES = frozenset(dir(dict))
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
            return _compiled(self.owner.chat_template)(
                self._variables, messages=messages, tools=tools or None, add_generation_prompt=prompt
            )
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
        names = _sandbox_of(self.source).parse(self.source).find_all(jinja2.nodes.Name)
        read = {name.name for name in names if name.ctx == "load"}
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


def _sandbox_of(source: str) -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source).environment


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> Callable[..., str]:
    """The template in transformers' own sandbox, which gives the same answers here, only sooner."""
    sandbox = _sandbox_of(source).overlay()
    checked_getattr, is_safe = sandbox.getattr, sandbox.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def quick_getattr(value: Any, name: str) -> Any:
        if type(value) is dict and name not in _DICT_ATTRIBUTES:  # such as message.role
            return value[name] if name in value else sandbox.undefined(obj=value, name=name)
        return checked_getattr(value, name)

    def remembered_is_safe(value: Any, name: str, attribute: Any) -> bool:
        if (key := (type(value), name)) not in verdicts:
            verdicts[key] = is_safe(value, name, attribute)
        return verdicts[key]

    sandbox.getattr, sandbox.is_safe_attribute = quick_getattr, remembered_is_safe
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which each rendering would walk twice
    return template.render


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
