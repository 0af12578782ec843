import itertools
import pickle

import numpy as np
import pytest
import torch
from chat_models import family_tokenizer
from encoded import padded, sequences, stored, trained_texts, turns
from family_processors import small_processor
from megatron import energon
from PIL import Image
from resuming import assert_resumes_exactly, same
from shards import saved, write_dataset

from energon_chatml import ChatMLTaskEncoder, Conversation, DataError, Layout, build_data_loader
from energon_chatml.conversation import Media
from energon_chatml.encoders.batches import Batch
from energon_chatml.errors import UserError


def bright_on_the_left(seed):
    """Noisy, so that the file is large enough to leave stock Energon's packing buffer."""
    pixels = np.random.default_rng(seed).integers(0, 100, (300 + 20 * (seed % 5), 600, 3), np.uint8)
    pixels[:, :300] += 150
    return saved(Image.fromarray(pixels), quality=95)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    chats = [Conversation(turns([Media.IMAGE, "Which side?"], "left"), meta={"score": n}) for n in range(16)]
    samples = [
        {"json": chat.to_json(), "jpgs": pickle.dumps([bright_on_the_left(n)])}
        for n, chat in enumerate(chats)
    ]
    assert len(samples[0]["jpgs"]) > 100_000
    return write_dataset(tmp_path_factory.mktemp("own") / "photos", samples)


def flip(example, rng):
    example.conversation.turns[0].parts.append(" Look." * rng.integers(10))
    if rng.random() < 0.5:
        example.media[0] = example.media[0].pixels()[:, ::-1]
        example.conversation.turns[1].parts = ["right"]
    return example


def darken(pixels, rng):
    return (pixels * rng.uniform(0.5, 1)).astype(np.uint8)


def new_encoder(**options):
    steps = {"transforms": [flip], "augment": darken} | options
    return ChatMLTaskEncoder(small_processor("qwen2_5_vl"), seq_length=400, pixels="uint8", **steps)


def sides_and_brightness(encoder, batch):
    """For each sample: its answer, the side on which its image is bright, and how bright that is."""
    answers = trained_texts(encoder.tokenizer, batch["labels"].flatten(), batch["loss_mask"].flatten())
    grids = batch["image_grid_thw"]
    for answer, patches in zip(answers, batch["pixel_values"].split(grids.prod(1).tolist()), strict=True):
        first, last = patches[0].float().mean(), patches[-1].float().mean()
        yield answer.removesuffix("<|im_end|>"), "left" if first > last else "right", float(max(first, last))


def test_random_steps_give_the_same_batches_after_a_resume(photos):
    encoder = new_encoder()
    assert_resumes_exactly(
        lambda: build_data_loader(photos, encoder, batch_size=1, pack=True, num_workers=0), 7
    )
    loader = build_data_loader(photos, encoder, batch_size=1, pack=True, num_workers=0)
    list(itertools.islice(loader, 3))
    resumed = build_data_loader(photos, new_encoder(), batch_size=1, pack=True, num_workers=2)
    resumed.restore_state_rank(loader.save_state_rank())
    assert same(list(itertools.islice(resumed, 6)), list(itertools.islice(loader, 6)))
    resumed.close()


def test_a_transform_draws_the_same_in_each_epoch_and_an_augmentation_anew(photos):
    encoder, seen = new_encoder(), {}
    for batch in build_data_loader(photos, encoder, batch_size=2, pack=True, epochs=2, num_workers=0):
        for key, found in zip(batch.sample_keys, sides_and_brightness(encoder, batch), strict=True):
            seen.setdefault(key, []).append(found)
    assert len(seen) == 16 and {first[0] for first, _ in seen.values()} == {"left", "right"}
    for first, second in seen.values():
        assert first[0] == first[1] == second[0] == second[1] and first[2] != second[2]
    validation = build_data_loader(photos, encoder, split="val", batch_size=4, num_workers=0)
    assert all(found[2] > 190 for batch in validation for found in sides_and_brightness(encoder, batch))


def test_under_stock_energon_too(photos):
    encoder = new_encoder()

    def new_loader():
        config = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
        settings = {"shuffle_buffer_size": 4, "max_samples_per_sequence": 4, "packing_buffer_size": 6}
        dataset = energon.get_train_dataset(
            photos, worker_config=config, task_encoder=encoder, batch_size=1, **settings
        )
        return energon.get_savable_loader(dataset)

    loader = new_loader()
    batches = iter(loader)
    next(batches)
    state, expected = loader.save_state_rank(), list(itertools.islice(batches, 5))
    assert all(
        answer == side for batch in expected for answer, side, _ in sides_and_brightness(encoder, batch)
    )
    resumed = new_loader()
    resumed.restore_state_rank(state)
    assert same(list(itertools.islice(resumed, 5)), expected)


def test_a_filter_is_counted_never_stops_the_run_and_is_part_of_the_cache_and_the_state(photos):
    def loader_of(least):
        def good_enough(example, rng):
            return example if example.dataset == "photos" and example.meta["score"] >= least else None

        encoder = new_encoder(transforms=[good_enough])
        return build_data_loader(photos, encoder, batch_size=1, epochs=1, num_workers=0)

    assert [len(loader_of(least)) for least in (14, 3, 14)] == [2, 13, 2]
    with pytest.raises(UserError, match="the transforms changed"):
        loader_of(3).restore_state_rank(loader_of(14).save_state_rank())


def test_all_frames_of_a_video_get_the_same_augmentation():
    encoder = new_encoder(transforms=[], augment=lambda pixels, rng: np.full_like(pixels, rng.integers(256)))
    frames = [np.zeros((56, 56, 3), np.uint8)] * 4
    [item] = encoder.items_of(stored(Conversation(turns([Media.VIDEO] * 2, "a")), videos=[frames] * 2))
    first, second = encoder.collate([[encoder.decode(item, 1)]], packed=False)["pixel_values_videos"].chunk(2)
    assert len(first.unique()) == len(second.unique()) == 1 and not torch.equal(first, second)


def lose_image(example, rng):
    example.media.clear()
    return example


def misname_role(example, rng):
    example.conversation.turns[0].role = "human"
    return example


def refuse(example, rng):
    raise DataError("too_rude", "it is rude.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [lambda example, rng: True]}, "returned a bool. It must return an Example"),
        (
            {"transforms": [lambda example, rng: example.meta["nothing"]]},
            r"key key: <lambda> raised KeyError\('nothing'\)",
        ),
        ({"transforms": [lose_image]}, r"has places for \['image'\] but example.media holds \[\]"),
        ({"transforms": [misname_role]}, "Its role must be one of system, user"),
        ({"transforms": flip}, "it must be a list of functions"),
        ({"augment": lambda pixels, rng: pixels[1:]}, "augment returned 600×299 for an image of 600×300"),
    ],
)
def test_a_faulty_step_ends_the_run_with_a_message(options, message):
    with pytest.raises(UserError, match=message):
        encoder = new_encoder(**options)
        sample = stored(Conversation(turns([Media.IMAGE], "a")), [bright_on_the_left(0)])
        encoder.decoded(encoder.items_of(sample)[0], seed=1)


def test_a_transform_may_skip_a_sample_under_a_reason_of_its_own():
    encoder = new_encoder(transforms=[refuse])
    assert not sequences(encoder, stored(Conversation(turns("q", "a")))) and encoder.counts == {"too_rude": 1}


def test_a_layout_and_a_family_of_ones_own():
    class Plain(Layout):
        name, carries_weights = "plain", True

        def batch(self, rows, packed):
            return Batch(x=rows.inputs, y=rows.targets, w=rows.loss_mask(), **rows.media(keep_empty=False))

    class Named(type(new_encoder().family)):
        def write_ref(self, name):
            return name.upper()

    encoder = new_encoder(transforms=[], layout=Plain(), family=Named)
    chat = Conversation(turns([Media.IMAGE], "<ref-object>"))
    chat.turns[1].refs = ["cup"]
    batch = padded(encoder, stored(chat, [bright_on_the_left(0)]))
    assert trained_texts(encoder.tokenizer, batch["y"][0], batch["w"][0]) == ["CUP<|im_end|>"]
    assert len(batch["pixel_values"])


@pytest.mark.parametrize(
    "name",
    ["encode_sample", "measure", "transforms", "augment", "seq_length", "max_pixels", "tokenizer", "seq_len"],
)
def test_what_would_be_ignored_is_refused(name):
    tokenizer = family_tokenizer("qwen2_5")
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=99)
    with pytest.raises(
        UserError, match="own-steps.md" if name in ("encode_sample", "measure") else "no effect"
    ):
        setattr(encoder, name, print)
    if name not in ("tokenizer", "seq_len"):
        with pytest.raises(UserError, match=f"Mine .* {name}, which would (never be called|be ignored)"):
            type("Mine", (ChatMLTaskEncoder,), {name: lambda self, sample: sample})(tokenizer, seq_length=99)


def test_a_subclass_keeps_its_own_attributes_through_replace_and_pickling():
    encoder = Remembering(family_tokenizer("qwen3"))
    changed = pickle.loads(pickle.dumps(encoder.replace(seq_length=64, layout="bridge")))
    assert (changed.seen, changed.capacity, encoder.capacity) == ([], 64, 99)
    assert padded(changed, stored(Conversation(turns("q", "a"))))["input_ids"].shape == (1, 64)


class Remembering(ChatMLTaskEncoder):
    def __init__(self, tokenizer):
        super().__init__(tokenizer, seq_length=99)
        self.seen, self.processor, self.seq_length = [], tokenizer, 99


def test_an_option_set_before_the_encoder_is_built_is_refused_too():
    class Early(ChatMLTaskEncoder):
        def __init__(self, tokenizer):
            self.transforms = [flip]
            super().__init__(tokenizer, seq_length=99)

    with pytest.raises(UserError, match="Setting transforms as an attribute"):
        Early(family_tokenizer("qwen3"))


def labelling_encoder(label, task):
    def set_label(example, rng):
        example.conversation.label = label
        return example

    return ChatMLTaskEncoder(family_tokenizer("qwen2_5"), seq_length=256, task=task, transforms=[set_label])


@pytest.mark.parametrize("label", [0, np.False_])
def test_a_bad_label_from_a_transform_is_bad_whatever_its_type(label):
    sample = stored(Conversation(turns("q", "a")))
    assert sequences(labelling_encoder(label, "unpaired"), sample)[0].label is False
    assert not sequences(labelling_encoder(label, "sft"), sample)


@pytest.mark.parametrize("label", ["bad", -1, 0.2])
def test_a_label_that_is_neither_good_nor_bad_is_refused(label):
    with pytest.raises(UserError, match="must be True for a good answer"):
        labelling_encoder(label, "unpaired").items_of(stored(Conversation(turns("q", "a"))))
