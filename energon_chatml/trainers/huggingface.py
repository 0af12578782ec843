"""Hugging Face's `Trainer` on our loaders. See docs/huggingface.md."""

import functools
import math
import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from .._energon.blends import DataSource
from ..encoders.batches import Batch
from ..encoders.pretrained import pretrained
from ..errors import UserError
from ..loading.loader import build_data_loader
from ..loading.planned import PlannedLoader
from .encoding import trainer_encoder
from .epochs import Epochs, Position
from .huggingface_loss import Prediction, TokenMeanTrainer
from .huggingface_progress import Progress, saved_position
from .huggingface_settings import allow_unused_towers, check_settings, needs_dummy_image
from .options import Options, with_decided
from .packing_trial import layout_to_try, tried_on, try_packs

__all__ = ["EnergonTrainer", "Split", "tried_on"]


@dataclass(frozen=True)
class Split:
    """A dataset's split, as `Trainer` holds it. A bare string would be taken for the name of an eval set."""

    path: DataSource
    name: str


class EnergonTrainer(TokenMeanTrainer):
    """A `Trainer` whose datasets are paths. Its loss is the mean over all trained tokens of a step.

    Args:
        train_dataset: A dataset, a metadataset, or a list of paths with their weights.
        eval_dataset: A path or a `Split`, or a dict of them. By default it is `train_dataset`'s val split.
        processing_class: The processor or tokenizer. By default it is loaded from where the model was.
        seq_length: The number of tokens in a row. The batch sizes in `args` count rows.
        pack: Whether a row holds as many samples as fit. The model is tried for leaks before the first step.
        encoder_options, loader_options: Further options of `ChatMLTaskEncoder` and `build_data_loader`.
    """

    def __init__(
        self,
        model: PreTrainedModel | None = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: DataSource | Split | None = None,
        eval_dataset: DataSource | Split | Mapping[str, DataSource | Split] | None = None,
        processing_class: str | ProcessorMixin | PreTrainedTokenizerBase | None = None,
        seq_length: int,
        pack: bool = True,
        encoder_options: Options | None = None,
        loader_options: Options | None = None,
        **trainer_options: Any,
    ) -> None:
        training = None if train_dataset is None else _as_split(train_dataset, "train")
        evaluation: Split | dict[str, Split] | None = training and Split(training.path, "val")
        if isinstance(eval_dataset, Mapping):
            evaluation = {name: _as_split(data, "val") for name, data in eval_dataset.items()}
        elif eval_dataset is not None:
            evaluation = _as_split(eval_dataset, "val")
        super().__init__(model, args, eval_dataset=evaluation, **trainer_options)
        self.train_dataset = training  # Trainer's own checks would want its length
        check_settings(self, has_collator=trainer_options.get("data_collator") is not None)

        processor = pretrained(processing_class or self.model.name_or_path, "AutoProcessor")
        self.processing_class = self.callback_handler.processing_class = processor
        self.encoder = trainer_encoder(
            processor,
            {"dummy_image": needs_dummy_image(self), **(encoder_options or {})},
            layout=layout_to_try(self.model.config.to_dict()),
            seq_length=seq_length,
        )
        if self.encoder.family.placeholders:
            allow_unused_towers(self)
        self._pack, self._loader_options = pack, loader_options or {}
        self._tried_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._start, self._steps_at_start = Position(), 0
        self._progress = Progress()
        # It comes first, because other callbacks may save a checkpoint as soon as a step has ended.
        self.callback_handler.callbacks.insert(0, self._progress)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any
    ) -> TrainOutput:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if self.args.eval_strategy != "no":  # so that a missing split stops the run now, and not hours in
            for name in self.eval_dataset if isinstance(self.eval_dataset, dict) else [None]:
                self.get_eval_dataloader(name)
        restarts_data = self.args.ignore_data_skip
        self._start, self._steps_at_start = saved_position(checkpoint, restarts_data=restarts_data)
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self._progress.close()

    def get_train_dataloader(self) -> Progress:
        if self.train_dataset is None:
            raise UserError("There is nothing to train on. Give EnergonTrainer a train_dataset.")
        build = functools.partial(self._loader, self.train_dataset, self._train_batch_size, one_pass=False)
        self._progress.start(Epochs(build, self.get_total_train_batch_size(self.args), self._start))
        return self._progress

    def get_eval_dataloader(self, eval_dataset: DataSource | Split | None = None) -> PlannedLoader:
        if isinstance(self.eval_dataset, dict) and isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        split = _as_split(eval_dataset or self.eval_dataset, "val")
        return self._loader(split, self.args.eval_batch_size, one_pass=True)

    def get_test_dataloader(self, test_dataset: DataSource | Split) -> PlannedLoader:
        return self._loader(_as_split(test_dataset, "test"), self.args.eval_batch_size, one_pass=True)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Progress) -> tuple[int, ...]:
        """Trainer expects epochs of one length. It is told of longer ones, which `Progress` ends."""
        epochs, max_steps = sys.maxsize, args.max_steps
        if max_steps < 0:
            epochs = math.ceil(args.num_train_epochs)
            max_steps = self._steps_at_start + dataloader.epochs.steps_until(args.num_train_epochs)
        step_rows = self.get_total_train_batch_size(args)
        epoch_rows, run_rows = dataloader.epochs.steps_left * step_rows, max_steps * step_rows
        epoch_steps = max_steps + 1
        epoch_batches = epoch_steps * args.gradient_accumulation_steps
        return epochs, epoch_steps, epoch_rows, run_rows, step_rows, epoch_batches, max_steps

    def training_step(
        self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: int | None = None
    ) -> torch.Tensor:
        self._try_packs_once(model)
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self, model: torch.nn.Module, inputs: Batch, *args: Any, **options: Any
    ) -> Prediction:
        self._try_packs_once(model)
        return super().prediction_step(model, inputs, *args, **options)

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        """The epochs and batches that Trainer is to skip: none, since the loader starts at the right row."""
        super()._init_training_state(*args, **options)
        return 0, 0

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return super()._prepare_inputs(self.encoder.to_device(inputs, self.args.device))

    def _try_packs_once(self, wrapped_model: torch.nn.Module) -> None:
        """A sharded model can't run before its first step, and `model_init` builds a new one for each run."""
        if self._pack and self.model not in self._tried_models:
            try_packs(wrapped_model, self.encoder, self.args.device)
            self._tried_models.add(self.model)

    def _loader(self, split: Split, batch_size: int, **decided: object) -> PlannedLoader:
        decided.update(
            split=split.name,
            batch_size=batch_size,
            pack=self._pack,
            group=dist.group.WORLD if dist.is_initialized() else None,
            num_workers=self.args.dataloader_num_workers,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
        )
        options = with_decided("loader_options", self._loader_options, decided)
        return build_data_loader(split.path, self.encoder, **options)


def _as_split(data: object, default_name: str) -> Split:
    if isinstance(data, Split):
        return data
    if isinstance(data, str | os.PathLike | list | tuple):
        return Split(data, default_name)
    raise UserError(
        f"A dataset is a path here, not a {type(data).__name__}. Write one with `energon_chatml.convert`."
    )
