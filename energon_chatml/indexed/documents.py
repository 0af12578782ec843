"""A row's text as a document's token ids, by the rules of Megatron-LM's preprocess_data.py."""

from typing import TYPE_CHECKING

import numpy as np

from ..conversation.values import as_text, malformed
from ..errors import DataError, UserError
from ..tokenization import TextTokenizer
from .index import token_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def sentences_of(row: object, key: str) -> list[str]:
    """The text under `key`, or the list of texts that is there."""
    if not isinstance(row, dict):
        raise malformed("the row", row, "it must be a JSON object")
    if key not in row:
        alike = [name for name in row if name.strip().lower() == key.lower()]
        if len(alike) != 1:
            raise DataError(
                "missing_key", f"the row has the keys {list(row)!r:.400}, but not {key!r}. Set --json-keys."
            )
        key = alike[0]
    value = row[key]
    if type(value) is str:
        return [value]
    return [as_text(item, f'"{key}"') for item in (value if isinstance(value, list) else [value])]


class DocumentEncoder:
    """Holds nothing of transformers, which Ray's workers then needn't import."""

    def __init__(
        self, hf_tokenizer: "PreTrainedTokenizerBase", *, append_eod: bool, special_tokens: bool
    ) -> None:
        self.tokenizer = TextTokenizer(hf_tokenizer)
        self.dtype = token_dtype(len(hf_tokenizer))
        before, after = _tokens_around_a_text(hf_tokenizer) if special_tokens else ([], [])
        end = [_end_of_document(hf_tokenizer)] if append_eod else []
        self.before, self.after, self.end = (np.array(ids, np.uint32) for ids in (before, after, end))

    def encode(self, documents: list[list[str]]) -> tuple[np.ndarray, list[int], list[int]]:
        """All the tokens, the length of each sequence, and the number of sequences in each document.

        A sentence without tokens is no sequence, and a document without sequences gets no end token.
        """
        encode, around = self.tokenizer.encode, len(self.before) + len(self.after)
        pieces, lengths, counts = [np.empty(0, np.uint32)], [], []
        for sentences in documents:
            count = 0
            for sentence in sentences:
                ids = encode(sentence)
                if length := len(ids) + around:
                    pieces += (self.before, ids, self.after) if around else (ids,)
                    lengths.append(length)
                    count += 1
            if count and len(self.end):
                pieces.append(self.end)
                lengths[-1] += 1
            counts.append(count)
        tokens = np.frombuffer(b"".join(pieces), np.uint32)  # type: ignore[arg-type]
        if (largest := tokens.max(initial=0)) > np.iinfo(self.dtype).max:
            raise UserError(f"The tokenizer gave the id {largest}, far past its size. Close its ids' gaps.")
        return tokens.view(np.int32).astype(self.dtype, copy=False), lengths, counts


def _tokens_around_a_text(hf_tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    encoded = hf_tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    if all(added):
        raise UserError("The tokenizer has no token for the letter a. Check that its folder is complete.")
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def _end_of_document(hf_tokenizer: "PreTrainedTokenizerBase") -> int:
    for token in (hf_tokenizer.eos_token_id, hf_tokenizer.sep_token_id):
        if token is not None:
            return token
    raise UserError("The tokenizer has no eos_token to end documents with. Set one, or drop --append-eod.")
