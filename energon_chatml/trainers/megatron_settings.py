"""Megatron-LM's settings: reading them in any release, and mending or refusing those that would mis-train."""

import argparse
from typing import Any

import megatron.core
from megatron.core import mpu
from megatron.training import get_args, global_vars
from packaging.version import Version

from .megatron_batches import notify
from .options import refuse

#: The flags that make Megatron pack samples itself.
_OWN_PACKING = (
    "hybrid_context_parallel",
    "dynamic_context_parallel",
    "sequence_packing_scheduler",
    "use_varlen_dataset",
)


class Settings:
    """Gives each setting under the name of its flag, wherever this release keeps it.

    Release 0.21 moved many of them from `args` into a run config and a train state.
    """

    def __init__(self) -> None:
        self.args: argparse.Namespace = get_args()
        self._owners: list[object] = [self.args]
        if hasattr(global_vars, "get_train_state"):
            config = global_vars.get_run_config()
            sections = (config.train, config.validation, config.data.dataloader, config.rng, config.tokenizer)
            self._owners[:0] = (global_vars.get_train_state(), *sections, config.model.transformer)

    def __getattr__(self, name: str) -> Any:
        """None for a setting that this release lacks."""
        values = (getattr(owner, name, None) for owner in self._owners)
        return next((value for value in values if value is not None), None)

    def change(self, **values: object) -> None:
        for name, value in values.items():
            for owner in self._owners:
                if hasattr(owner, name):
                    setattr(owner, name, value)


def check_training(settings: Settings) -> None:
    has_boundaries = settings.sft or (
        settings.dataloader_inter_document_masking and settings.context_parallel_size == 1
    )
    refuse(
        {
            "Add --sft. Without it, the samples' boundaries don't reach every rank.": not has_boundaries,
            "Add --calculate-per-token-loss. Without it, a row with one trained token weighs as much as a "
            "full one.": not settings.calculate_per_token_loss,
            "Use --micro-batch-size 1, and a longer --seq-length if there is room. Pipeline stages can't "
            "exchange several packed rows.": (
                settings.pipeline_model_parallel_size > 1
                and settings.micro_batch_size > 1
                and not settings.variable_seq_lengths
            ),
            "Remove --overlap-moe-expert-parallel-comm. Its schedule gets no boundaries, so packed samples "
            "would see each other.": bool(settings.overlap_moe_expert_parallel_comm),
            **{
                f"Remove --{name.replace('_', '-')}. It packs samples, and these are packed already.": (
                    bool(getattr(settings, name))
                )
                for name in _OWN_PACKING
            },
        }
    )
    # Megatron would put a sampler around our batches, and wait for a mask that packed attention doesn't use.
    settings.change(dataloader_type="external", create_attention_mask_in_dataloader=False)


def mend_evaluation(settings: Settings) -> None:
    _mend_evaluation_batch(settings)
    # Under --sft, older releases average the micro-batches' mean losses, so a filler counts as a loss of 0.
    # Their other flag for packed rows sums over tokens, but it splits rows wrongly for context parallelism.
    if settings.sft and Version(megatron.core.__version__).release < (0, 21):
        can_switch = settings.dataloader_inter_document_masking is not None
        refuse(
            {
                "Use --eval-iters 0, or Megatron-LM 0.21. Here this release reports a validation loss that "
                "is too low.": settings.context_parallel_size > 1 or not can_switch
            }
        )
        settings.change(sft=False, dataloader_inter_document_masking=True)


def _mend_evaluation_batch(settings: Settings) -> None:
    """`get_batch` broadcasts in the training batch's shape, and pipeline stages exchange single rows."""
    size = settings.micro_batch_size
    is_split = settings.tensor_model_parallel_size > 1 or settings.pipeline_model_parallel_size > 1
    if is_split and settings.eval_micro_batch_size not in (None, size):
        unit = size * mpu.get_data_parallel_world_size()
        rows = -(-settings.eval_global_batch_size // unit) * unit
        settings.change(eval_micro_batch_size=size, eval_global_batch_size=rows)
        notify(f"With model parallelism, evaluation uses micro-batches of {size}, and steps of {rows} rows.")
