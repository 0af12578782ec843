"""`tokenize`: text rows to the .bin and .idx files that Megatron-LM's preprocess_data.py would write."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from ..encoders.pretrained import pretrained
from ..errors import UserError
from ..jobs.journal import Journal
from ..jobs.rejects import RowCounts
from ..jobs.run import count_rows, run_tasks
from ..jobs.tasks import plan_tasks
from ..sources import Paths, find_sources
from ..storage import PathName, as_path
from .documents import DocumentEncoder
from .pairs import pair_for
from .pieces import WritePieces

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class TokenizeSummary(RowCounts):
    engine: str
    dtype: str
    tokens_by_key: dict[str, int]


def tokenize(
    sources: Paths,
    output_prefix: PathName,
    *,
    tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerBase | ProcessorMixin",
    json_keys: Sequence[str] = ("text",),
    append_eod: bool = False,
    special_tokens: bool = True,
    workers: int | None = None,
    ray: str | None = None,
) -> TokenizeSummary:
    """Write PREFIX_KEY_document.bin and .idx for each key, with a document for each row, in input order.

    `tokenizer` is a Hugging Face name, folder or tokenizer. With `special_tokens`, it adds what it adds by
    default, such as a beginning-of-text token. Bad rows, restarts and `ray` are as in `convert`.
    """
    keys = [json_keys] if isinstance(json_keys, str) else list(dict.fromkeys(json_keys))
    if not keys or any("/" in key for key in keys):
        raise UserError(f"The JSON keys are {keys}. Give at least one, and none with a slash.")
    prefix = as_path(output_prefix)
    if str(output_prefix).rpartition("/")[2] in ("", ".", "..") or not prefix.name:
        raise UserError(
            f"The output prefix {output_prefix} must end in the start of a file name, as in out/web."
        )
    rejects_path = prefix.with_name(f"{prefix.name}_rejects.jsonl")
    journal = Journal(prefix.with_name(f".{prefix.name}.energon-chatml"), rejects_path)
    found = find_sources(sources, columns=[key.lower() for key in keys], ignore=[journal.rejects_path])
    loaded = pretrained(tokenizer, "AutoTokenizer")
    hf_tokenizer = getattr(loaded, "tokenizer", loaded)  # a processor holds one
    encoder = DocumentEncoder(hf_tokenizer, append_eod=append_eod, special_tokens=special_tokens)
    del loaded, hf_tokenizer  # or each forked worker would start with 100 MB that it has no use for
    pairs = [pair_for(key, place, prefix, encoder.dtype, journal) for place, key in enumerate(keys)]
    outputs = [path for pair in pairs for path in (pair.idx_path, pair.bin_path)]
    settings = {
        "list of keys": keys,
        "tokenizer's hash": xxh3_128_hexdigest(encoder.tokenizer.definition.encode()),
        "list of tokens around a text": [encoder.before.tolist(), encoder.after.tolist()],
        "end-of-document token": encoder.end.tolist(),
    }
    way_out = f"Choose another prefix, or delete {prefix}_* and {journal.folder} to start again."
    with journal.running(
        found, settings, outputs=lambda: [path for path in outputs if path.exists()], way_out=way_out
    ):
        if summary := journal.summary(TokenizeSummary):
            return summary
        for pair in pairs:
            pair.reopen()
        # Enough tasks to keep many workers busy, but not millions of them. The output doesn't depend on this.
        task_bytes = min(max(sum(source.size for source in found) // 64, 1 << 20), 64 << 20)
        tasks = plan_tasks(found, max_bytes=task_bytes)
        receipts = []
        finished = run_tasks(WritePieces(encoder, pairs), tasks, journal, workers=workers, ray=ray)
        with contextlib.closing(finished):
            for receipt in finished:
                for pair in pairs:
                    pair.append(receipt)
                receipts.append(receipt)
        counts = count_rows(receipts, journal)
        tokens = {pair.key: pair.finish(len(receipts)) for pair in pairs}
        summary = TokenizeSummary(
            **vars(counts), engine=encoder.tokenizer.engine, dtype=encoder.dtype.name, tokens_by_key=tokens
        )
        journal.end(summary, outputs)
    return summary
