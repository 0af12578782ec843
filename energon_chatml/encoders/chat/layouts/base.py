"""What a layout decides."""

from typing import TYPE_CHECKING

from ...batches import Batch, FlatBatch
from ..example import MediaItem
from ..families import ModelFamily
from ..sequences import TokenSequence
from .leaks import Config
from .rows import Geometry, Rows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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

    def check_model(self, tokenizer: "PreTrainedTokenizerBase", family: ModelFamily) -> None:
        """Raise a `UserError` if the trainer can't take this model's batches."""

    def check_media(self, media: list[MediaItem], family: ModelFamily) -> None:
        """Raise a `UserError` if the trainer would ignore some of a sample's media."""

    def check_can_pack(self, model_config: Config | None, family: ModelFamily) -> None:
        """Raise a `UserError` if samples that share a row would see each other."""

    def arrange(
        self, rows: list[list[TokenSequence]], geometry: Geometry, packed: bool
    ) -> tuple[list[list[TokenSequence]], int]:
        """The rows of the batch's arrays, and their width. Most trainers expect one shape at every step."""
        return rows, geometry.seq_length

    def batch(self, rows: Rows, packed: bool) -> Batch | FlatBatch:
        raise NotImplementedError
