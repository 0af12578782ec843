"""From places in a rendered text to places among its token ids, without the tokenizer's slow offsets.

The n-th control token of the text is the n-th among the ids. So only the few characters between a place
and the control token before it, such as `<|im_start|>assistant⏎`, have to be tokenized a second time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from ....errors import DataError
from .escaping import EscapingTokenizer
from .token_sets import TokenSet

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_CACHED_TEXT, _CACHED_TEXTS = 64, 10_000


class Aligner:
    def __init__(
        self,
        hf_tokenizer: "PreTrainedTokenizerBase",
        tokenizer: EscapingTokenizer,
        control_ids: Collection[int],
    ) -> None:
        self._tokenizer, self._hf_tokenizer = tokenizer, hf_tokenizer
        self._is_control = TokenSet(control_ids)
        self._short_texts: dict[str, list[int]] = {}
        # The text after a cut is tokenized behind this token, so that it isn't taken for the start of a text.
        # Some tokenizers add a space even then, and their texts can't be cut.
        self._lead_token = self._decode(sorted(control_ids)[:1])
        sample = f"{self._lead_token}a"
        self._can_cut = bool(control_ids) and self._decode(self._encode_short(sample)) == sample

    def encode(self, text: str, places: list[int], cut: int | None = None) -> tuple[np.ndarray, list[int]]:
        """The ids of `text`, and how many of them end at or before each place. No token crosses `cut`."""
        if cut is not None:
            return self._encode_in_two(text, places, cut)
        ids = self._tokenizer.encode(text)
        starts = [match.start() for match in self._tokenizer.control.finditer(text)]
        control_indexes = self._is_control(ids).nonzero()[0].tolist()
        if len(starts) != len(control_indexes):
            raise DataError("template_refused", "the tokenizer splits one of the template's special tokens.")
        indexes = []
        for place in places:
            before = bisect_left(starts, place) - 1
            start, first = (starts[before], control_indexes[before]) if before >= 0 else (0, 0)
            alone = self._encode_short(text[start:place])
            count = len(alone)
            is_one_control_token = count == 1 and before >= 0
            if not is_one_control_token and ids[first : first + count].tolist() != alone:
                # A token reaches across the place, so the text before it has other tokens than it has alone.
                count = self._tokens_within(alone, ids[first : first + count + 8].tolist())
            indexes.append(first + count)
        return ids, indexes

    def would_merge(self, prompt_end: str, answer_start: str) -> bool:
        """Whether one token would hold the end of a prompt and the start of its answer, as "⏎⏎" can.

        At inference the prompt is tokenized alone, so the model never meets that token there.
        """
        alone, joined = self._encode_short(prompt_end), self._encode_short(prompt_end + answer_start)
        if joined[: len(alone)] == alone or not self._can_cut:
            return False
        return self._decode(joined[: self._tokens_within(alone, joined)]) != self._decode(alone)

    def _encode_in_two(self, text: str, places: list[int], cut: int) -> tuple[np.ndarray, list[int]]:
        split, moved = bisect_right(places, cut), len(self._lead_token) - cut
        head, before = self.encode(text[:cut], places[:split])
        rest, after = self.encode(self._lead_token + text[cut:], [place + moved for place in places[split:]])
        return np.concatenate([head, rest[1:]]), before + [len(head) + index - 1 for index in after]

    def _tokens_within(self, alone: list[int], actual: list[int]) -> int:
        """How many of the ids `actual` lie wholly within a text that has the ids `alone` by itself."""
        pairs = zip(actual, alone, strict=False)
        same = next((index for index, (one, other) in enumerate(pairs) if one != other), len(actual))
        count = same
        rest = self._decode(alone[same:])
        while count < len(actual) and rest.startswith(self._decode(actual[same : count + 1])):
            count += 1
        return count

    def _encode_short(self, text: str) -> list[int]:
        if (ids := self._short_texts.get(text)) is None:
            ids = self._tokenizer.encode(text).tolist()
            if len(text) <= _LONGEST_CACHED_TEXT and len(self._short_texts) < _CACHED_TEXTS:
                self._short_texts[text] = ids
        return ids

    def _decode(self, ids: list[int]) -> str:
        return self._hf_tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
