"""What a layout decides."""

from collections.abc import Mapping
from typing import Any

from ..example import MediaItem
from ..families import ModelFamily
from ..sequences import TokenSequence
from .rows import Geometry, Rows


class Layout:
    """The form of one trainer's batches. It owns its shift, its width and its packing rules."""

    name: str
    #: 1 where the trainer takes labels that are shifted already, and 0 where the model shifts them.
    shift = 1
    always_packs = False
    takes_media = True
    #: Whether the batch must carry the model's own positions, even when it isn't packed.
    needs_positions = False
    #: Whether an unpacked batch is only as wide as its longest row.
    pads_to_longest = False
    #: Whether the trainer multiplies by a `loss_mask` from `Rows.loss_mask`. If not, weights are refused.
    carries_weights = False
    #: Whether the batch is a dict to which the fields of judged answers can be added.
    carries_answers = True
    #: Whether judged answers are laid out for TRL's losses, with all chosen ones before all rejected ones.
    follows_trl = False

    def check_model(self, tokenizer: Any, family: ModelFamily) -> None:
        """Raise a `UserError` if the trainer can't take this model's batches."""

    def check_media(self, media: list[MediaItem], family: ModelFamily) -> None:
        """Raise a `UserError` if the trainer would ignore some of a sample's media."""

    def check_can_pack(self, model_config: Mapping[str, Any] | None, family: ModelFamily) -> None:
        """Raise a `UserError` if samples that share a row would see each other."""

    def arrange(
        self, rows: list[list[TokenSequence]], geometry: Geometry, packed: bool
    ) -> tuple[list[list[TokenSequence]], int]:
        """The rows of the batch's arrays, and their width. Most trainers expect one shape at every step."""
        return rows, geometry.seq_length

    def batch(self, rows: Rows, packed: bool) -> Any:
        raise NotImplementedError
