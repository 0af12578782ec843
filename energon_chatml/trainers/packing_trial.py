"""Finding out whether a Hugging Face model keeps packed samples apart, by giving it some."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..encoders.chat.families import separate_image_attention
from ..encoders.chat.layouts import HuggingFaceLayout
from ..encoders.chat.layouts.leaks import Config, reads_boundaries
from ..encoders.chat.sequences import TokenSequence
from ..errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SAMPLE_TOKENS = 21


def tried_on(model: "PreTrainedModel", encoder: ChatMLTaskEncoder) -> ChatMLTaskEncoder:
    """An `hf` encoder that may pack for `model`, or a `UserError` if samples would see each other."""
    tried = encoder.replace(layout=layout_to_try(model.config.to_dict()))
    # The trial's packs hold plain sequences, not judged answers.
    try_packs(model, tried if tried.task == "sft" else tried.replace(task="sft"), model.device)
    return tried


def layout_to_try(model_config: Config) -> HuggingFaceLayout:
    return HuggingFaceLayout(with_boundaries=reads_boundaries(model_config), is_tried=True)


def try_packs(model: torch.nn.Module, encoder: ChatMLTaskEncoder, device: torch.device) -> None:
    """Raise unless the middle sample of a pack gets the logits that it gets alone, whatever comes before it.

    Rounding can differ between two packs even so, as it does where tokens are grouped by expert. Changing
    the sample that comes after, which a causal model can't see, shows how large that difference is.
    """
    if encoder.family.has_image_attention:
        separate_image_attention(model)
    special = {*encoder.tokenizer.added_tokens_decoder}
    ordinary = [token for token in range(min(len(encoder.tokenizer), 1000)) if token not in special]
    ids = np.random.default_rng(0).choice(np.array(ordinary, np.uint32), (4, _SAMPLE_TOKENS))
    before, middle, after, other = (TokenSequence(ids=row, trained=np.ones(len(row), bool)) for row in ids)

    def logits(*samples: TokenSequence) -> torch.Tensor:
        batch = encoder.to_device(encoder.collate([list(samples)], packed=True), device)
        del batch["labels"]
        start = 0 if samples[0] is middle else encoder.geometry.padded_length(samples[0])
        return model(**batch).logits[0, start : start + _SAMPLE_TOKENS].float()

    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            alone, packed = logits(middle), logits(before, middle, after)
            leak = (logits(other, middle, after) - packed).abs().max()
            noise = (logits(before, middle, other) - packed).abs().max()
    except (TypeError, ValueError) as error:  # newer models refuse boundaries that their kernels can't honour
        raise _refusal(f"it says: {error}") from error
    finally:
        model.train(was_training)
    scale = alone.abs().max()
    # Under autocast the weights' type doesn't tell the precision, so this allows for bfloat16's.
    rounding = 16 * torch.finfo(torch.bfloat16).eps * scale
    if not leak <= min(4 * noise, rounding) + 1e-5 * scale:
        raise _refusal(f"changing one sample moved the logits of the next by {leak:.2g}.")
    if not (shift := (packed - alone).abs().max()) <= rounding:
        raise _refusal(f"a sample's logits differ by {shift:.2g} from those it gets alone.")


def _refusal(evidence: str) -> UserError:
    return UserError(
        f"This model doesn't keep packed samples apart here; {evidence} Set pack=False. A model with "
        "linear-attention or state-space layers may pass on a GPU, with its fast kernels installed."
    )
