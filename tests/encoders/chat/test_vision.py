import functools
import io

import numpy as np
import pytest
import soundfile
import torch
import transformers
from chat_models import qwen_chat_tokenizer, qwen_processor
from encoded import packed, padded, sample, sequences, trained_texts
from packaging.version import Version
from qwen import qwen_tokenizer
from shards import jpeg, messages, noise, opened, sound
from tiny_models import tiny_qwen_vl

from energon_chatml import ChatMLTaskEncoder
from energon_chatml.errors import UserError

GENERATIONS = ["2", "2.5", "3"]
IMAGE, VIDEO, AUDIO = ({"type": kind} for kind in ("image", "video", "audio"))
IMAGES = [jpeg(200, 150), jpeg(31, 639, seed=1)]


def text(words):
    return {"type": "text", "text": words}


def frames(count):
    return [jpeg(100, 70, seed) for seed in range(count)]


@functools.cache
def processor_of(generation):
    return qwen_processor(
        generation, shortest_edge=56 * 56, longest_edge=15_680 if generation != "3" else 60_000
    )


@functools.cache
def encoder_of(generation="2.5", **settings):
    return ChatMLTaskEncoder(processor_of(generation), **{"seq_length": 512, "layout": "hf", **settings})


def by_processor(processor, turns, images=(), videos=(), step_seconds=0.5):
    inputs = {"images": [[opened(data) for data in images]]} if images else {}
    if videos:
        inputs["videos"] = [np.stack([opened(frame) for frame in video]) for video in videos]
        inputs["video_metadata"] = [
            {
                "total_num_frames": len(video),
                "fps": 1 / step_seconds,
                "frames_indices": list(range(len(video))),
            }
            for video in videos
        ]
        inputs["do_sample_frames"] = False
    return processor(
        text=[processor.apply_chat_template(turns, tokenize=False)], return_tensors="pt", **inputs
    )


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("step_seconds", [0.5, 12.5, 0.35])
def test_ids_grids_pixels_and_positions_equal_hugging_faces(generation, step_seconds):
    processor, videos = processor_of(generation), [frames(3), frames(8)]
    turns = messages([text("See "), IMAGE, text(" and "), VIDEO], "Yes", [VIDEO, IMAGE, text("More")], "No")
    timestamps = [[index * step_seconds for index in range(len(video))] for video in videos]
    ours = padded(encoder_of(generation), sample(turns, IMAGES, videos, video_timestamps=timestamps))
    expected = by_processor(processor, turns, IMAGES, videos, step_seconds)
    assert ours.keys() - {"labels", "position_ids", "mm_token_type_ids"} == expected.keys() - {
        "mm_token_type_ids"
    }
    for name, value in expected.items():
        torch.testing.assert_close(ours[name], torch.as_tensor(value), atol=1e-5, rtol=0)
    positions, _ = tiny_qwen_vl(processor).model.get_rope_index(
        **{name: value for name, value in expected.items() if "pixel" not in name}
    )
    # Before 5.27, transformers 5 departed from Qwen's own code in how far a video advances the positions.
    end = None
    if Version(transformers.__version__) < Version("5.27") and generation != "3":
        end = ours["input_ids"][0].tolist().index(processor.video_token_id)
    assert torch.equal(ours["position_ids"][1:, :, :end], positions[..., :end])
    assert trained_texts(processor.tokenizer, ours["input_ids"][0], ours["labels"][0] != -100) == [
        "Yes<|im_end|>",
        "No<|im_end|>",
    ]


@pytest.mark.parametrize("budget", [{"max_pixels": 28 * 28 * 16}, {"min_pixels": 28 * 28 * 256}])
def test_a_budget_set_as_an_attribute_acts_as_it_does_in_the_processor(budget):
    processor, turns = qwen_processor(), messages([IMAGE], "Yes")
    vars(processor.image_processor).update(budget)
    ours = padded(ChatMLTaskEncoder(processor, seq_length=512), sample(turns, IMAGES[:1]))
    assert torch.equal(ours["image_grid_thw"], by_processor(processor, turns, IMAGES[:1])["image_grid_thw"])


def test_a_narrow_image_never_gets_a_side_of_zero():
    assert padded(encoder_of(), sample(messages("?", "!"), IMAGES[1:]))["image_grid_thw"].tolist() == [
        [1, 560 // 14, 28 // 14]
    ]


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_single_frame_is_repeated(generation):
    one, two = (
        padded(encoder_of(generation), sample(messages("?", "!"), videos=[frames(1) * n])) for n in (1, 2)
    )
    assert torch.equal(one["pixel_values_videos"], two["pixel_values_videos"])


def test_pais_time_between_frames_becomes_hugging_faces_time_between_grids():
    batch = padded(encoder_of(), sample(messages("?", "!"), videos=[frames(4)], second_per_grid_ts=[0.25]))
    assert batch["second_per_grid_ts"].tolist() == [0.5]


@pytest.mark.parametrize("layout", ["megatron", "bridge", "hf"])
def test_uint8_pixels_finish_to_the_float_batch(layout):
    samples = [sample(messages("?", "!"), IMAGES, [frames(3)]), sample(messages("?", "!"), IMAGES[:1])]
    compact_encoder = encoder_of(layout=layout, pixels="uint8")
    compact, expected = packed(compact_encoder, *samples), packed(encoder_of(layout=layout), *samples)
    finished = compact_encoder.to_device(compact, "cpu")
    if layout == "bridge":
        compact, finished, expected = (
            batch["visual_inputs"].normalized_for_model() for batch in (compact, finished, expected)
        )
    assert compact["pixel_values"].nbytes * 8 == expected["pixel_values"].nbytes
    torch.testing.assert_close(
        *({k: v for k, v in batch.items() if k != "use_cache"} for batch in (finished, expected)),
        atol=0,
        rtol=0,
    )


def summed_loss(model, batch):
    with torch.no_grad():
        return model(**batch).loss.item() * (batch["labels"][:, 1:] != -100).sum().item()


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_loss_on_a_pack_is_the_loss_on_its_samples_alone(generation):
    torch.manual_seed(0)
    encoder, model = encoder_of(generation, pad_multiple=4), tiny_qwen_vl(processor_of(generation))
    samples = [
        sample(messages("What?", "A picture"), IMAGES[:1]),
        sample(None, text="A plain document"),
        sample(messages("And?", "A film"), videos=[frames(4)]),
        sample(messages("Hi", "Hello there")),
    ]
    alone = 0
    for one in samples:
        batch = padded(encoder, one)
        del batch["position_ids"]  # so that the model works them out
        model.model.rope_deltas = None
        alone += summed_loss(model, batch)
    assert summed_loss(model, packed(encoder, *samples)) == pytest.approx(alone, rel=1e-5)
    assert summed_loss(model, padded(encoder, *samples)) == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("packing", [False, True])
def test_a_filler_has_a_loss_of_zero(packing):
    model = tiny_qwen_vl(processor_of("2.5"))
    assert model(**encoder_of().collate([[], []], packed=packing)).loss == 0


def test_a_limit_inside_the_second_image_drops_its_whole_turn():
    batch = padded(encoder_of(seq_length=65), sample(messages("<image>", "One", "<image>", "Two"), IMAGES))
    expected = by_processor(processor_of("2.5"), messages([IMAGE], "One"), IMAGES[:1])
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    assert batch["pixel_values"].shape == expected["pixel_values"].shape


def test_media_in_an_answer_are_not_trained():
    [sequence] = sequences(
        encoder_of(), sample(messages("Draw", [text("Here"), IMAGE, text("!")]), IMAGES[:1])
    )
    assert trained_texts(encoder_of().tokenizer, sequence.ids, sequence.trained) == ["Here", "!<|im_end|>"]


def test_a_batch_without_images_has_empty_tensors_or_a_dummy():
    chat = sample(messages("Hi", "Hello"))
    plain, with_dummy = (
        packed(encoder_of(layout="megatron", dummy_image=flag), chat) for flag in (False, True)
    )
    assert (plain["pixel_values"].shape, plain["image_grid_thw"].shape) == ((0, 1176), (0, 3))
    assert len(with_dummy["pixel_values"]) == 4 * (with_dummy["tokens"] == 151655).sum() > 0
    assert torch.equal(plain["loss_mask"], with_dummy["loss_mask"])
    assert with_dummy.sample_keys == ["key"]


def test_a_tokenizer_alone_cant_take_images():
    encoder = ChatMLTaskEncoder(qwen_chat_tokenizer("qwen2_5_vl"), seq_length=99)
    assert not sequences(encoder, sample(messages("?", "!"), IMAGES))
    assert encoder.counts == {"unsupported_media": 1}


def test_the_real_smolvlm_through_the_general_path():
    processor = transformers.AutoProcessor.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", size={"longest_edge": 1024}
    )
    encoder = ChatMLTaskEncoder(processor, seq_length=2048, layout="hf")
    turns = messages([IMAGE, text("What?"), IMAGE], [text("Two")], [text("Sure?")], [text("Yes")])
    ours, expected = padded(encoder, sample(turns, IMAGES)), by_processor(processor, turns, IMAGES)
    for name, value in expected.items():
        assert torch.equal(ours[name], value), name
    assert trained_texts(processor.tokenizer, ours["input_ids"][0], ours["labels"][0] != -100) == [
        " Two<end_of_utterance>",
        " Yes<end_of_utterance>",
    ]

    config = transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    samples = [
        sample(messages("Is <image> a tag?", "It is")),
        sample(messages("?", "A strip"), IMAGES[1:]),
        sample(messages("Hi", "Ho")),
    ]
    alone = sum(summed_loss(model, padded(encoder, one)) for one in samples)
    assert summed_loss(model, packed(encoder, *samples)) == pytest.approx(alone, rel=1e-5)
    with pytest.raises(UserError, match="uint8"):
        ChatMLTaskEncoder(processor, seq_length=99, pixels="uint8")


def test_an_audio_processor_through_the_general_path():
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=128), tokenizer
    )
    turns = messages([{**AUDIO, "audio": "clip"}, text("What?")], "Noise")
    data = sound(noise(1.3))
    ours = padded(ChatMLTaskEncoder(processor, seq_length=512, layout="hf"), sample(turns, audios=[data]))
    waveform = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    expected = processor(
        text=[processor.apply_chat_template(turns, tokenize=False)],
        audio=[waveform],
        sampling_rate=16000,
        return_tensors="pt",
    )
    for name, value in expected.items():
        assert torch.equal(ours[name], value), name

    # The processor would cut this clip at 30 s, and the whole answer would still be trained.
    encoder = ChatMLTaskEncoder(processor, seq_length=1024, layout="hf")
    assert sequences(encoder, sample(turns, audios=[sound(noise(30))]))
    assert not sequences(encoder, sample(turns, audios=[sound(noise(31))]))
    assert encoder.counts == {"audio_too_long": 1}
