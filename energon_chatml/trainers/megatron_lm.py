"""The data for Megatron-LM's `pretrain()`. See docs/megatron-lm.md."""

import argparse
import copy
import itertools
import json
from dataclasses import dataclass, field

from megatron.core import mpu
from megatron.training.checkpointing import load_args_from_checkpoint
from megatron.training.utils import get_blend_and_blend_per_split

from .._energon.blends import DataSource
from ..encoders.chat.layouts import MegatronLayout
from ..errors import UserError
from .encoding import trainer_encoder
from .megatron_batches import (
    EvaluationBatches,
    LoaderBuilder,
    TrainingBatches,
    megatron_processor,
    notify,
    pad_multiple,
)
from .megatron_settings import Settings, check_training, mend_evaluation
from .options import Options

#: Megatron's form of a list of datasets: their paths, and their weights if any were given.
Blend = tuple[list[str], list[float] | None]
Validation = EvaluationBatches | list[EvaluationBatches] | None


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Megatron's `extra_args_provider`. It adds our flags, and turns on those of Megatron's that we need."""
    group = parser.add_argument_group("energon_chatml")
    group.add_argument("--chatml-processor", help="The tokenizer and template, if not --tokenizer-model's.")
    group.add_argument(
        "--chatml-encoder-options", type=json.loads, help="Options of ChatMLTaskEncoder, as a JSON object."
    )
    group.add_argument(
        "--chatml-loader-options", type=json.loads, help="Options of build_data_loader, as a JSON object."
    )
    group.add_argument(
        "--chatml-new-data",
        action="store_true",
        help="If the data differs from the checkpoint's, start it from its beginning instead of stopping.",
    )
    parser.set_defaults(
        sft=True,
        calculate_per_token_loss=True,
        create_attention_mask_in_dataloader=False,
        dataloader_type="external",
    )
    return parser


@dataclass(frozen=True, kw_only=True)
class DatasetsProvider:
    """What `pretrain()` calls for its data. Make your own to pass what isn't JSON, such as transforms."""

    encoder_options: Options = field(default_factory=dict)
    loader_options: Options = field(default_factory=dict)

    #: Tells Megatron to call this on every rank, so that all of them share the measuring of lengths.
    is_distributed = True

    def __call__(
        self, sample_counts: object, vp_stage: int | None = None
    ) -> tuple[TrainingBatches | None, Validation, EvaluationBatches | None]:
        """Each virtual pipeline stage gets iterators of its own, over the same batches."""
        settings = Settings()
        check_training(settings)
        shared, per_split = get_blend_and_blend_per_split(settings.args)
        train, valid, test = per_split or (shared, shared, shared)
        if not train and not settings.skip_train:
            raise UserError("There is no training data. Give --data-path or --train-data-path.")
        source = self._source(settings, is_weighted=bool(train and train[1]))
        return (
            None if settings.skip_train else _training(settings, source, train),
            *_evaluation(settings, source, valid, test, trained_on=train[0] if train else []),
        )

    def _source(self, settings: Settings, *, is_weighted: bool) -> LoaderBuilder:
        if not (processor := settings.chatml_processor or settings.tokenizer_model):
            raise UserError("Give the Hugging Face name or folder of the model in --tokenizer-model.")
        encoder = trainer_encoder(
            megatron_processor(
                processor, chat_template=settings.chat_template, special_tokens=settings.special_tokens
            ),
            {**self.encoder_options, **(settings.chatml_encoder_options or {})},
            layout=MegatronLayout(takes_media=False),
            seq_length=settings.max_seq_length_per_sample or settings.seq_length,
            pad_multiple=pad_multiple(
                settings.context_parallel_size,
                settings.tensor_model_parallel_size,
                settings.sequence_parallel,
            ),
        )
        if (tokens := len(encoder.tokenizer)) > (settings.padded_vocab_size or tokens):
            raise UserError(
                f"{processor} has {tokens:,} tokens, but the model's vocabulary has only "
                f"{settings.padded_vocab_size:,}. Use --tokenizer-type HuggingFaceTokenizer with that name."
            )
        options = {"cache_dir": settings.data_cache_path}
        if is_weighted:  # Megatron's weights count full rows
            options["blend_by"] = "tokens"
        return LoaderBuilder(
            encoder,
            pack=True,
            seed=settings.seed,
            num_workers=settings.num_workers,
            rank=mpu.get_data_parallel_rank(),
            world_size=mpu.get_data_parallel_world_size(),
            options={**options, **self.loader_options, **(settings.chatml_loader_options or {})},
        )


datasets_provider = DatasetsProvider()


def _training(settings: Settings, source: LoaderBuilder, blend: Blend) -> TrainingBatches:
    starts_phase = settings.iteration in (settings.phase_transition_iterations or ())
    batches = TrainingBatches(
        source,
        _path_of(blend),
        settings.micro_batch_size,
        consumed=settings.consumed_train_samples,
        new_data=bool(settings.chatml_new_data) or starts_phase,
        flag="--chatml-new-data",
    )
    if settings.consumed_train_samples:
        batches.restore_state(_record_in_checkpoint(settings))
    settings.args.chatml_data = batches.save_state()  # Megatron writes `args` into every checkpoint
    return batches


def _record_in_checkpoint(settings: Settings) -> object:
    if hasattr(settings.args, "chatml_data"):  # an earlier virtual stage has read it
        return settings.args.chatml_data
    if settings.non_persistent_ckpt_type == "local":  # only Megatron's own manager can open these
        return None
    loaded = load_args_from_checkpoint(copy.copy(settings.args))
    return getattr(loaded[1], "chatml_data", None) if isinstance(loaded, tuple) else None


def _evaluation(
    settings: Settings, source: LoaderBuilder, valid: Blend | None, test: Blend | None, trained_on: list[str]
) -> tuple[Validation, EvaluationBatches | None]:
    if not (settings.eval_iters or settings.full_validation):
        return None, None
    mend_evaluation(settings)
    sizes = (
        settings.eval_micro_batch_size or settings.micro_batch_size,
        settings.eval_global_batch_size or settings.global_batch_size,
    )

    def batches_of(blend: Blend | None, split: str) -> EvaluationBatches | None:
        if not blend:
            return None
        # A dataset that is given for evaluation alone, and has no such split, is evaluated whole.
        splits = {
            split if path in trained_on or _has_split(source, path, split, sizes) else "train"
            for path in blend[0]
        }
        if len(splits) > 1:
            raise UserError(f"Only some of {', '.join(blend[0])} have a {split} split. Give all or none one.")
        return EvaluationBatches.unless_empty(source, _path_of(blend), splits.pop(), *sizes)

    if valid and settings.multiple_validation_sets:
        sets = {path: batches_of(([path], None), "val") for path in valid[0]}
        if empty := [path for path, batches in sets.items() if batches is None]:
            raise UserError(f"{', '.join(empty)} has no val split. List the sets in --valid-data-path.")
        return list(filter(None, sets.values())), None  # Megatron can't test beside several sets
    if (validation := batches_of(valid, "val")) is None:
        notify("The data has no val split, so nothing is evaluated.")
        settings.change(eval_iters=0, full_validation=False, multiple_validation_sets=False)
        return None, None
    testing = batches_of(test, "test")
    both = list(filter(None, (validation, testing)))
    if settings.full_validation:  # Megatron's own code for it fails on a single set
        settings.change(eval_iters=max(map(len, both)), full_validation=False)
    for batches in both:
        is_continued = batches is validation and not settings.skip_train
        batches.limit(settings.eval_iters, settings.consumed_valid_samples if is_continued else 0)
    return validation, testing


def _has_split(source: LoaderBuilder, path: str, split: str, sizes: tuple[int, int]) -> bool:
    return EvaluationBatches.unless_empty(source, path, split, *sizes) is not None


def _path_of(blend: Blend) -> DataSource:
    paths, weights = blend
    return paths[0] if len(paths) == 1 else list(itertools.zip_longest(paths, weights or ()))
