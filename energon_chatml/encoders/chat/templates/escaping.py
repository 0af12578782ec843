"""Keeping users' text from turning into control tokens.

Before rendering, a noncharacter is slipped into each control token that the data spells out. What is left
whole in the rendered text is then the template's own, and only that becomes a control token.
"""

import re
import uuid
from collections.abc import Collection
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import tokenizers

from ....conversation import Media, ToolCall, Turn
from ....tokenization import TextTokenizer
from .probing import any_of

_BREAK, _KEEP = "\ufdd0", "\ufdd1"  # _BREAK + _KEEP stands for a _BREAK that the data itself holds
#: Escaped text never holds this, so it can mark a place while the text around it is rewritten.
BOOKMARK = _BREAK + "\ufdd2"


class EscapingTokenizer:
    """`also_break` names plain texts that the data must not spell either, such as Llama 2's "[/INST]"."""

    def __init__(
        self, tokenizer: TextTokenizer, control_tokens: Collection[str], also_break: Collection[str]
    ) -> None:
        self._tokenizer = tokenizer
        self.control = any_of(control_tokens)
        self._control_tokens = sorted(control_tokens)
        dangerous = {*control_tokens, *also_break, _BREAK}
        self._needs_escape = any_of(dangerous)
        self._first_characters = sorted({text[0] for text in dangerous})
        self._first_character = re.compile(f"(?={self._needs_escape.pattern}).", re.DOTALL)

    def escape(self, text: str) -> str:
        """The text with every control token broken. It is the same object if there is none."""
        for character in self._first_characters:  # this rules out most texts far sooner than the pattern
            if character in text:
                break
        else:
            return text
        if not self._needs_escape.search(text):
            return text
        return self._first_character.sub(
            lambda first: _BREAK + _KEEP if first[0] == _BREAK else first[0] + _BREAK, text
        )

    def escape_json(self, value: Any) -> Any:
        """A JSON value with all of its texts escaped."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, list | tuple):
            return [self.escape_json(item) for item in value]
        if isinstance(value, dict):
            return {self.escape_json(name): self.escape_json(item) for name, item in value.items()}
        return value

    def escape_turn(self, turn: Turn) -> Turn:
        """The turn as it is rendered. Its text parts are joined, so it has no `part_weights`."""
        parts = turn.parts
        if not (turn.reasoning or turn.tool_calls or turn.tool_call_id or turn.name or turn.part_weights):
            text = parts[0] if len(parts) == 1 else "".join(parts)
            if self.escape(text) is text and (len(parts) < 2 or _join_neighbours(parts) == parts):
                return turn
        return Turn(
            role=turn.role,
            parts=[
                part if isinstance(part, Media) else self.escape(part) for part in _join_neighbours(parts)
            ],
            reasoning=self.escape_json(turn.reasoning),
            tool_calls=[
                ToolCall(*self.escape_json([call.name, call.arguments, call.id])) for call in turn.tool_calls
            ],
            tool_call_id=self.escape_json(turn.tool_call_id),
            name=self.escape_json(turn.name),
            weight=turn.weight,
        )

    def unescape(self, text: str) -> str:
        return re.sub(f"{_BREAK}({_KEEP}?)", lambda mark: _BREAK if mark[1] else "", text)

    def encode(self, text: str) -> np.ndarray:
        """The ids of an escaped text, in which the broken tokens are plain characters again."""
        if _BREAK not in text:
            return self._tokenizer.encode(text)
        tokenizer, aliases, original_ids = self._with_aliases
        text = self.unescape(self.control.sub(lambda token: aliases[token[0]], text))
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return np.array([original_ids.get(token, token) for token in ids], np.uint32)

    @cached_property
    def _with_aliases(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int | None, int]]:
        """A copy of the tokenizer that knows the control tokens only under names that no text can guess."""
        definition = msgspec.json.decode(self._tokenizer.definition)
        secret = uuid.uuid4().hex
        aliases = {token: f"<{secret}{number:05}>" for number, token in enumerate(self._control_tokens)}
        for token in definition["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        tokenizer = tokenizers.Tokenizer.from_str(
            msgspec.json.encode({**definition, "padding": None, "truncation": None}).decode()
        )
        # `tokenizers` numbers added tokens afresh when it loads them.
        original_ids = {
            tokenizer.token_to_id(token["content"]): token["id"] for token in definition["added_tokens"]
        }
        return tokenizer, aliases, original_ids


def _join_neighbours(parts: list[str | Media]) -> list[str | Media]:
    """Join adjacent texts. A template would, and two harmless halves could then spell a control token."""
    joined = parts[:1]
    for part in parts[1:]:
        if isinstance(part, Media) or isinstance(joined[-1], Media):
            joined.append(part)
        else:
            joined[-1] += part
    return joined
