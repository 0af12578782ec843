"""Keeping Gemma's two-way attention over images inside each sample of a Hugging Face pack.

In sliding-window layers, transformers 5.27 looks up a token's image by its position. Positions restart in a
pack, so every sample gets the image blocks of the row's first. Its own images then attend one way, and any
text that lies where those blocks are sees the tokens that it is to predict. No batch can prevent that, short
of carrying dense masks, so the model is given a hook that builds them on its device.
"""

from typing import TYPE_CHECKING

import torch

from ....errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: For each model type, the name of its token types, and whether its full-attention layers use them too.
_MODELS = {"gemma3": ("token_type_ids", True), "gemma4": ("mm_token_type_ids", False)}


def separate_image_attention(model: torch.nn.Module) -> None:
    """Make `model` build exact masks for packs with images. Other batches run as they did."""
    from transformers import masking_utils

    if not hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        return  # earlier releases look tokens up by their index
    for module in model.modules():
        is_known = getattr(getattr(module, "config", None), "model_type", None) in _MODELS
        if is_known and "language_model" in dict(module.named_children()):
            if not getattr(module, "separates_image_attention", False):
                module.register_forward_pre_hook(_add_masks, with_kwargs=True)
                vars(module)["separates_image_attention"] = True
            return
    raise UserError(
        "This model's image tokens attend in both directions, and we can keep that inside each packed "
        "sample only for Gemma 3 and Gemma 4. Set pack=False."
    )


def _add_masks(
    module: "PreTrainedModel", args: tuple[object, ...], inputs: dict[str, torch.Tensor]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    name, is_in_full_layers = _MODELS[module.config.model_type]
    text = module.config.get_text_config()
    types, positions = inputs.get(name), inputs.get("position_ids")
    if types is None or positions is None or inputs.get("attention_mask") is not None:
        return None
    is_visual, is_start = (types == 1) | (types == 2), positions == 0
    has_blocks = is_in_full_layers or text.use_bidirectional_attention == "vision"
    if not (has_blocks and is_start[:, 1:].any() and is_visual.any()):
        return None

    def same(labels: torch.Tensor) -> torch.Tensor:
        return labels[:, :, None] == labels[:, None, :]

    index = torch.arange(types.shape[1], device=types.device)
    causal = same(is_start.cumsum(1)) & (index[:, None] >= index)
    # The count of other tokens so far is the same throughout an image, and differs from one to the next.
    with_images = causal | (same((~is_visual).cumsum(1)) & is_visual[:, :, None] & is_visual[:, None, :])
    masks = {
        "full_attention": with_images if is_in_full_layers else causal,
        "sliding_attention": with_images & (index > index[:, None] - text.sliding_window),
    }
    if text._attn_implementation != "sdpa":  # the others add the mask to the scores
        lowest = torch.tensor(torch.finfo(module.dtype).min, dtype=module.dtype, device=types.device)
        masks = {kind: torch.where(mask, 0, lowest) for kind, mask in masks.items()}
    return args, {**inputs, "attention_mask": {kind: mask[:, None] for kind, mask in masks.items()}}
