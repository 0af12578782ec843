import contextlib
import os
import sys
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import click

from ..indexed import tokenizing
from .jobs import job_options, report


class _KeysAsInMegatron(click.Command):
    """Megatron's `--json-keys a b` takes every word up to the next option; click's options take one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--json-keys" in args:
            start = args.index("--json-keys") + 2
            more = list(takewhile(lambda word: not word.startswith("-"), args[start:]))
            args = [*args[:start], *(f"--json-keys={key}" for key in more), *args[start + len(more) :]]
        return super().parse_args(ctx, args)


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports torch wherever it finds it, which takes seconds, and a tokenizer needs none."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


@click.command(cls=_KeysAsInMegatron, context_settings={"show_default": True})
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--tokenizer", required=True, metavar="NAME", help="A Hugging Face name or folder.")
@click.option(
    "--output-prefix", required=True, metavar="PREFIX", help="Writes PREFIX_KEY_document.bin and .idx."
)
@click.option(
    "--json-keys", multiple=True, default=["text"], metavar="KEY...", help="The keys that hold text."
)
@click.option("--append-eod", is_flag=True, help="End each document with the tokenizer's eos token.")
@click.option(
    "--special-tokens/--no-special-tokens",
    default=True,
    help="Add what the tokenizer adds by default, such as a beginning-of-text token.",
)
@job_options
def tokenize(sources: tuple[str, ...], output_prefix: str, max_rejects: float, **options: Any) -> None:
    """Turn text into Megatron's .bin and .idx files.

    A SOURCE is a JSON, JSONL, CSV, TSV, Parquet, Arrow, .xlsx or .txt file, a folder of them, or a glob.
    It may be an s3://, msc:// or hf://datasets/ URL, and PREFIX may be in a bucket.
    If the command is stopped, run it again: it does only what is left.
    """
    with _without_torch():
        summary = tokenizing.tokenize(sources, output_prefix, **options)
    outcome = [
        f"{output_prefix}_{key}_document.bin and .idx: {tokens:,} {summary.dtype} tokens"
        for key, tokens in summary.tokens_by_key.items()
    ]
    report(summary, "\n".join([*outcome, f"Tokenized by {summary.engine}."]), max_rejects=max_rejects)
