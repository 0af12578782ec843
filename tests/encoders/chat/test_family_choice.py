"""Which family a processor gets, and the settings that every family shares."""

import copy
import dataclasses
import functools
import logging
import pickle

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from encoded import packed, padded, sample, sequences, stored, turns
from family_processors import FAMILIES, build_processor, small_processor
from PIL import Image
from shards import jpeg, messages, noise, opened, picture, saved, sound

from energon_chatml import ChatMLTaskEncoder
from energon_chatml.conversation import Box, Conversation, Media
from energon_chatml.encoders.chat.example import Video
from energon_chatml.encoders.chat.families import media_tokens
from energon_chatml.encoders.chat.families.float_resize import normalized_and_resized
from energon_chatml.encoders.chat.families.general import GeneralFamily
from energon_chatml.encoders.chat.families.qwen_vl import Qwen25VL
from energon_chatml.encoders.pixels import Normalization
from energon_chatml.errors import UserError
from energon_chatml.loading.fingerprints import fingerprint
from energon_chatml.media.images import Picture, PixelBudget

IMAGE = jpeg(333, 211)
ASKED = messages("?", "!")


def encoder_for(processor, **settings):
    return ChatMLTaskEncoder(processor, **{"seq_length": 4096, "layout": "hf", **settings})


def mirroring(name):
    """A processor whose image processor is a subclass that does something of its own."""
    processor = copy.copy(small_processor(name))
    stock = type(processor.image_processor)

    class Mirroring(stock):
        def _preprocess(self, images, *args, **kwargs):
            return super()._preprocess([image.flip(-1) for image in images], *args, **kwargs)

    processor.image_processor = copy.copy(processor.image_processor)
    processor.image_processor.__class__ = Mirroring
    return processor


def test_a_subclass_of_a_processor_gets_its_fast_family(caplog):
    class Renamed(transformers.Qwen2_5_VLProcessor):
        pass

    processor = copy.copy(small_processor("qwen2_5_vl"))
    processor.__class__ = Renamed
    assert type(encoder_for(processor, layout="megatron", pixels="uint8").family) is Qwen25VL
    assert not caplog.records


def test_a_processor_that_differs_is_called_itself_and_says_so(caplog):
    processor = mirroring("qwen2_5_vl")
    with caplog.at_level(logging.WARNING, "energon_chatml"):
        encoder = encoder_for(processor)
    assert isinstance(encoder.family, GeneralFamily)
    assert "pixel_values differs for a made-up image" in caplog.text
    expected = processor.image_processor(images=opened(IMAGE))
    [sequence] = sequences(encoder, sample(ASKED, [IMAGE]))
    assert encoder.size_of(sequence).patches == len(expected["pixel_values"])
    assert torch.equal(padded(encoder, sample(ASKED, [IMAGE]))["pixel_values"], expected["pixel_values"])
    with pytest.raises(UserError, match="M-RoPE"):
        encoder.check_can_pack()
    with pytest.raises(UserError, match=r'pixels="uint8" can\'t be used .*pixel_values differs'):
        encoder_for(processor, pixels="uint8")


@pytest.mark.parametrize("name", [name for name in ("kimi", "gemma3") if name in FAMILIES])
def test_a_model_with_plain_positions_still_packs_on_the_general_path(name):
    encoder, tuned = (encoder_for(make(name), layout="megatron") for make in (mirroring, small_processor))
    assert isinstance(encoder.family, GeneralFamily)
    assert encoder.family.has_image_attention == (name == "gemma3")
    samples = [sample(ASKED, [IMAGE, jpeg(50, 90)]), sample(ASKED, [IMAGE])]
    ours, expected = packed(encoder, *samples), packed(tuned, *samples)
    for key in ours.keys() - {"pixel_values"}:
        assert torch.equal(ours[key], expected[key]), key
    sizes = [[one.size_of(item) for item in sequences(one, *samples)] for one in (encoder, tuned)]
    assert sizes[0] == sizes[1]


def test_the_general_path_gives_omni_the_stored_frame_times():
    encoder = encoder_for(mirroring("qwen2_5_omni"))
    assert isinstance(encoder.family, GeneralFamily)
    times = [[2.425 * frame for frame in range(4)], [0, 0.25]]
    one = sample(ASKED, videos=[[jpeg()] * 4, [jpeg()] * 2], video_timestamps=times)
    assert padded(encoder, one)["video_second_per_grid"].tolist() == pytest.approx([4.85, 0.5])


def test_a_users_family_is_kept_though_it_departs_from_the_processor(caplog):
    class Halved(Qwen25VL):
        def fit_image(self, size, budget):
            return super().fit_image((size[0] // 2, size[1] // 2), budget)

    with caplog.at_level(logging.WARNING, "energon_chatml"):
        encoder = encoder_for(small_processor("qwen2_5_vl"), family=Halved)
    assert "Halved departs from Qwen2_5_VLProcessor" in caplog.text
    assert padded(encoder, sample(ASKED, [jpeg(224, 112)]))["image_grid_thw"].tolist() == [[1, 4, 8]]
    before = fingerprint(encoder.family.length_settings())
    Halved.fit_image = Qwen25VL.fit_image
    assert fingerprint(encoder.family.length_settings()) != before


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen2_5_omni"])
def test_a_budget_given_to_from_pretrained_stays_on_the_fast_path(name, tmp_path):
    small_processor(name).save_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path, min_pixels=3136, max_pixels=20_000)
    batch = padded(encoder_for(processor, pixels="uint8"), sample(ASKED, [IMAGE]))
    assert batch["image_grid_thw"].tolist() == [[1, 8, 12]]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return encoder_for(small_processor(request.param)).family


def test_a_datasets_budget_is_honoured_or_refused(family):
    large, small = Picture.open(jpeg(900, 600)), Picture.open(jpeg(48, 36))
    for field, image in (("max_pixels", large), ("min_pixels", small)):
        budget = PixelBudget(**{field: 13_000 if field == "max_pixels" else 80_000})
        if field not in family.budget_fields:
            with pytest.raises(UserError, match=f"{field} is .* can't size"):
                family.with_pixel_budget([image], budget)
            continue
        media = family.with_pixel_budget([image, Video([image] * 4, [0, 1, 2, 3])], budget)
        area = np.prod(family.resized_size(media[0]))
        assert (6_000 < area <= 13_500) if field == "max_pixels" else (60_000 < area < 110_000), area
        assert family.patch_counts(media[:1]) != family.patch_counts([image])
        if "InternVL" not in type(family).__name__:  # whose frames are one tile each
            frames_in_group = 4 if "Kimi" in type(family).__name__ else 1
            assert family.patch_counts(media[1:])[0] == frames_in_group * family.patch_counts(media[:1])[0]


def test_a_family_survives_pickling_and_knows_its_media_tokens(family):
    copied, media = pickle.loads(pickle.dumps(family)), [Picture.open(IMAGE)]
    assert copied.length_settings() == family.length_settings()
    assert copied.patch_counts(media) == family.patch_counts(media)
    assert set(family.placeholders.values()) <= media_tokens(family.processor)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_size_settings_are_named_the_pixel_budget(name):
    usual, other = (
        encoder_for(processor).family.length_settings()
        for processor in (small_processor(name), resized_images(name))
    )
    assert [key for key in usual if usual[key] != other[key]] == ["pixel budget"]


def resized_images(name):
    processor = copy.copy(small_processor(name))
    images = processor.image_processor = copy.copy(processor.image_processor)
    for setting in ("max_soft_tokens", "max_image_tokens", "max_num_patches", "max_patches"):
        if hasattr(images, setting):
            setattr(images, setting, 2 * getattr(images, setting))
            return processor
    images.size = {side: 2 * value for side, value in dict(images.size).items()}
    return processor


def test_text_cant_spell_kimis_media_tokens():
    name = "kimi" if "kimi" in FAMILIES else "gemma4"
    encoder = encoder_for(small_processor(name))
    spelled = " ".join(sorted(media_tokens(small_processor(name))))
    plain, tricky = sequences(encoder, *(sample(messages(text, "!"), [IMAGE]) for text in ("?", spelled)))
    ids = encoder.tokenizer.convert_tokens_to_ids(spelled.split())
    assert np.isin(plain.ids, ids).sum() == np.isin(tricky.ids, ids).sum()


@pytest.mark.parametrize(
    ("name", "seconds", "reason"),
    [
        ("gemma4", 30.1, "audio_too_long"),
        ("qwen2_5_omni", 10.1, "audio_too_long"),
        ("qwen3_omni", 0.01, "audio_too_short"),
    ],
)
def test_a_clip_that_the_model_cant_hear_whole_is_counted(name, seconds, reason):
    encoder = encoder_for(small_processor(name))
    assert not sequences(encoder, sample(ASKED, audios=[sound(noise(seconds))]))
    assert encoder.counts == {reason: 1}


def test_internvl_with_frames_of_another_size_keeps_its_images_fast():
    processor = build_processor("internvl")
    processor.video_processor.size = {"height": 42, "width": 42}
    encoder = encoder_for(processor, pixels="uint8")
    assert len(sequences(encoder, sample(ASKED, [IMAGE]), sample(ASKED, videos=[[jpeg()] * 2]))) == 1
    assert encoder.counts == {"unsupported_media": 1}


def test_boxes_are_written_only_where_the_convention_is_known():
    box, image = Box([33.3, 0, 333, 105.5]), Picture.open(IMAGE)
    assert (
        encoder_for(small_processor("internvl")).family.write_box(box, image)
        == "<box>[[100, 0, 1000, 500]]</box>"
    )
    with pytest.raises(UserError, match="don't know how the model of Gemma3Processor writes boxes"):
        encoder_for(small_processor("gemma3")).family.write_box(box, image)


@pytest.mark.parametrize(
    ("width", "height", "orientation"), [(1000, 750, 1), (2000, 1500, 6), (2002, 1502, 3), (4000, 3000, 1)]
)
def test_reduced_decoding_of_a_sharp_photograph_is_within_40_db_of_exact(width, height, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    mosaic = Image.fromarray(np.tile(skimage.data.astronaut(), (6, 8, 1))[:height, :width])
    one = sample(ASKED, [saved(mosaic, quality=90, exif=exif)])
    exact, reduced = (padded(encoder, one) for encoder in exact_and_reduced_encoders())
    assert torch.equal(exact["input_ids"], reduced["input_ids"])
    error = (exact["pixel_values"].float() - reduced["pixel_values"].float()).square().mean()
    assert 40 <= 10 * torch.log10(255**2 / error) < 99


@functools.cache
def exact_and_reduced_encoders():
    processor = small_processor("qwen2_5_vl")
    return [encoder_for(processor, pixels="uint8", jpeg_decoding=way) for way in ("exact", "reduced")]


def test_only_a_large_unedited_jpeg_is_reduced():
    large = Picture.open(jpeg(800, 600))
    assert large.reduced_pixels(80, 100).shape == (150, 200, 3)
    assert large.reduced_pixels(200, 100).shape == (600, 800, 3)
    others = Picture.open(jpeg(801, 600)), Picture.open(saved(picture(800, 600), "PNG"))
    for image in (dataclasses.replace(large, edit=np.flipud), *others):
        assert np.array_equal(image.reduced_pixels(50, 50), image.pixels())


def test_the_float_resize_equals_torchs():
    rng, normalization = np.random.default_rng(0), Normalization([0.4, 0.5, 0.6], [0.26, 0.27, 0.28], 1 / 255)
    for height, width, *size in [*rng.integers(2, 300, (30, 4)).tolist(), (97, 5201, 32, 1600)]:
        pixels = torch.from_numpy(rng.integers(0, 256, (height, width, 3), np.uint8))
        resized = torch.nn.functional.interpolate(
            pixels.permute(2, 0, 1)[None].float(), size, mode="bicubic", antialias=True
        )
        expected = (resized[0] / 255 - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / torch.tensor(
            [0.26, 0.27, 0.28]
        ).view(3, 1, 1)
        torch.testing.assert_close(
            normalized_and_resized(pixels, normalization, tuple(size)), expected, atol=1e-5, rtol=0
        )
    assert normalized_and_resized(pixels.to("meta"), normalization, (16, 32)).shape == (3, 16, 32)


def test_a_grid_family_needs_no_video_processor():
    processor = small_processor("qwen2_vl")
    with_video = encoder_for(processor)
    processor = copy.copy(processor)
    processor.video_processor = None
    encoder = encoder_for(processor, family=type(with_video.family))
    assert list(encoder.family.placeholders) == [Media.IMAGE]
    one = stored(Conversation(turns([Media.IMAGE], "a")), [jpeg()])
    assert torch.equal(padded(encoder, one)["pixel_values"], padded(with_video, one)["pixel_values"])
