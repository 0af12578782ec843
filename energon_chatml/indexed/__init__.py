"""Megatron's .bin/.idx datasets: a faster `IndexedDatasetBuilder`, and text files to datasets."""
