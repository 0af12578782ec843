"""The chat encoder as every integration builds it."""

from collections.abc import Mapping
from typing import Any

from megatron.energon import Sample

from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.chat.sequences import TokenSequence
from ..encoders.items import Origin
from ..errors import DataError, UserError

Options = Mapping[str, Any]


class TrainerEncoder(ChatMLTaskEncoder):
    """Stops at media that can't reach the model. Skipping them would quietly train on part of the data."""

    def encode(self, sample: Sample, origin: Origin) -> list[TokenSequence]:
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

    def length_settings(self, tags: Mapping[str, Any]) -> dict[str, Any]:
        # Lengths that another encoder cached, having skipped such samples, must not hide them from this one.
        return {**super().length_settings(tags), "layout": self.layout.name}


def trainer_encoder(processor: Any, options: Options, **decided: Any) -> ChatMLTaskEncoder:
    """The encoder with the user's `options`, and with what the trainer's own settings have `decided`."""
    encoder = TrainerEncoder(processor, **merged("encoder_options", options, decided))
    if options.get("task", "sft") != "sft":
        raise UserError(
            f"task is {options['task']!r}, but this trainer's loss would also learn the rejected answers. "
            "Use `build_data_loader` with a preference loss."
        )
    return encoder


def merged(name: str, options: Options, decided: Options) -> dict[str, Any]:
    if taken := sorted(options.keys() & decided.keys()):
        raise UserError(
            f"{name} has {', '.join(taken)}, which the trainer's own settings decide. Remove that."
        )
    return {**options, **decided}
