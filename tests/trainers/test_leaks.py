"""On every architecture, a packed `hf` batch is exact or it is refused."""

import pytest
import torch
import transformers
from encoded import packed, padded, sample
from miniatures import miniature
from packaging.version import Version
from shards import jpeg, messages, opened

from energon_chatml import ChatMLTaskEncoder
from energon_chatml.demo.processor import toy_processor
from energon_chatml.encoders.chat.layouts.leaks import EXACT_MODEL_TYPES, reads_boundaries, reason_to_doubt
from energon_chatml.errors import UserError
from energon_chatml.trainers.huggingface import tried_on

TEXTS = [
    ("Name a colour", "Red, or else green"),
    ("Count", "One two three four five"),
    ("Hi", "Hello to you"),
]
CHATS = [sample(messages(*texts)) for texts in TEXTS]
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "falcon_h1", "nemotron_h", "mamba"]
# Nothing in these two's configs shows it, but they build their own masks.
OLD_ATTENTION = ["bloom", "mpt"]
# An Omni model is trained through its thinker.
KNOWN = [f"{name}_thinker" if "omni" in name else name for name in sorted(EXACT_MODEL_TYPES)]


@pytest.fixture(scope="module")
def processor():
    return toy_processor([text for texts in TEXTS for text in texts])


@pytest.fixture(scope="module")
def encoders(processor):
    """By whether the model has three position axes."""
    processor.tokenizer.chat_template = processor.chat_template
    owners = {True: processor, False: processor.tokenizer}
    return {
        has_mrope: ChatMLTaskEncoder(owner, seq_length=256, layout="hf")
        for has_mrope, owner in owners.items()
    }


def encoder_for(model, encoders):
    return encoders["mrope_section" in str(model.config.get_text_config().to_dict())]


@torch.no_grad()
def difference_from_alone(model, encoder, chats=CHATS):
    alone = [model(**{**padded(encoder, chat), "use_cache": False}).logits[0] for chat in chats]
    return (model(**packed(encoder, *chats)).logits[0] - torch.cat(alone)).abs().max()


@pytest.mark.parametrize("name", [name for name in KNOWN if name in transformers.CONFIG_MAPPING])
def test_each_trusted_architecture_is_exact(name, encoders):
    model = miniature(name, **{"vision_start_token_id": 500} if "omni" in name else {})
    encoder, config = encoder_for(model, encoders), model.config.to_dict()
    assert reason_to_doubt(config) is None and not reads_boundaries(config)
    assert difference_from_alone(model, encoder) < 1e-4
    tried_on(model, encoder)


@pytest.mark.parametrize("name", HYBRIDS + OLD_ATTENTION)
def test_an_architecture_that_leaks_is_refused_by_its_config_and_by_trial(
    name, encoders, processor, tmp_path
):
    model = miniature(name)
    encoder = encoder_for(model, encoders)
    assert difference_from_alone(model, encoder) > 0.01
    assert reads_boundaries(model.config.to_dict()) == (name in HYBRIDS)
    with pytest.raises(UserError, match="doesn't keep packed samples apart"):
        tried_on(model, encoder)
    processor.tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    tokenizer = type(processor.tokenizer).from_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"may see each other in this model, because .*tried_on"):
        ChatMLTaskEncoder(tokenizer, seq_length=256, layout="hf").check_can_pack()


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "next_years"},
        {"model_type": "next_years_vl", "text_config": {"model_type": "llama"}},
        {"model_type": "llava", "text_config": {"model_type": "next_years"}},
        {"model_type": "qwen3", "layer_types": ["full_attention", "next_years_attention"]},
        {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": {"layer_types": ["conv"]}}},
        {},
    ],
)
def test_what_is_not_released_yet_is_doubted(config):
    assert reason_to_doubt(config)


def test_an_unlisted_architecture_that_passes_the_trial_may_pack_even_in_bfloat16(encoders):
    model = miniature("llama4_text").to(torch.bfloat16).train()
    assert reason_to_doubt(model.config.to_dict())
    tried_on(model, encoders[False]).check_can_pack()
    assert model.training
    with pytest.raises(UserError, match="moved the logits"):
        tried_on(miniature("bloom").to(torch.bfloat16), encoders[False])


@pytest.mark.parametrize("task", ["preference", "unpaired"])
def test_an_encoder_of_judged_answers_can_be_tried(task, encoders):
    encoder = encoders[False].replace(task=task)
    assert tried_on(miniature("llama"), encoder).task == task
    with pytest.raises(UserError, match="doesn't keep packed samples apart"):
        tried_on(miniature("bloom"), encoder)


def test_packing_is_refused_until_there_is_a_config_beside_the_processor(encoders, tmp_path):
    encoders[False].tokenizer.save_pretrained(tmp_path)
    encoder = ChatMLTaskEncoder(tmp_path, seq_length=256, layout="hf")
    with pytest.raises(UserError, match=r"no config\.json beside the processor.*save_pretrained.*tried_on"):
        encoder.check_can_pack()
    transformers.LlamaConfig().save_pretrained(tmp_path)
    encoder.replace().check_can_pack()


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="its kernels have other forms"
)
def test_qwen3_5_is_exact_with_images_once_its_kernels_honour_our_boundaries(
    encoders, processor, monkeypatch
):
    """Its GPU kernels are stood in for by its CPU code, run on one segment at a time."""
    modeling = transformers.models.qwen3_5.modeling_qwen3_5
    convolve, scan = modeling.causal_conv1d_fn, modeling.torch_chunk_gated_delta_rule

    def convolve_segments(states, *weights, seq_idx=None, activation=None, **_):
        sizes = (
            states.shape[-1]
            if seq_idx is None
            else seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        )
        return torch.cat(
            [convolve(part, *weights, activation=activation) for part in states.split(sizes, -1)], -1
        )

    def scan_segments(query, key, value, *, g, beta, cu_seqlens=None, **_):
        sizes = query.shape[1] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(tensor.split(sizes, 1) for tensor in (query, key, value, g, beta)), strict=True)
        return torch.cat([scan(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], 1), None

    monkeypatch.setattr(modeling, "causal_conv1d_fn", convolve_segments)
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", scan_segments)
    model = miniature("qwen3_5", vision={"patch_size": 14}, image_token_id=processor.image_token_id)
    chats = [*CHATS, sample(messages("<image>What?", "Red"), images=[opened(jpeg(56, 56))]), CHATS[0]]
    assert difference_from_alone(model, encoders[True], chats) > 0.01
    assert difference_from_alone(model, tried_on(model, encoders[True]), chats) < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen2_audio"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_filler_has_a_loss_of_zero_and_no_gradient(name, is_packed, encoders):
    model = miniature(name)
    loss = model(**encoders[False].collate([[], []], packed=is_packed)).loss
    loss.backward()
    assert type(loss) is torch.Tensor and loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.grad is not None)
