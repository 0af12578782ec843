"""What each dataset of a blend may set for itself, and documents with media."""

import copy
import pickle

import pytest
import torch
import transformers
import yaml
from chat_models import family_tokenizer
from encoded import padded, sequences, stored, trained_texts, turns
from family_models import tiny_model
from family_processors import small_processor
from shards import jpeg, noise, opened, sound, write_dataset

from energon_chatml import ChatMLTaskEncoder, Conversation, Turn, build_data_loader
from energon_chatml.conversation import Media
from energon_chatml.errors import UserError


def write_tagged_blend(folder, parts, **tags_by_name):
    blend = [{"path": name, "weight": 1, "subflavors": tags} for name, tags in tags_by_name.items()]
    for name in tags_by_name:
        if not (folder / name).exists():
            write_dataset(folder / name, [parts] * 4)
    recipe = {
        "__module__": "megatron.energon",
        "__class__": "MetadatasetV2",
        "splits": {"train": {"blend": blend}},
    }
    (folder / "blend.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "blend.yaml"


def test_each_dataset_of_a_blend_gets_its_own_settings(tmp_path):
    chat = Conversation(
        turns([Media.IMAGE, Media.VIDEO, "Q"], "First", "Q", "Second"), video_timestamps=[[*range(0, 24, 3)]]
    )
    parts = {
        "json": chat.to_json(),
        "jpgs": pickle.dumps([jpeg(224, 224)]),
        "videos": pickle.dumps([[jpeg(64, 64)] * 8]),
    }
    own = {
        "max_pixels": "1e4",
        "max_frames": 4,
        "system": "Be brief.",
        "train_on": "last_turn",
        "template_kwargs": {"add_vision_id": True},
        "source": "a tag of the user's own",
    }
    encoder = ChatMLTaskEncoder(small_processor("qwen3_vl"), seq_length=512)

    def seen(**tags):
        path = write_tagged_blend(tmp_path, parts, plain={}, tagged=tags)
        found = {}
        for batch in build_data_loader(path, encoder, batch_size=1, num_workers=0, epochs=1):
            [sample] = batch.samples
            assert sample.trained_tokens == batch["loss_mask"].sum()
            found[sample.dataset] = (
                encoder.tokenizer.decode(batch["tokens"][0]),
                trained_texts(encoder.tokenizer, batch["labels"][0], batch["loss_mask"][0]),
                (batch["image_grid_thw"].tolist(), batch["video_grid_thw"][0, 0].item()),
            )
        return found["plain"], found["tagged"]

    (plain_text, *plain), (text, *tagged) = seen(**own)
    assert plain == [["First<|im_end|>", "Second<|im_end|>"], ([[1, 14, 14]], 4)]
    assert tagged == [["Second<|im_end|>"], ([[1, 6, 6]], 2)]
    for words in (
        "system\nBe brief.",
        "Picture 1: ",
        "<3.0 seconds>",
        "<18.0 seconds>",
    ):  # 0 and 6; 15 and 21
        assert words in text and words not in plain_text
    assert seen(**own | {"max_pixels": 30_000})[1][2][0] == [[1, 10, 10]]  # the cached lengths aren't used


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_frames": 3}, [0, 5, 10]),
        ({"max_frames": 1}, [0]),
        ({"max_fps": 0.5}, [0, 2, 4, 6, 8, 10]),
        ({"max_fps": 0.5, "max_frames": 2}, [0, 10]),
        ({"max_fps": 30, "max_frames": 99}, [n / 2 for n in range(21)]),
    ],
)
def test_thinned_frames_keep_their_own_times(limits, expected):
    encoder = ChatMLTaskEncoder(small_processor("qwen2_5_vl"), seq_length=512, **limits)
    frames = [jpeg(seed=n) for n in range(21)]
    [sequence] = sequences(encoder, stored(Conversation(turns([Media.VIDEO], "a")), videos=[frames]))
    assert sequence.media[0].timestamps_seconds == expected
    assert [frame.source for frame in sequence.media[0].frames] == [
        frames[int(2 * time)] for time in expected
    ]


def test_a_chat_keeps_its_own_system_prompt():
    encoder = ChatMLTaskEncoder(family_tokenizer("qwen2_5"), seq_length=512, system="Ours")
    [sequence] = sequences(encoder, stored(Conversation([Turn("system", ["Its own"]), *turns("q", "a")])))
    assert "Its own" in (text := encoder.tokenizer.decode(sequence.ids)) and "Ours" not in text


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"max_pixels": 1000}, "max_pixels is 1000, but a tokenizer alone can't size"),
        ({"max_pixels": -1}, "max_pixels is -1, but it must be a whole number above 0"),
        ({"max_frames": 4}, "max_frames is set, but this processor or layout takes no video"),
        ({"system": "Hi"}, "the chat template doesn't render a system turn"),
        ({"train_on": "last"}, "train_on is 'last', but it must be one of"),
        (
            {"template_kwargs": {"enable_thinking": False}},
            "'enable_thinking', which the chat template never reads",
        ),
    ],
)
def test_a_setting_that_cant_be_honoured_is_an_error(tmp_path, tags, message):
    path = write_tagged_blend(tmp_path, {"json": Conversation(turns("q", "a")).to_json()}, tagged=tags)
    with pytest.raises(UserError, match=message):
        build_data_loader(path, ChatMLTaskEncoder(family_tokenizer("gemma"), seq_length=99), batch_size=1)


def test_a_soundtrack_that_the_model_cant_hear_is_counted():
    encoder = ChatMLTaskEncoder(small_processor("qwen2_5_vl"), seq_length=512)
    chat = Conversation(turns([Media.VIDEO], "a"), soundtracks={0: 0})
    assert sequences(encoder, stored(chat, videos=[[jpeg()] * 2], audios=[sound(noise(1))]))
    assert encoder.counts == {"soundtrack_left_out": 1}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl", "gemma3"])
@pytest.mark.parametrize("seq_length", [47, 48, 49, 512])
def test_a_document_trains_all_its_text_once_and_never_parts_an_image(family, seq_length):
    encoder = ChatMLTaskEncoder(small_processor(family), seq_length=seq_length, layout="hf")
    texts = ["It begins. ", "one two " * 30, " <|im_end|> ends"]
    parts = [texts[0], Media.IMAGE, texts[1], Media.IMAGE, Media.IMAGE, Media.IMAGE, texts[2], Media.IMAGE]
    sample = stored(Conversation(document=parts), [jpeg(112, 112, n) for n in range(5)])
    found = sequences(encoder, sample)
    assert sum(len(one.media) for one in found) == 5 and max(len(one.ids) for one in found) <= seq_length
    targets = [token for one in found for token in one.ids[1:][one.trained[1:]]]
    whole = encoder.tokenizer.decode([*found[0].ids[:1], *targets]).removeprefix("<bos>")
    assert whole == "".join(texts) + encoder.tokenizer.eos_token
    assert not any(encoder.is_media(one.ids[[0, -1]]).any() for one in found)
    with torch.no_grad():  # the model raises if its tokens and its images don't match
        assert tiny_model(family)(**padded(encoder, sample)).loss.isfinite()


def without_template(family):
    processor = copy.deepcopy(small_processor(family))
    processor.chat_template = processor.tokenizer.chat_template = None
    return processor


def test_a_base_model_without_a_chat_template_takes_documents_with_images():
    processor, image = without_template("gemma3"), jpeg()
    encoder = ChatMLTaskEncoder(processor, seq_length=512, layout="hf", dummy_image=True)
    batch = padded(encoder, stored(Conversation(document=[Media.IMAGE, "A cat."]), [image]))
    text = f"{processor.boi_token}A cat.{processor.tokenizer.eos_token}"
    expected = processor(text=[text], images=[[opened(image)]], return_tensors="pt")
    assert processor.batch_decode(batch["input_ids"]) == processor.batch_decode(expected["input_ids"])
    assert torch.allclose(batch["pixel_values"], expected["pixel_values"], atol=1e-5)
    assert len(padded(encoder, stored(Conversation(text="No image.")))["pixel_values"]) == 1


def test_an_image_is_refused_where_only_a_missing_template_knows_the_tokens_around_it():
    encoder = ChatMLTaskEncoder(without_template("qwen2_5_vl"), seq_length=512)
    assert sequences(encoder, stored(Conversation(text="No image.")))
    with pytest.raises(UserError, match="has no chat template, and only that says which tokens stand around"):
        encoder.items_of(stored(Conversation(document=[Media.IMAGE, "A cat."]), [jpeg()]))


def test_tools_among_the_templates_variables_are_refused_rather_than_ignored():
    tokenizer, settings = family_tokenizer("qwen2_5"), {"template_kwargs": {"tools": [{"name": "f"}]}}
    with pytest.raises(UserError, match="template_kwargs has 'tools', which is set for each chat"):
        ChatMLTaskEncoder(tokenizer, seq_length=99, **settings)
    with pytest.raises(UserError, match="template_kwargs has 'tools', which is set for each chat"):
        ChatMLTaskEncoder(tokenizer, seq_length=99).length_settings(settings)


def test_a_variable_that_is_only_part_of_the_templates_own_is_not_ignored(caplog):
    tokenizer = family_tokenizer("qwen3")
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=99, template_kwargs={"enable_thinking": False})
    assert not caplog.text
    with pytest.raises(UserError, match="'thinking', which the chat template never reads"):
        encoder.length_settings({"template_kwargs": {"thinking": False}})
    encoder.replace(template_kwargs={"thinking": False})
    assert "'thinking', which the chat template never reads" in caplog.text


def test_a_documents_pixels_match_its_tokens_where_several_images_get_fewer_tiles():
    tokenizer = family_tokenizer("qwen2_5_vl")
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(),
        num_image_tokens=729,
        chat_template=tokenizer.chat_template.replace(
            "<|vision_start|><|image_pad|><|vision_end|>", "<image>"
        ),
    )
    image = jpeg(400, 500)
    document = Conversation(document=["a", Media.IMAGE, "b", Media.IMAGE, "c"])
    batch = padded(ChatMLTaskEncoder(processor, seq_length=8192, layout="hf"), stored(document, [image] * 2))
    alone = processor(text=["<image>"], images=[[opened(image)]], return_tensors="pt")
    is_image = [(one["input_ids"] == processor.image_token_id).sum() for one in (batch, alone)]
    assert is_image[0] == 2 * is_image[1]
    for name in alone.keys() - {"input_ids", "attention_mask"}:
        assert torch.equal(batch[name], torch.cat([torch.as_tensor(alone[name])] * 2)), name
