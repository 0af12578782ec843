"""Megatron's .bin/.idx datasets: a faster `IndexedDatasetBuilder`, and text files to datasets."""

from .tokenizing import TokenizeSummary, tokenize

__all__ = ["TokenizeSummary", "tokenize"]
