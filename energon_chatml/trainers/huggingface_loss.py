"""The losses of `EnergonTrainer`. Each is a mean over trained tokens, however they fall into batches."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from ..encoders.batches import Batch
from ..encoders.chat.layouts.rows import IGNORED_LABEL
from ..loading.planned import PlannedLoader

#: A batch's loss and, if they are wanted for metrics, its logits and labels.
Prediction = tuple[torch.Tensor, torch.Tensor | tuple[torch.Tensor, ...] | None, torch.Tensor | None]
Metrics = dict[str, float]


class TokenMeanTrainer(Trainer):
    """A `Trainer` for batches that differ in size, and of which some are fillers with no trained token."""

    compute_loss_func: Callable[..., torch.Tensor] | None
    compute_metrics: Callable[..., Metrics] | None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.args.average_tokens_across_devices = False  # `compute_loss` does so, for every kind of model
        if self.args.label_smoothing_factor and self.compute_loss_func is None:
            self.compute_loss_func = functools.partial(_smoothed_loss, self.args.label_smoothing_factor)
        self._evaluated_loss, self._evaluated_tokens = 0.0, 0

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], int | None]:
        """The batches of a step, and its trained tokens on all processes, which the plan has counted."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        return batches, batches[0].step_trained_tokens if batches else None

    def training_step(
        self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: int | None = None
    ) -> torch.Tensor:
        self.current_gradient_accumulation_steps = 1  # or Trainer may divide the loss by it again
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, ModelOutput]:
        """Some models ignore the count that they are given, so this scales each model's own mean."""
        tokens = _trained_tokens(inputs)
        loss, outputs = super().compute_loss(model, inputs, True, tokens.clamp(min=1))
        if model.training and num_items_in_batch is not None:
            # The ranks' gradients are averaged, so each rank's share counts that many times over.
            loss = loss * tokens * self.args.world_size / max(num_items_in_batch, 1)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: torch.nn.Module, inputs: Batch, *args: Any, **options: Any
    ) -> Prediction:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        tokens = int(_trained_tokens(inputs))
        self._evaluated_loss += loss.item() * tokens
        self._evaluated_tokens += tokens
        # Trainer gathers these from all processes, and a process's last batch may have fewer rows.
        pad_rows = functools.partial(self.accelerator.pad_across_processes, dim=0, pad_index=IGNORED_LABEL)
        if labels is not None:
            logits, labels = pad_rows((logits, labels.as_subclass(torch.Tensor)))
        if "inputs" in self.args.include_for_metrics:
            inputs["input_ids"] = pad_rows(inputs["input_ids"].to(self.args.device))
        return loss, logits, labels

    def evaluation_loop(self, dataloader: PlannedLoader, *args: Any, **options: Any) -> EvalLoopOutput:
        """Trainer's own loss is the mean of the batches' means, in which a filler would count as 0."""
        self._evaluated_loss, self._evaluated_tokens = 0.0, 0
        compute_metrics = self.compute_metrics
        if compute_metrics and self.args.batch_eval_metrics:
            self.compute_metrics = _told_of_last_batch(compute_metrics, dataloader)
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.compute_metrics = compute_metrics
            dataloader.close()
        sums = torch.tensor([self._evaluated_loss, self._evaluated_tokens], device=self.args.device)
        loss, tokens = self.accelerator.reduce(sums, "sum").tolist()
        output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / max(tokens, 1)
        return output._replace(num_samples=dataloader.plan.rows)


def _told_of_last_batch(
    compute_metrics: Callable[..., Metrics], loader: PlannedLoader
) -> Callable[..., Metrics]:
    """Trainer asks accelerate which batch is the last, and accelerate knows that only of its own loaders."""

    def compute(prediction: EvalPrediction, compute_result: bool) -> Metrics:
        return compute_metrics(prediction, compute_result=not loader.batches_left)

    return compute


def _smoothed_loss(
    smoothing: float,
    outputs: Mapping[str, torch.Tensor],
    labels: torch.Tensor,
    num_items_in_batch: torch.Tensor,
) -> torch.Tensor:
    """Trainer's own smoothing shifts the labels only for text models. Others would learn to copy."""
    logits, targets = outputs["logits"][:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten()
    total = torch.nn.functional.cross_entropy(
        logits, targets.to(logits.device), reduction="sum", label_smoothing=smoothing
    )
    return total / num_items_in_batch.to(total.device)


def _trained_tokens(batch: Batch) -> torch.Tensor:
    return (batch["labels"][:, 1:] != IGNORED_LABEL).sum().as_subclass(torch.Tensor)
