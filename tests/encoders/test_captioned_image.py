import pytest
import torch
import transformers
from resuming import assert_resumes_exactly
from shards import chat, energon_config, jpeg, opened, write_blend, write_dataset

from energon_chatml import CaptionedImageTaskEncoder, build_data_loader
from energon_chatml.errors import UserError

TOKENIZER = "google-bert/bert-base-uncased"
IMAGES = [
    jpeg(*size, seed) for seed, size in enumerate([(500, 375), (333, 501), (224, 224), (60, 41), (1025, 683)])
]
CAPTIONS = ["A cat", "A very long caption " * 9, "", "Two [SEP] dogs", "A bird"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    samples = [
        {"jpg": image, "json": {"id": f"p{n}", "caption": CAPTIONS[n]}} for n, image in enumerate(IMAGES)
    ]
    return write_dataset(tmp_path_factory.mktemp("captioned") / "pairs", samples, "captioned_image")


@pytest.mark.parametrize(
    ("name", "is_tuned"),
    [
        ("CLIPImageProcessor", True),
        ("CLIPImageProcessorPil", True),
        ("SiglipImageProcessor", True),
        ("ViTImageProcessor", True),
        ("ConvNextImageProcessor", False),
        ("Siglip2ImageProcessor", False),
    ],
)
def test_pixels_match_the_processor(pairs, name, is_tuned):
    # Older releases call the Pillow one "slow", and give it the plain name.
    processor = (getattr(transformers, name, None) or getattr(transformers, name.removesuffix("Pil")))()
    expected = processor(images=[opened(data) for data in IMAGES], return_tensors="pt")
    for pixels in ("float32", "uint8") if is_tuned else ("float32",):
        encoder = CaptionedImageTaskEncoder(TOKENIZER, processor, caption_max_len=16, pixels=pixels)
        [batch] = build_data_loader(pairs, encoder, batch_size=8, split="val", num_workers=0)
        assert batch["pixel_values"].dtype == getattr(torch, pixels)
        for key, value in expected.items():
            torch.testing.assert_close(encoder.to_device(batch, "cpu")[key], value, atol=1e-5, rtol=0)
    if not is_tuned:
        with pytest.raises(UserError, match="uint8"):
            CaptionedImageTaskEncoder(TOKENIZER, processor, caption_max_len=16, pixels="uint8")


@pytest.fixture
def encoder():
    return CaptionedImageTaskEncoder(TOKENIZER, transformers.CLIPImageProcessor(), caption_max_len=16)


def test_captions_are_truncated_padded_and_stay_text(pairs, encoder):
    first, last = build_data_loader(pairs, encoder, batch_size=4, split="val", num_workers=1)
    assert (first["ids"], last["ids"]) == (["p0", "p1", "p2", "p3"], ["p4"])
    assert first["attention_mask"].sum(dim=1).tolist() == [4, 16, 2, 7]
    assert (first["input_ids"] == encoder.tokenizer.sep_token_id).sum(dim=1).tolist() == [1] * 4
    assert last["input_ids"].tolist() == [encoder.tokenizer("A bird").input_ids]
    assert encoder.counts == {"truncated": 1}


def test_an_image_only_corpus_gives_pixels_and_ids_on_every_rank(tmp_path):
    write_dataset(tmp_path, [{"jpg": image} for image in IMAGES], "captioned_image")
    encoder = CaptionedImageTaskEncoder(None, transformers.CLIPImageProcessor(), caption_max_len=16)
    settings = {"batch_size": 2, "one_pass": True, "num_workers": 0, "world_size": 2}
    batches = [
        batch for rank in (0, 1) for batch in build_data_loader(tmp_path, encoder, rank=rank, **settings)
    ]
    assert [(list(batch), len(batch["pixel_values"])) for batch in batches] == [
        (["pixel_values", "ids"], n) for n in (2, 1, 2, 0)
    ]
    assert sorted(one for batch in batches for one in batch["ids"]) == [f"{n:06}" for n in range(5)]


def test_other_samples_in_a_blend_are_kept_apart_or_counted(pairs, encoder):
    write_dataset(pairs.parent / "lone", [{"jpg": IMAGES[0]}], "captioned_image")
    write_dataset(pairs.parent / "chats", [chat("Hi", "Ho")])
    blend = write_blend(pairs.parent / "blend.yaml", lone=1, pairs=1, chats=1)
    batches = build_data_loader(blend, encoder, batch_size=8, split="val", num_workers=0)
    assert sorted((len(batch["ids"]), "input_ids" in batch) for batch in batches) == [(1, False), (5, True)]
    assert encoder.counts["wrong_sample_type"] == 1


def test_resuming_is_exact(pairs, encoder):
    assert_resumes_exactly(
        lambda: build_data_loader(pairs, encoder, batch_size=2, shuffle_buffer_size=3), steps=5
    )


def test_bad_samples_of_energons_own_type_are_counted_skips(tmp_path, encoder):
    samples = [{"jpg": IMAGES[3], "json": caption} for caption in ({"c": "Fine"}, {}, {"c": ["a", "list"]})]
    write_dataset(tmp_path, samples, energon_config("CaptioningSample", image="jpg", caption="json[c]"))
    [batch] = build_data_loader(tmp_path, encoder, batch_size=4, split="val", num_workers=0)
    assert (batch["ids"], encoder.counts) == (["000000"], {"missing_part": 1, "malformed_row": 1})
