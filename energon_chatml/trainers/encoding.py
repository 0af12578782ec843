"""The chat encoder as every integration builds it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from megatron.energon import Sample

from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.chat.sequences import ChatItem
from ..encoders.items import Origin
from ..errors import DataError, UserError
from .options import Options, with_decided

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class TrainerEncoder(ChatMLTaskEncoder):
    """Stops the run at media that can't reach the model, where a plain encoder would skip the sample."""

    def encode(self, sample: Sample, origin: Origin) -> list[ChatItem]:
        try:
            return super().encode(sample, origin)
        except DataError as error:
            if error.reason != "unsupported_media":
                raise
            if self.layout.takes_media:
                raise UserError(str(error)) from None
            raise UserError(
                "the sample has media, but this training step gives its model only text. Train with "
                "Megatron-Bridge's vlm_step or with EnergonTrainer, or drop such samples with a transform."
            ) from None

    def length_settings(self, tags: Mapping[str, object]) -> dict[str, object]:
        # A plain encoder caches such samples as skipped. This one would miss them if it shared that cache.
        return {**super().length_settings(tags), "layout": self.layout.name}


def trainer_encoder(
    processor: "str | ProcessorMixin | PreTrainedTokenizerBase", options: Options, **decided: object
) -> ChatMLTaskEncoder:
    """The encoder with the user's `options`, and with what the trainer's own settings have `decided`."""
    encoder = TrainerEncoder(processor, **with_decided("encoder_options", options, decided))
    if options.get("task", "sft") != "sft":
        raise UserError(
            f"task is {options['task']!r}, but this trainer's loss would also learn the rejected answers. "
            "Use `build_data_loader` with a preference loss."
        )
    return encoder
