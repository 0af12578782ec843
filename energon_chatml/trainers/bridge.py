"""The data for Megatron-Bridge's `pretrain()` and `finetune()`. See docs/bridge.md."""

import dataclasses
import inspect
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.bridge.training.tokenizers.tokenizer import _resolve_chat_template

from .._energon.blends import DataSource
from ..encoders.chat.layouts import BridgeLayout, BridgeQwen3Layout, BridgeTextLayout, Layout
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
from .options import refuse

if TYPE_CHECKING:
    from megatron.bridge.training.config import ConfigContainer
    from megatron.bridge.training.state import TrainState

_LAYOUTS: dict[str, Layout] = {
    "gpt_step": BridgeTextLayout(),
    "vlm_step": BridgeLayout(),
    "qwen3_vl_step": BridgeQwen3Layout(),
}


@dataclass(kw_only=True)
class ChatMLDatasetConfig(DatasetProvider):
    """For `ConfigContainer.dataset`. The batch sizes, sequence length, seed and ranks are the container's."""

    #: A dataset or a metadataset, or a list of paths, each with its weight.
    path: DataSource
    #: The Hugging Face name or folder of the model. By default it is `tokenizer.tokenizer_model`.
    processor: str | None = None
    #: Which of Bridge's steps reads the batches. Only a forward step of your own needs to say.
    step: str | None = None
    #: By default samples are packed wherever the step and the model keep them apart.
    pack: bool | None = None
    #: If the data differs from the checkpoint's, start it from its beginning instead of stopping.
    new_data: bool = False
    encoder_options: dict[str, Any] = field(default_factory=dict)
    loader_options: dict[str, Any] = field(default_factory=dict)

    dataloader_type: str = "external"
    #: Makes `gpt_step` read the batch on middle pipeline stages too, which need its boundaries and padding.
    dataset_kwargs: dict[str, Any] = field(default_factory=lambda: {"return_padding_mask": True})

    def build_datasets(
        self, context: DatasetBuildContext
    ) -> tuple[TrainingBatches | None, EvaluationBatches | None, EvaluationBatches | None]:
        run = _find_run(self)
        config, state, validation = run.config, run.train_state, run.config.validation
        step = self._step(run.forward_step)
        source = self._source(run, step)
        micro_batch = config.train.micro_batch_size
        eval_micro_batch = validation.eval_micro_batch_size or micro_batch
        self._check(config, step, source.pack, max(micro_batch, eval_micro_batch))

        def evaluation(split: str, consumed: int) -> EvaluationBatches | None:
            if not validation.eval_iters:
                return None
            ranks = dataclasses.replace(source, rank=run.eval_group.rank(), world_size=run.eval_group.size())
            global_batch = validation.eval_global_batch_size or config.train.global_batch_size
            batches = EvaluationBatches.unless_empty(ranks, self.path, split, eval_micro_batch, global_batch)
            if batches is not None:
                batches.limit(validation.eval_iters, consumed)
            return batches

        if validation.skip_train:
            return None, evaluation("val", 0), evaluation("test", 0)
        training = TrainingBatches(
            source,
            self.path,
            micro_batch,
            consumed=state.consumed_train_samples,
            new_data=self.new_data,
            flag="dataset.new_data=True",
        )
        return training, evaluation("val", state.consumed_valid_samples), evaluation("test", 0)

    def _step(self, forward_step: object) -> str:
        function = getattr(forward_step, "func", forward_step)  # it may be a `functools.partial`
        module = getattr(function, "__module__", None) or ""
        found = module.rpartition(".")[2] if module.startswith("megatron.bridge.") else None
        if found and self.step not in (None, found):
            raise UserError(f"dataset.step is {self.step!r}, but the run uses {found}. Remove dataset.step.")
        if (step := found or self.step) not in _LAYOUTS:
            problem = f"The run uses {step}" if step else "The forward step isn't one of Bridge's"
            raise UserError(
                f"{problem}, but there are batches only for {', '.join(_LAYOUTS)}. Use one of these. If "
                "your own step wraps one, name that one in dataset.step."
            )
        return str(step)

    def _source(self, run: "_Run", step: str) -> LoaderBuilder:
        config, model = run.config, run.config.model
        if not (processor := self.processor or config.tokenizer.tokenizer_model):
            raise UserError("Give the Hugging Face name or folder of the model in dataset.processor.")
        multiples = [
            pad_multiple(size or 1, model.tensor_model_parallel_size, model.sequence_parallel)
            for size in (model.context_parallel_size, config.dist.eval_context_parallel_size)
        ]
        template, special_tokens = _resolve_chat_template(config.tokenizer), config.tokenizer.special_tokens
        encoder = trainer_encoder(
            megatron_processor(processor, chat_template=template, special_tokens=special_tokens),
            self.encoder_options,
            layout=_LAYOUTS[step],
            seq_length=model.seq_length,
            pad_multiple=math.lcm(*multiples),
            pixels="float32",  # Bridge moves the batch itself, and wouldn't finish uint8 pixels
        )
        pack = self.pack is not False
        if self.pack is None:
            try:
                encoder.check_can_pack()
            except UserError as error:
                notify(f"Samples are not packed. {error}")
                pack = False
        return LoaderBuilder(
            encoder,
            pack=pack,
            seed=config.rng.seed,
            num_workers=self.num_workers,
            rank=run.group.rank(),
            world_size=run.group.size(),
            options=self.loader_options,
        )

    def _check(self, config: "ConfigContainer", step: str, pack: bool, micro_batch: int) -> None:
        model = config.model
        refuse(
            {
                'Leave dataset.dataloader_type at "external". The batches are made already.': (
                    self.dataloader_type != "external"
                ),
                'Keep "return_padding_mask": True in dataset.dataset_kwargs. Without it, the middle pipeline '
                "stages get no boundaries.": not self.dataset_kwargs.get("return_padding_mask"),
                "Set model.calculate_per_token_loss=True. Without it, a row with one trained token weighs as "
                "much as a full one.": not model.calculate_per_token_loss,
                "Set model.variable_seq_lengths=True, or use micro-batches of 1. Several packed rows travel "
                "between pipeline stages as one long row.": (
                    pack
                    and micro_batch > 1
                    and model.pipeline_model_parallel_size > 1
                    and not model.variable_seq_lengths
                ),
                f"Set model.overlap_moe_expert_parallel_comm=False. With it, {step} passes on neither media "
                "nor boundaries.": step != "gpt_step" and model.overlap_moe_expert_parallel_comm,
            }
        )


class _Run(NamedTuple):
    """What a dataset needs to know of the run that it is built for."""

    config: "ConfigContainer"
    train_state: "TrainState"
    group: dist.ProcessGroup
    eval_group: dist.ProcessGroup
    forward_step: object


def _find_run(dataset: ChatMLDatasetConfig) -> _Run:
    """Read the run from the variables of the functions in Bridge that are calling us.

    Bridge gives a provider only sample counts, a tokenizer and process groups. It has no global state to ask.
    Its callbacks get the container, but not the forward step, which decides the layout of the batches.
    """
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("megatron.bridge."):
            names = {**frame.f_locals, **names}
    if not (names.keys() >= {"cfg", "train_state", "dp_group"} and names["cfg"].dataset is dataset):
        raise UserError(
            "ChatMLDatasetConfig must be the `dataset` of the ConfigContainer that Megatron-Bridge 0.8 is "
            "setting up. Anywhere else, use `build_data_loader`."
        )
    group = names["dp_group"]
    eval_group = names.get("eval_dp_group") or group
    return _Run(names["cfg"], names["train_state"], group, eval_group, names.get("forward_step_func"))
