"""Megatron's builder as it ships, whether or not this process has patched the real one."""

import functools
import importlib.util
from types import SimpleNamespace


@functools.cache
def stock_builder_class():
    """Running the module's source again gives a class of its own, which `patch()` never sees."""
    spec = importlib.util.find_spec("megatron.core.datasets.indexed_dataset")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.IndexedDatasetBuilder


def draw_gpt_samples(prefix, *, vocab_size, seq_length, count):
    """The first `count` training samples that Megatron's GPTDataset makes of a .bin/.idx pair."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_length,
        blend=([str(prefix)], None),
        split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=vocab_size, eod=vocab_size - 1, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [count, None, None], lambda: True, config).build()
    return [train[index] for index in range(count)]
