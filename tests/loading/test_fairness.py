"""The mix of data that training really gets, on sorted and skewed datasets."""

import itertools
import multiprocessing
from collections import Counter

import numpy as np
import pytest
import transformers
from chat_models import qwen_processor
from planned import planned_rows, rows_of, seen, text_encoder, write_chats, write_recipe
from shards import chat, jpeg, write_blend, write_dataset

from energon_chatml import CaptionedImageTaskEncoder, ChatMLTaskEncoder, CostModel, build_data_loader
from energon_chatml.errors import UserError


def test_short_and_long_rows_are_seen_equally_often(short_then_long):
    loader = build_data_loader(short_then_long, text_encoder(2048), batch_size=2, pack=True, epochs=2)
    steps = loader.steps
    batches = list(loader)
    assert len(batches) == len(loader) == steps
    assert set(seen(batches).values()) == {2} and len(seen(batches)) == 1200


def test_long_rows_on_many_ranks_are_full(tmp_path):
    write_chats(tmp_path, np.random.default_rng(0).integers(150, 190, 20_000))
    settings = {"batch_size": 1, "pack": True, "world_size": 64}
    for rank in (0, 63):
        loader = build_data_loader(tmp_path, text_encoder(131_072), rank=rank, **settings)
        batch = next(iter(loader))
        assert (batch["tokens"] != 151643).float().mean() > 0.995
        loader.close()
    assert sum(sample.tokens for row in loader.plan.step(0) for sample in row) > 0.995 * 64 * 131_072


def test_a_member_of_three_rows_serves_any_ranks_and_workers(tmp_path):
    write_chats(tmp_path / "large", range(1, 201))
    write_chats(tmp_path / "tiny", [1, 2, 3])
    blend, counts = write_blend(tmp_path / "blend.yaml", large=3, tiny=1), Counter()
    for rank in range(4):
        before = len(multiprocessing.active_children())
        loader = build_data_loader(
            blend, text_encoder(), batch_size=2, rank=rank, world_size=4, num_workers=8 * (rank == 0)
        )
        counts += seen(itertools.islice(loader, 30))
        assert len(multiprocessing.active_children()) - before == loader.num_workers
        loader.close()
    assert [counts["tiny", f"{key:06}"] for key in range(3)] == [20, 20, 20]
    assert [count for (name, _), count in counts.items() if name == "large"] == [1] * 180


def test_sorted_classes_are_mixed_in_every_batch(tmp_path):
    photo = jpeg(32, 32)
    write_dataset(tmp_path, [{"jpg": photo}] * 2000, "captioned_image", shard_size=200)
    processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8}
    )
    loader = build_data_loader(
        tmp_path, CaptionedImageTaskEncoder(None, processor, caption_max_len=8), batch_size=128, num_workers=8
    )
    assert [len({int(key) // 200 for key in batch["ids"]}) for batch in itertools.islice(loader, 8)] == [
        10
    ] * 8


def test_a_books_pieces_are_spread_and_each_token_is_trained_once(tmp_path):
    books = [" ".join(f"{book} {page}" for page in range(700)) for book in range(8)]
    write_dataset(tmp_path, [{"json": {"text": book}} for book in books])
    encoder = text_encoder(64)
    batches = list(build_data_loader(tmp_path, encoder, batch_size=1, epochs=1, num_workers=0))
    keys = [batch.sample_keys[0] for batch in batches]
    assert np.mean([one == other for one, other in itertools.pairwise(keys)]) < 0.2
    trained = Counter(
        token for batch in batches for token in batch["labels"][batch["loss_mask"] == 1].tolist()
    )
    expected = ([*encoder.tokenizer(book).input_ids[1:], encoder.tokenizer.eos_token_id] for book in books)
    assert trained == Counter(itertools.chain(*expected))


def test_repetitions_and_subsets_are_exact(tmp_path):
    for name in ("twice", "part", "half"):
        write_chats(tmp_path / name, range(1, 41), shard_size=15)
    members = [
        {"path": "twice", "repetitions": 2},
        {"path": "part", "subset": {"range": ["25%", "75%"]}},
        {"path": "half", "repetitions": 0.5},
    ]
    recipe = write_recipe(tmp_path / "blend.yaml", blend_epochized=members)
    counts = seen(build_data_loader(recipe, text_encoder(), batch_size=3, pack=True, epochs=1, num_workers=0))
    assert Counter((name, count) for (name, _), count in counts.items()) == {
        ("twice", 2): 40,
        ("part", 1): 20,
        ("half", 1): 20,
    }
    assert sorted(int(key) for name, key in counts if name == "part") == list(range(10, 30))
    loader = build_data_loader([(recipe, 3), (tmp_path / "half", 1)], text_encoder(), batch_size=1600)
    drawn = Counter(sample.dataset for [sample] in loader.plan.step(0))
    assert drawn == pytest.approx({"twice": 800, "part": 200, "half": 600}, abs=2)


@pytest.mark.parametrize("blend_by", ["samples", "tokens", "trained_tokens"])
def test_weights_count_what_was_asked(tmp_path, blend_by):
    write_chats(tmp_path / "a/data", [2, 5, 9] * 10)
    write_chats(tmp_path / "b/data", [100, 200])
    sources = [(tmp_path / "a/data", 1), (tmp_path / "b/data", 3)]
    loader = build_data_loader(sources, text_encoder(), batch_size=500, pack=True, blend_by=blend_by)
    amounts = Counter()
    for sample in itertools.chain(*loader.plan.step(3)):
        amounts[sample.dataset] += getattr(sample, blend_by, 1)
    assert amounts["a/data"] / amounts.total() == pytest.approx(0.25, abs=0.01)


def test_ranks_share_each_step_by_cost_and_know_its_trained_tokens(tmp_path):
    rng = np.random.default_rng(0)
    photos = [jpeg(side, side) for side in (56, 140, 280, 420)]
    samples = [
        chat("Look", " word" * int(rng.integers(1, 150)), images=[photos[number % 4]] * (number % 3 == 0))
        for number in range(300)
    ]
    write_dataset(tmp_path, samples)
    encoder, model = ChatMLTaskEncoder(qwen_processor(), seq_length=512), CostModel(1.7e9, 28, 2048)
    settings = {
        "batch_size": 2,
        "global_batch_size": 16,
        "pack": True,
        "num_workers": 0,
        "world_size": 4,
        "epochs": 1,
    }
    loaders = [build_data_loader(tmp_path, encoder, rank=rank, cost=model, **settings) for rank in range(4)]
    by_rank = [list(loader) for loader in loaders]
    assert {len(batches) for batches in by_rank} == {2 * loaders[0].steps} and len(
        seen(itertools.chain(*by_rank))
    ) == 300
    loads = []
    for step in range(loaders[0].steps):
        hands = [batches[2 * step : 2 * step + 2] for batches in by_rank]
        batches = list(itertools.chain(*hands))
        assert sorted(row for batch in batches for row in rows_of(batch) if row) == planned_rows(
            loaders[0], step
        )
        assert {batch.step_trained_tokens for batch in batches} == {
            sum(int(batch["loss_mask"].sum()) for batch in batches)
        }
        loads.append(
            [sum(len(batch["pixel_values"]) * 0.41 + 1.7 * 1024 for batch in hand) for hand in hands]
        )
    assert np.mean(loads[:-1]) / np.max(loads[:-1], axis=1).mean() > 0.98


def test_a_sample_that_fails_to_decode_moves_no_other(tmp_path):
    photo = jpeg(150, 120)
    for name, image in (("whole/data", photo), ("cut/data", photo[:-300])):
        write_dataset(
            tmp_path / name,
            [chat("?", " word" * n, images=[image if n == 7 else photo]) for n in range(1, 30)],
        )
    encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=256)
    whole, cut = (
        [
            row
            for batch in build_data_loader(tmp_path / name, encoder, batch_size=2, pack=True, epochs=1)
            for row in rows_of(batch)
        ]
        for name in ("whole/data", "cut/data")
    )
    assert cut == [[key for key in row if key != "000006"] for row in whole] != whole
    assert encoder.counts == {"damaged_image": 1}


def test_planning_stops_when_much_is_unusable_unless_that_was_asked_for(tmp_path):
    write_chats(tmp_path / "data", [5] * 200 + [300] * 21)
    with pytest.raises(
        UserError, match=r"(?s)data: 21 of 221 samples .*21 too_long.*key 000200.*max_unusable"
    ):
        build_data_loader(tmp_path / "data", text_encoder(), batch_size=1)
    assert len(build_data_loader(tmp_path / "data", text_encoder(), batch_size=1, max_unusable=0.1)) == 200
    assert len(build_data_loader(tmp_path / "data", text_encoder(on_overflow="skip"), batch_size=1)) == 200
    write_chats(tmp_path / "few", [5] * 10 + [300] * 20)
    assert len(build_data_loader(tmp_path / "few", text_encoder(), batch_size=1)) == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_batch_size": 6, "rank": 0, "world_size": 2}, "must be a multiple of 4"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"start_row": -1}, "start_row is -1"),
        ({"blend_by": "words"}, "blend_by is 'words'"),
    ],
)
def test_wrong_settings_are_named(short_then_long, settings, message):
    with pytest.raises(UserError, match=message):
        build_data_loader(short_then_long, text_encoder(2048), batch_size=2, **settings)
