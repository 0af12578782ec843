"""Hugging Face's `Trainer` on our loaders. See docs/huggingface.md."""

import functools
import itertools
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint

from .._energon.datasets import DataSource
from ..encoders.batches import Batch
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.chat.layouts.rows import IGNORED_LABEL
from ..encoders.pretrained import pretrained
from ..errors import UserError
from ..loading.loader import build_data_loader
from ..loading.planned import PlannedLoader
from .encoding import Options, merged, trainer_encoder
from .epochs import Epochs, Position
from .packing_trial import layout_to_try, try_packs

_STATE_KEY = "EnergonData"


def tried_on(model: Any, encoder: ChatMLTaskEncoder) -> ChatMLTaskEncoder:
    """An `hf` encoder that may pack for `model`, or a `UserError` if samples would see each other."""
    tried = encoder.replace(layout=layout_to_try(model.config.to_dict()))
    try_packs(model, tried, model.device)
    return tried


@dataclass(frozen=True)
class Split:
    """A dataset's split, as `Trainer` holds it. A bare string would be taken for the name of an eval set."""

    path: DataSource
    name: str


class EnergonTrainer(Trainer):
    """A `Trainer` whose datasets are paths. Its loss is the mean over all trained tokens of a step.

    Args:
        train_dataset: A dataset, a metadataset, or a list of paths with their weights.
        eval_dataset: A path or a `Split`, or a dict of them. By default it is `train_dataset`'s val split.
        processing_class: The processor or tokenizer. By default it is loaded from where the model was.
        seq_length: The number of tokens in a row. The batch sizes in `args` count rows.
        encoder_options, loader_options: Further options of `ChatMLTaskEncoder` and `build_data_loader`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *,
        train_dataset: DataSource | Split | None = None,
        eval_dataset: DataSource | Split | dict[str, DataSource | Split] | None = None,
        processing_class: Any = None,
        seq_length: int,
        pack: bool = True,
        encoder_options: Options | None = None,
        loader_options: Options | None = None,
        **trainer_options: Any,
    ) -> None:
        if "data_collator" in trainer_options:
            raise UserError(
                "EnergonTrainer makes whole batches, so it would ignore data_collator. Remove it."
            )
        training = _as_split(train_dataset, "train")
        evaluation = _as_split(eval_dataset or (training and training.path), "val")
        super().__init__(model, args, eval_dataset=evaluation, **trainer_options)
        self.train_dataset = training  # Trainer's own checks would want its length
        if self.args.n_gpu > 1 or self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UserError(
                "EnergonTrainer gives each GPU whole rows of its own. Start one process for each GPU with "
                "torchrun or accelerate, and use neither tensor nor context parallelism."
            )
        self.args.average_tokens_across_devices = False  # `compute_loss` does so, for every kind of model
        self.processing_class = pretrained(processing_class or self.model.name_or_path, "AutoProcessor")
        # Where parameters are sharded, a rank that skipped the vision tower would hang the others.
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        needs_dummy = is_sharded and hasattr(self.processing_class, "image_processor")
        self.encoder = trainer_encoder(
            self.processing_class,
            {"dummy_image": needs_dummy, **(encoder_options or {})},
            layout=layout_to_try(self.model.config.to_dict()),
            seq_length=seq_length,
        )
        self._pack, self._must_try_packs, self._loader_options = pack, pack, loader_options or {}
        self._start, self._steps_at_start = Position(), 0
        self._evaluated = torch.zeros(2)
        self._progress = _Progress()
        self.add_callback(self._progress)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if self.args.eval_strategy != "no":  # so that a missing split stops the run now, and not hours in
            for name in self.eval_dataset if isinstance(self.eval_dataset, dict) else [None]:
                self.get_eval_dataloader(name)
        restarts_data = self.args.ignore_data_skip
        self._start, self._steps_at_start = _saved_position(checkpoint, restarts_data)
        self.args.ignore_data_skip = True  # the loader starts at the right row, so there is nothing to skip
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self.args.ignore_data_skip = restarts_data
            self._progress.close()

    def get_train_dataloader(self) -> "_Progress":
        if self.train_dataset is None:
            raise UserError("There is nothing to train on. Give EnergonTrainer a train_dataset.")
        build = functools.partial(self._loader, self.train_dataset, self._train_batch_size, one_pass=False)
        self._progress.start(Epochs(build, self.get_total_train_batch_size(self.args), self._start))
        return self._progress

    def get_eval_dataloader(self, eval_dataset: Any = None) -> PlannedLoader:
        if isinstance(self.eval_dataset, dict) and isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        split = _as_split(eval_dataset or self.eval_dataset, "val")
        return self._loader(split, self.args.eval_batch_size, one_pass=True)

    def get_test_dataloader(self, test_dataset: DataSource | Split) -> PlannedLoader:
        return self._loader(_as_split(test_dataset, "test"), self.args.eval_batch_size, one_pass=True)

    def set_initial_training_values(self, args: Any, dataloader: "_Progress") -> tuple[int, ...]:
        """Trainer expects epochs of one length. It gets an upper bound, and `_Progress` ends each one."""
        epochs, max_steps = sys.maxsize, args.max_steps
        if max_steps < 0:
            epochs = math.ceil(args.num_train_epochs)
            max_steps = self._steps_at_start + dataloader.epochs.steps_until(args.num_train_epochs)
        step_rows, bound = self.get_total_train_batch_size(args), max_steps + 1
        epoch_rows, batches = (
            dataloader.epochs.steps_left * step_rows,
            bound * args.gradient_accumulation_steps,
        )
        return epochs, bound, epoch_rows, max_steps * step_rows, step_rows, batches, max_steps

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], int | None]:
        batches = list(itertools.islice(epoch_iterator, num_batches))
        return batches, batches[0].step_trained_tokens if batches else None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        self._try_packs_once(model)
        self.current_gradient_accumulation_steps = 1  # or Trainer may divide the loss by it again
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Some models ignore the count that they are given, so this scales each model's own mean."""
        tokens = _trained_tokens(inputs)
        loss, outputs = super().compute_loss(model, inputs, True, tokens.clamp(min=1))
        if model.training and num_items_in_batch is not None:
            # The ranks' gradients are averaged, so each rank's share counts that many times over.
            loss = loss * tokens * self.args.world_size / max(num_items_in_batch, 1)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **options: Any) -> tuple[Any, Any, Any]:
        self._try_packs_once(model)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        self._evaluated += torch.stack([loss.float().cpu(), torch.tensor(1.0)]) * _trained_tokens(inputs)
        if labels is not None:  # Trainer gathers them, and a rank's last batch may have fewer rows
            logits, labels = self.accelerator.pad_across_processes(
                (logits, labels.as_subclass(torch.Tensor)), dim=0, pad_index=IGNORED_LABEL
            )
        return loss, logits, labels

    def evaluation_loop(self, dataloader: PlannedLoader, *args: Any, **options: Any) -> EvalLoopOutput:
        """Trainer's loss is the mean of the batches' means, in which a filler would count as 0."""
        self._evaluated = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            dataloader.close()
        total, tokens = self.accelerator.reduce(self._evaluated.to(self.args.device), "sum").tolist()
        output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = total / max(tokens, 1)
        return output

    def _prepare_inputs(self, inputs: Batch) -> dict[str, Any]:
        return super()._prepare_inputs(self.encoder.to_device(inputs, self.args.device))

    def _try_packs_once(self, model: Any) -> None:
        """Only now is a sharded model able to run."""
        if self._must_try_packs:
            try_packs(model, self.encoder, self.args.device)
            self._must_try_packs = False

    def _loader(self, split: Split, batch_size: int, **decided: Any) -> PlannedLoader:
        decided.update(
            split=split.name,
            batch_size=batch_size,
            pack=self._pack,
            group=dist.group.WORLD if dist.is_initialized() else None,
            num_workers=self.args.dataloader_num_workers,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
        )
        return build_data_loader(
            split.path, self.encoder, **merged("loader_options", self._loader_options, decided)
        )


class _Progress(TrainerCallback):
    """The training loader. As a callback, it ends the epochs and puts its position in the checkpoints."""

    epochs: Epochs

    def start(self, epochs: Epochs) -> None:
        self.close()
        self.epochs, self._is_finished = epochs, False

    def close(self) -> None:
        if hasattr(self, "epochs"):
            self.epochs.close()

    def __iter__(self) -> Iterator[Batch]:
        if self._is_finished:
            return iter(())
        if not self.epochs.steps_left:
            self.epochs.begin(self.epochs.epoch + 1)
        return iter(self.epochs)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._is_finished = state.global_step >= state.max_steps

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.epochs.advance()
        state.epoch = self.epochs.epochs_done
        state.stateful_callbacks[_STATE_KEY] = self.epochs.state()
        control.should_epoch_stop |= not self.epochs.steps_left


def _saved_position(checkpoint: str | bool | None, restarts_data: bool) -> tuple[Position, int]:
    """Where the checkpoint is in the data, and its number of steps."""
    if not isinstance(checkpoint, str | os.PathLike):
        return Position(), 0
    state = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
    if restarts_data:
        return Position(), state.global_step
    if _STATE_KEY not in state.stateful_callbacks:
        raise UserError(
            f"{checkpoint} wasn't saved by EnergonTrainer, so its place in the data is unknown. "
            "Set ignore_data_skip=True to start the data from its beginning."
        )
    return Position(**state.stateful_callbacks[_STATE_KEY]), state.global_step


def _as_split(data: Any, name: str) -> Any:
    if isinstance(data, dict):
        return {key: _as_split(value, name) for key, value in data.items()}
    if isinstance(data, str | os.PathLike | list | tuple):
        return Split(data, name)
    if not isinstance(data, Split | None):
        raise UserError(
            f"A dataset is a path here, not a {type(data).__name__}. `convert` writes one from it."
        )
    return data


def _trained_tokens(batch: Batch) -> torch.Tensor:
    return (batch["labels"][:, 1:] != IGNORED_LABEL).sum().as_subclass(torch.Tensor)
