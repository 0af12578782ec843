"""The containers that batches come in."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch


class PlannedSample(NamedTuple):
    """One sample of a row, or one piece of it, as the plan has it."""

    dataset: str
    key: str
    tokens: int
    trained_tokens: int


class SampleBatch(Protocol):
    """What every kind of batch says about its samples."""

    sample_keys: list[str]
    samples: list[PlannedSample]
    step_trained_tokens: int | None


class Batch(dict[str, Any]):
    """A dict of what the model takes. What it doesn't take is in attributes, so `model(**batch)` works."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The keys of the samples, in order. Empty in a filler batch.
        self.sample_keys: list[str] = []
        #: `build_data_loader` sets these two. The second counts over all ranks and micro-batches of the step.
        self.samples: list[PlannedSample] = []
        self.step_trained_tokens: int | None = None
        self.__restore_key__: tuple[object, ...] = ()


class VisualInputs(SimpleNamespace):
    """The media tensors, in the form that Megatron-Bridge's `vlm_step` reads."""

    def normalized_for_model(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def pin_memory(self) -> "VisualInputs":
        return map_tensors(self, torch.Tensor.pin_memory)


@dataclass
class FlatBatch:
    """A token stream for mistral-finetune-style loops. `y` is `x` shifted by one inside each segment."""

    x: np.ndarray
    y: np.ndarray
    #: The segments' lengths. Padding is a segment of its own.
    sizes: list[int]
    #: Which of `y` are trained; None when all are.
    y_mask: np.ndarray | None = None
    is_pad_only: bool = False
    sample_keys: list[str] = field(default_factory=list)
    samples: list[PlannedSample] = field(default_factory=list)
    step_trained_tokens: int | None = None
    __restore_key__: tuple[object, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        x, y, mask = self.x, self.y, self.y_mask
        if not (x.ndim == 1 and x.shape == y.shape and x.dtype == y.dtype == np.int64):
            raise ValueError(
                f"x and y must be 1-D int64 of one length, not {x.dtype}{x.shape}, {y.dtype}{y.shape}."
            )
        if sum(self.sizes) != len(x) or min(self.sizes, default=1) < 1:
            raise ValueError(f"sizes must be positive and sum to {len(x)}, but they are {self.sizes}.")
        if mask is not None and not (mask.shape == x.shape and mask.dtype == np.bool_):
            raise ValueError(f"y_mask must be boolean with shape {x.shape}, not {mask.dtype}{mask.shape}.")
        if self.is_pad_only and (mask is None or mask.any() or x.any() or y.any()):
            raise ValueError("A pad-only batch must have all-zero x and y, and an all-false y_mask.")


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of a batch with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, VisualInputs):
        return VisualInputs(**map_tensors(vars(value), function))
    if isinstance(value, dict):
        mapped = copy.copy(value)
        mapped.update((name, map_tensors(item, function)) for name, item in value.items())
        return mapped
    return value
