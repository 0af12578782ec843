"""The `pai` layout, and Pai's shards. with_megatron/checkout_pai.py runs Pai's own `get_batch`."""

import numpy as np
import pytest
import torch
from chat_models import qwen_processor
from encoded import padded, sample
from megatron import energon
from shards import chat, jpeg, load_samples, messages, opened, write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.errors import UserError

SAMPLES = [
    sample(messages("<image>What?", "A cat"), images=[jpeg()]),
    sample(messages("<video>And?", "It runs"), videos=[[jpeg(seed=n) for n in range(4)]]),
    sample(messages("Hi", "Hello")),
]


@pytest.fixture(scope="module")
def encoder():
    return ChatMLTaskEncoder(qwen_processor(), seq_length=512, layout="pai")


def test_the_mask_that_pai_builds_from_the_labels_holds_only_the_answers(encoder):
    batch, reference = padded(encoder, *SAMPLES), padded(encoder.replace(layout="megatron"), *SAMPLES)
    tokenizer, trained = encoder.tokenizer, batch["target"] != encoder.tokenizer.pad_token_id
    assert tokenizer.decode(batch["target"][trained]) == "A cat<|im_end|>It runs<|im_end|>Hello<|im_end|>"
    assert torch.equal(trained, reference["loss_mask"] == 1) and torch.equal(
        batch["text"], reference["tokens"]
    )
    for kind, pixels in (("image", "imgs"), ("video", "videos")):
        mask = batch[f"{kind}_input_mask"]
        assert torch.equal(mask, batch["text"] == tokenizer.convert_tokens_to_ids(f"<|{kind}_pad|>"))
        assert 4 * mask.sum() == batch[f"{kind}_thw_grids"].prod(1).sum() == len(batch[pixels]) > 0
    assert batch["second_per_grid_ts"].shape == (1,)


def test_what_pai_would_mistrain_is_refused(encoder):
    with pytest.raises(UserError, match="packs would leak"):
        encoder.check_can_pack()
    with pytest.raises(UserError, match="needs the whole processor"):
        ChatMLTaskEncoder(encoder.tokenizer, seq_length=96, layout="pai")


def pais_shards(folder, **settings):
    return write_dataset(
        folder, [chat("<image>?", "!", images=[jpeg()], second_per_grid_ts=[])] * 4, **settings
    )


def test_pais_shards_stop_every_loader_until_their_colours_are_chosen(encoder, tmp_path):
    folder, message = pais_shards(tmp_path), "swap_red_blue: true.*energon-chatml preview"
    with pytest.raises(UserError, match=message):
        build_data_loader(folder, encoder, batch_size=1, num_workers=1)
    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    stock = energon.get_val_dataset(folder, batch_size=1, task_encoder=encoder, worker_config=config)
    with pytest.raises(Exception, match=message):
        next(iter(energon.get_loader(stock)))


@pytest.mark.parametrize("swap", [True, False])
def test_either_choice_of_colours_loads(tmp_path, swap):
    pixels = np.asarray(opened(jpeg()))
    loaded = load_samples(pais_shards(tmp_path, swap_red_blue=swap), "rgb8")[0].imgs[0]
    np.testing.assert_array_equal(loaded, pixels[..., ::-1] if swap else pixels)
