import functools
import random

import numpy as np
import pytest
import torch
from chat_models import qwen_chat_tokenizer
from encoded import packed, padded, sample, sequences
from family_processors import small_processor
from shards import jpeg, messages

from energon_chatml import ChatMLTaskEncoder, FlatBatch
from energon_chatml.encoders.packing import pack
from energon_chatml.errors import UserError

CHATS = [sample(messages("Hi", "Hello")), sample(messages("Count", "One two three", "More", "Four"))]


@functools.cache
def encoder_of(layout, pad_multiple=1):
    return ChatMLTaskEncoder(qwen_chat_tokenizer(), seq_length=128, layout=layout, pad_multiple=pad_multiple)


@pytest.mark.parametrize("pad_multiple", [1, 8])
def test_each_segment_of_a_megatron_pack_equals_its_sample_alone(pad_multiple):
    encoder = encoder_of("megatron", pad_multiple)
    batch, alone = packed(encoder, *CHATS), padded(encoder, *CHATS)
    assert {name: (value.dtype, *value.shape) for name, value in batch.items()} == {
        **dict.fromkeys(("tokens", "labels", "position_ids"), (torch.int64, 1, 128)),
        "loss_mask": (torch.float32, 1, 128),
        "cu_seqlens": (torch.int32, 1, 4),
        "max_seqlen": (torch.int32, 1),
    }
    bounds = batch["cu_seqlens"][0].tolist()
    assert bounds[-1] == 128 and all(bound % pad_multiple == 0 for bound in bounds)
    assert batch["max_seqlen"].item() == max(np.diff(bounds))
    for row, sequence in enumerate(sequences(encoder, *CHATS)):
        start, end, length = bounds[row], bounds[row + 1], len(sequence.ids) - 1
        for name in ("tokens", "labels", "loss_mask", "position_ids"):
            assert torch.equal(batch[name][0, start:end], alone[name][row, : end - start])
        assert alone["tokens"][row, :length].tolist() == sequence.ids[:-1].tolist()
        assert alone["labels"][row, :length].tolist() == sequence.ids[1:].tolist()
        assert alone["position_ids"][row, :length].tolist() == list(range(length))
    assert (
        encoder.tokenizer.decode(batch["labels"][batch["loss_mask"] == 1])
        == "Hello<|im_end|>One two three<|im_end|>Four<|im_end|>"
    )


def test_seventeen_tokens_need_no_padding_to_a_multiple_of_eight():
    batch = packed(encoder_of("megatron", 8), sample(None, text=" a" * 16))
    assert batch["cu_seqlens"].tolist() == [[0, 16, 128]]


def test_the_real_end_token_is_trained_when_it_is_also_the_pad_token():
    encoder = ChatMLTaskEncoder("HuggingFaceTB/SmolLM2-135M-Instruct", seq_length=128, layout="hf")
    assert encoder.tokenizer.pad_token == encoder.tokenizer.eos_token
    labels = padded(encoder, *CHATS)["labels"]
    assert (labels == encoder.tokenizer.eos_token_id).sum(dim=1).tolist() == [1, 2]


def test_bridge_packs_are_one_row_with_both_kinds_of_boundaries():
    encoder = encoder_of("bridge", 8)
    lengths = [len(sequence.ids) - 1 for sequence in sequences(encoder, *CHATS)]
    batch = encoder.batch([encoder.pack_selected_samples(sequences(encoder, *CHATS))] * 2)
    reference = packed(encoder_of("megatron", 8), *CHATS)
    assert torch.equal(batch["input_ids"], reference["tokens"].repeat(1, 2))
    assert torch.equal(batch["labels"] != -100, reference["loss_mask"].repeat(1, 2) == 1)
    assert batch["cu_seqlens_q"].diff().tolist() == lengths * 2
    first = reference["cu_seqlens"][0, 1].item()
    assert batch["cu_seqlens_kv_padded"].diff().tolist() == [first, 128 - first] * 2
    assert batch["max_seqlen_q"] == 128 - first
    assert (~batch["padding_mask"]).sum() == 2 * sum(lengths)
    assert "cu_seqlens_q" not in padded(encoder, *CHATS)


def test_bridges_glm_gets_the_token_types_that_it_demands_of_text_too():
    encoder = ChatMLTaskEncoder(small_processor("glm4v"), seq_length=64, layout="bridge")
    inputs = packed(encoder, sample(messages("Hi", "Hello")))["visual_inputs"].normalized_for_model()
    assert {name: types.tolist() for name, types in inputs.items()} == {"mm_token_type_ids": [[0] * 64]}


def test_bridge_refuses_what_its_models_would_ignore_or_leak():
    gemma = ChatMLTaskEncoder(small_processor("gemma4"), seq_length=1024, layout="bridge")
    assert padded(gemma, sample(messages("<image>?", "!"), images=[jpeg()]))["visual_inputs"]
    with pytest.raises(UserError, match="gives this model only images"):
        gemma.items_of(sample(messages("<video>?", "!"), videos=[[jpeg(), jpeg()]]))
    with pytest.raises(UserError, match="attention mask over a whole row"):
        gemma.check_can_pack()
    with pytest.raises(UserError, match="has a step of its own"):
        ChatMLTaskEncoder(small_processor("qwen3_omni"), seq_length=1024, layout="bridge")


def test_flat_batches():
    encoder = encoder_of("flat")
    batch, (first, second) = packed(encoder, *CHATS), sequences(encoder, *CHATS)
    used = len(first.ids) + len(second.ids) - 2
    assert batch.sizes == [len(first.ids) - 1, len(second.ids) - 1, 128 - used]
    assert batch.x[:used].tolist() == [*first.ids[:-1], *second.ids[:-1]]
    assert batch.y[batch.y_mask].tolist() == [*first.ids[first.trained], *second.ids[second.trained]]
    assert packed(encoder, sample(None, text=" a" * 128)).y_mask is None
    filler = encoder.collate([[], []], packed=True)
    assert filler.is_pad_only and not batch.is_pad_only and len(filler.x) == 256


@pytest.mark.parametrize(
    "wrong",
    [
        {"sizes": [3]},
        {"y": np.ones(3, np.int64)},
        {"x": np.ones(4, np.int32)},
        {"y_mask": np.ones(4)},
        {"is_pad_only": True},
    ],
)
def test_a_flat_batch_checks_itself(wrong):
    right = {"x": np.ones(4, np.int64), "y": np.ones(4, np.int64), "sizes": [1, 3]}
    FlatBatch(**right)
    with pytest.raises(ValueError, match="must"):
        FlatBatch(**{**right, **wrong})


def test_packs_use_every_item_once_and_are_full():
    rng = random.Random(0)
    for low, high, capacity, fill in (
        (1, 64, 64, 0.95),
        (300, 600, 4096, 0.99),
        (50, 3000, 4096, 0.98),
        (7, 7, 64, 0.97),
    ):
        lengths = [rng.randint(low, high) for _ in range(2000)]
        packs = pack(lengths, capacity)
        assert sorted(index for group in packs for index in group) == list(range(2000))
        assert max(sum(lengths[index] for index in group) for group in packs) <= capacity
        assert sum(lengths) / (len(packs) * capacity) > fill


@pytest.mark.parametrize(
    "wrong", [{"layout": "nemo"}, {"pad_multiple": 7}, {"seq_length": 0}, {"on_overflow": "cut"}]
)
def test_wrong_settings_are_named(wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        ChatMLTaskEncoder(qwen_chat_tokenizer(), **{"seq_length": 128, **wrong})
