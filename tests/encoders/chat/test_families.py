"""Each model family against its processor and its model."""

import copy
import functools
import io
import pickle
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from encoded import packed, padded, sample, sequences, trained_texts
from family_models import tiny_model
from family_processors import FAMILIES, IS_OLD_RELEASE, small_processor
from shards import jpeg, messages, noise, opened, sound, write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.conversation import Conversation, Media, Turn
from energon_chatml.encoders.chat.families import separate_image_attention
from energon_chatml.encoders.chat.families.tuned import TunedFamily
from energon_chatml.errors import UserError
from energon_chatml.trainers.huggingface import tried_on

OMNI = ["qwen2_5_omni", "qwen3_omni"]
WITH_AUDIO = [name for name in FAMILIES if name in (*OMNI, "nemotron", "gemma4")]
WITH_MROPE = [name for name in FAMILIES if name.startswith(("qwen", "glm4"))]
GLM_4 = ["glm4v", "glm46v"]
HYBRIDS = ["qwen3_5", "glm5", "nemotron"]
ODD_SIZES = [(333, 211), (31, 639), (17, 23), (224, 224), (1201, 97), (701, 903)]
TEXT_NAMES = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}


@dataclass
class Chat:
    """`kinds` are the media of the question, in order."""

    kinds: str
    images: list = field(default_factory=list)
    videos: list = field(default_factory=list)
    audios: list = field(default_factory=list)
    frame_seconds: float = 0.5
    has_soundtrack: bool = False

    @property
    def parts(self):
        return ["What", *(part for kind in self.kinds.split() for part in (Media(kind), f"is the {kind}?"))]

    @property
    def turns(self):
        parts = [{"type": part.value} if isinstance(part, Media) else text(part) for part in self.parts]
        return messages(parts, [text("Yes")])

    def sample(self):
        conversation = Conversation(
            [Turn("user", self.parts), Turn("assistant", ["Yes"])],
            video_timestamps=[[n * self.frame_seconds for n in range(len(video))] for video in self.videos],
            soundtracks={0: len(self.audios) - 1} if self.has_soundtrack else {},
        )
        one = sample(None, self.images, self.videos, self.audios)
        return replace(one, conversation=conversation.to_json())


def text(words):
    return {"type": "text", "text": words}


def images(*sizes):
    return [jpeg(*size, seed=seed) for seed, size in enumerate(sizes)]


def frames(count, size=(100, 70)):
    return images(*[size] * count)


def clip(seconds):
    return sound(noise(seconds, seed=round(seconds)))


def chats_for(name):
    """Chats with every kind of media that the family has."""
    chats = [Chat("image image", images(*ODD_SIZES[:2])), Chat("")]
    if name in ("nemotron", *GLM_4):  # their models take images and videos only in separate batches
        chats.append(Chat("image", images(ODD_SIZES[2])))
    elif name != "gemma3":
        chats.append(Chat("video image", images(ODD_SIZES[2]), [frames(5)], frame_seconds=2.5))
        chats.append(Chat("video", videos=[frames(2, (61, 130))]))
    if name in WITH_AUDIO:
        chats.append(Chat("audio image audio", images(ODD_SIZES[3]), audios=[clip(0.713), clip(2.3071)]))
        chats.append(Chat("audio", audios=[clip(1.25)]))
    if name in OMNI:
        chats.append(
            Chat("video", videos=[frames(6)], audios=[clip(5.9)], frame_seconds=1, has_soundtrack=True)
        )
    return chats


@functools.cache
def encoder_of(name, **settings):
    return ChatMLTaskEncoder(small_processor(name), **{"seq_length": 4096, "layout": "hf", **settings})


def by_processor(name, chat):
    processor, inputs = small_processor(name), {}
    if chat.images:
        inputs["images"] = [[opened(data) for data in chat.images]]
    if chat.videos:
        inputs["videos"] = [np.stack([opened(frame) for frame in video]) for video in chat.videos]
        rate = 1 / chat.frame_seconds
        inputs["video_metadata"] = [
            {"total_num_frames": len(video), "fps": rate, "frames_indices": list(range(len(video)))}
            for video in chat.videos
        ]
        inputs.update(do_sample_frames=False, **{"fps": rate} if name in OMNI else {})
    if chat.audios:
        inputs["audio"] = [soundfile.read(io.BytesIO(data), dtype="float32")[0] for data in chat.audios]
    if chat.has_soundtrack and IS_OLD_RELEASE:
        inputs["use_audio_in_video"] = True
    elif chat.has_soundtrack:
        inputs.update(
            load_audio_from_video=True, audio_from_video_indices=[None] * (len(chat.audios) - 1) + [0]
        )
    prompt = processor.apply_chat_template(chat.turns, tokenize=False)
    if name.startswith("glm"):  # its model stops on the next role's token, which is trained
        prompt += "<|user|>"
    if name in ("qwen3_vl", "qwen3_5") and IS_OLD_RELEASE:  # it would keep a second pair of these
        prompt = prompt.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    return processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **inputs)


def assert_equals_processor(name, chat):
    ours, expected = padded(encoder_of(name), chat.sample()), by_processor(name, chat)
    assert ours.keys() - TEXT_NAMES - {"labels", "position_ids"} == expected.keys() - TEXT_NAMES
    for key, value in expected.items():
        torch.testing.assert_close(ours[key], torch.as_tensor(value), atol=1e-5, rtol=0, msg=key.__add__)
    return ours, expected


def assert_positions_equal_the_models(name, chat):
    ours, inputs = assert_equals_processor(name, chat)
    model = tiny_model(name)
    if name in OMNI:
        lengths = inputs["feature_attention_mask"].sum(-1) if chat.audios else None
        grids = inputs.get("image_grid_thw"), inputs.get("video_grid_thw")
        arguments = (
            inputs["attention_mask"],
            chat.has_soundtrack,
            lengths,
            inputs.get("video_second_per_grid"),
        )
        expected, _ = model.get_rope_index(inputs["input_ids"], *grids, *arguments)
    else:
        expected, _ = model.model.get_rope_index(
            **{key: value for key, value in inputs.items() if "pixel" not in key}
        )
    torch.testing.assert_close(ours["position_ids"][1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_tensors_equal_the_processors(name):
    assert isinstance(encoder_of(name).family, TunedFamily)
    chats = [Chat("image", images(size)) for size in ODD_SIZES] + chats_for(name)
    if name != "gemma3":
        chats.append(Chat("video video", videos=[frames(9), frames(9)[::-1]], frame_seconds=7.25))
    for chat in chats:
        ours, _ = assert_equals_processor(name, chat)
        [answer] = trained_texts(encoder_of(name).tokenizer, ours["input_ids"][0], ours["labels"][0] != -100)
        assert "Yes" in answer and "What" not in answer


@pytest.mark.parametrize("name", WITH_MROPE)
def test_positions_equal_get_rope_index(name):
    for chat in [*chats_for(name), Chat("video video", videos=[frames(5), frames(2)], frame_seconds=2.5)]:
        # Before 5.27, transformers departed from Qwen's own code in how far a video advances the positions.
        if not (IS_OLD_RELEASE and chat.videos and name in ("qwen2_vl", "qwen2_5_vl")):
            assert_positions_equal_the_models(name, chat)


@pytest.mark.parametrize("name", OMNI)
@pytest.mark.parametrize(
    ("count", "frame_seconds", "seconds"), [(8, 0.5, 4), (7, 1 / 3, 6.1), (8, 2.425, 9.7), (6, 1.5, 0.4)]
)
def test_a_soundtrack_is_interleaved_by_the_stored_times(name, count, frame_seconds, seconds):
    audios = [clip(0.5), clip(seconds)]
    chat = Chat("audio video image", images((90, 60)), [frames(count)], audios, frame_seconds, True)
    assert_positions_equal_the_models(name, chat)
    assert padded(encoder_of(name), chat.sample())["video_second_per_grid"].item() == pytest.approx(
        2 * frame_seconds
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_pack_holds_the_processors_ids_and_tensors_for_each_sample(name):
    chats = chats_for(name) + [Chat("video", videos=[frames(3)])] * 2 * (name == "nemotron")
    if name == "gemma4" and IS_OLD_RELEASE:  # whose processor stacks videos of one length
        chats = [chat for chat in chats if chat.kinds != "video"]
    batch = packed(encoder_of(name, layout="megatron"), *(chat.sample() for chat in chats))
    alone = [by_processor(name, chat) for chat in chats]
    for key in {key for output in alone for key in output} - {"attention_mask"}:
        ours, start = batch["tokens" if key == "input_ids" else key], 0
        for expected in (output[key] for output in alone if key in output):
            # The layout's inputs lack each sample's last token.
            rows, expected = (ours[0], expected[0, :-1]) if key in TEXT_NAMES else (ours, expected)
            own = rows[start : start + len(expected)][tuple(map(slice, expected.shape))]
            torch.testing.assert_close(own, expected, atol=1e-5, rtol=0, msg=key.__add__)
            start += len(expected)
        assert key in TEXT_NAMES or start == len(ours)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in HYBRIDS])
@torch.no_grad()
def test_a_packs_logits_equal_those_of_its_samples_alone(name):
    model, chats = tiny_model(name), chats_for(name)
    if IS_OLD_RELEASE and name in ("qwen2_vl", "qwen2_5_vl"):
        chats = [chat for chat in chats if not chat.videos]
    if (
        IS_OLD_RELEASE and name == "qwen3_omni"
    ):  # its audio encoder let the clips of any batch hear each other
        chats = [chat for chat in chats if chat.has_soundtrack or not chat.audios]
    alone = []
    for chat in chats:
        model.rope_deltas = model.model.rope_deltas = None
        extras = {"use_audio_in_video": True} if chat.has_soundtrack else {}
        alone.append(model(**by_processor(name, chat), **extras).logits[0])
    batch = packed(encoder_of(name), *(chat.sample() for chat in chats))
    if encoder_of(name).family.has_image_attention:
        separate_image_attention(model := copy.deepcopy(model))
    torch.testing.assert_close(model(**batch).logits[0], torch.cat(alone), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_gemmas_image_attention_stays_inside_each_packed_sample(name, attention):
    model = copy.deepcopy(tiny_model(name))
    model.set_attn_implementation({"text_config": attention})
    chats = [Chat("image", images((90, 60))), Chat(""), Chat("image image", images(*ODD_SIZES[:2]))]
    alone = torch.cat([model(**by_processor(name, chat)).logits[0] for chat in chats])
    with pytest.raises(UserError, match="prepare the model first"):
        encoder_of(name).check_can_pack()
    batch = packed(tried_on(model, encoder_of(name)), *(chat.sample() for chat in chats))
    torch.testing.assert_close(model(**batch).logits[0], alone, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", GLM_4)
@pytest.mark.parametrize("pixels", ["float32", "uint8"])
@torch.no_grad()
def test_glm_takes_images_and_videos_in_one_pack(name, pixels):
    model, encoder = tiny_model(name), encoder_of(name, pixels=pixels)
    chats = [
        Chat("video", videos=[frames(5)]),
        Chat("image", images((90, 60))),
        Chat("video", videos=[frames(2)]),
    ]
    alone = torch.cat([model(**by_processor(name, chat)).logits[0] for chat in chats])
    batch = encoder.to_device(packed(encoder, *(chat.sample() for chat in chats)), "cpu")
    torch.testing.assert_close(model(**batch).logits[0], alone, atol=2e-4, rtol=0)
    # Megatron-Bridge has the model work out the positions, from the token types and the grids.
    batch = padded(encoder, *(chat.sample() for chat in chats))
    positions, _ = model.model.get_rope_index(**batch)
    assert torch.equal(positions, batch["position_ids"][1:] * batch["attention_mask"])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name in HYBRIDS])
@torch.no_grad()
def test_a_hybrid_refuses_packs_and_is_exact_unpacked(name, tmp_path):
    model, chats = tiny_model(name), chats_for(name)
    logits = model(**padded(encoder_of(name), *(chat.sample() for chat in chats))).logits
    for row, chat in zip(logits, chats, strict=True):
        [alone] = model(**by_processor(name, chat)).logits
        torch.testing.assert_close(row[: len(alone)], alone, atol=2e-4, rtol=0)
    video = Chat("video", videos=[frames(3)])
    ours, expected = padded(encoder_of(name), video.sample()), by_processor(name, video)
    torch.testing.assert_close(model(**ours).logits, model(**expected).logits, atol=2e-4, rtol=0)

    small_processor(name).save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    encoder = ChatMLTaskEncoder(
        transformers.AutoProcessor.from_pretrained(tmp_path), seq_length=99, layout="hf"
    )
    assert isinstance(encoder.family, TunedFamily)
    with pytest.raises(UserError, match="may see each other"):
        encoder.check_can_pack()


@pytest.mark.parametrize("name", FAMILIES)
def test_uint8_pixels_finish_to_the_float_batch(name):
    compact_encoder = encoder_of(name, layout="megatron", pixels="uint8")
    videos = [] if name == "gemma3" else [Chat("video", videos=[frames(3)])] * 2
    for chats in (chats_for(name) + videos, [Chat("")]):
        samples = [chat.sample() for chat in chats]
        compact, expected = (
            packed(compact_encoder, *samples),
            packed(encoder_of(name, layout="megatron"), *samples),
        )
        assert compact["pixel_values"].dtype == torch.uint8
        torch.testing.assert_close(
            dict(compact_encoder.to_device(compact, "cpu")), dict(expected), atol=0, rtol=0
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_the_planners_patches_are_those_that_the_tower_gets(name):
    chats = [Chat("image image", images(*ODD_SIZES[:2]))]
    chats += [] if name == "gemma3" else [Chat("video", videos=[frames(6)])]
    patch = small_processor(name).image_processor.to_dict().get("patch_size", 14)
    for chat in chats:
        [sequence] = sequences(encoder_of(name), chat.sample())
        [pixels] = [value for key, value in by_processor(name, chat).items() if "pixel_values" in key]
        depth = 2 if name.startswith(("qwen", "glm")) or (name == "nemotron" and chat.videos) else 1
        assert encoder_of(name).size_of(sequence).patches == pixels.numel() // (3 * depth * patch**2)


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if name in ("qwen3_omni", "glm46v", "nemotron", "gemma4")]
)
def test_packs_come_the_same_from_shards_through_a_worker(name, tmp_path):
    samples = [chat.sample() for chat in chats_for(name)]
    parts = [
        {"json": one.conversation}
        | {
            part: pickle.dumps(media)
            for part, media in (("jpgs", one.imgs), ("videos", one.videos), ("wavs", one.audios))
            if media
        }
        for one in samples
    ]
    encoder = encoder_of(name, layout="megatron", pixels="uint8")
    path = write_dataset(tmp_path, parts)
    [batch] = build_data_loader(path, encoder, batch_size=1, pack=True, epochs=1, num_workers=1)
    in_order = [samples[int(key.rpartition("/")[2])] for key in batch.sample_keys]
    assert len(in_order) == len(samples)
    expected = packed(encoder_of(name, layout="megatron"), *in_order)
    torch.testing.assert_close(dict(encoder.to_device(batch, "cpu")), dict(expected), atol=0, rtol=0)
