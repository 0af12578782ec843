"""Going on from a saved position, on the same cluster or on another."""

import datetime
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from chat_models import qwen_chat_tokenizer, qwen_processor
from planned import planned_rows, rows_of, seen, text_encoder, write_chats
from resuming import same
from shards import chat, jpeg, write_blend, write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml._energon.names import IS_ENERGON_8
from energon_chatml.errors import UserError

STORED = Path(__file__).parents[1]
WORDS = [number * 37 % 150 + 1 for number in range(400)]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("resuming") / "chats", WORDS, shard_size=90)


def train_as_rank(rank, world_size, chats, folder, name, batch_size, state):
    """Writes down each step's rows. The first job saves after 5 steps, and is killed during the 8th."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, timeout = f"file://{folder}/{name}.store", datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size, timeout=timeout)
    settings = {"global_batch_size": 12, "epochs": 2, "pack": True, "num_workers": world_size % 3}
    loader = build_data_loader(
        chats, text_encoder(), batch_size=batch_size, group=dist.group.WORLD, **settings
    )
    if state:
        loader.restore_state_rank(torch.load(state, weights_only=True))
    batches = iter(loader)
    for step in range(5 if state else 0, loader.steps):
        own = [
            row
            for batch in itertools.islice(batches, 12 // world_size // batch_size)
            for row in rows_of(batch)
        ]
        gathered = [None] * world_size
        dist.all_gather_object(gathered, (own, loader.save_state_rank()))
        assert all(saved == gathered[0][1] for _, saved in gathered)
        if rank == 0:
            with open(folder / name, "a") as log:
                print(json.dumps(sorted(row for rows, _ in gathered for row in rows if row)), file=log)
            if step == 4:
                torch.save(loader.save_state_rank(), folder / "state.pt")
        if step == 7 and not state:
            dist.barrier()
            signal.pause()
    assert next(batches, None) is None


def test_saved_on_four_ranks_and_killed_then_finished_on_three_and_on_one(chats, tmp_path):
    def start(name, world_size, batch_size, state=None):
        arguments = world_size, chats, tmp_path, name, batch_size, state
        return torch.multiprocessing.start_processes(
            train_as_rank, arguments, world_size, join=False, start_method="fork"
        )

    def steps_of(name):
        return [
            json.loads(line) for line in (tmp_path / name).read_text().splitlines(True) if line.endswith("\n")
        ]

    text_encoder()
    (tmp_path / "four").touch()
    first = start("four", 4, 1)
    while len(steps_of("four")) < 8:
        first.join(0.1)
    for process in first.processes:
        os.kill(process.pid, signal.SIGKILL)
    for name, world_size, batch_size in (("three", 3, 2), ("one", 1, 4)):
        job = start(name, world_size, batch_size, tmp_path / "state.pt")
        while not job.join():
            pass
    whole = build_data_loader(chats, text_encoder(), batch_size=12, epochs=2, pack=True)
    expected = [planned_rows(whole, step) for step in range(whole.steps)]
    assert steps_of("four") == expected[:8] and steps_of("three") == steps_of("one") == expected[5:]
    assert (tmp_path / "state.pt").stat().st_size < 4000


def test_the_global_batch_size_may_change_and_start_row_needs_no_state(chats):
    def loader(batch_size, **settings):
        return build_data_loader(
            chats, text_encoder(), batch_size=batch_size, pack=True, epochs=1, num_workers=0, **settings
        )

    first = loader(1, global_batch_size=7)
    begun = list(itertools.islice(first, 21))
    resumed = loader(5)
    resumed.restore_state_rank(first.save_state_rank())
    rest = list(resumed)
    assert list(seen(begun + rest).values()) == [1] * len(WORDS)
    assert same(list(loader(5, start_row=21)), rest)
    assert sorted(rows_of(rest[0])) == planned_rows(resumed, 4)


def test_inside_a_step_only_the_same_shape_restores(chats):
    def loader(**settings):
        shape = {"batch_size": 2, "global_batch_size": 12, "rank": 1, "world_size": 2, "num_workers": 0}
        return build_data_loader(chats, text_encoder(), pack=True, **shape | settings)

    first, resumed = loader(), loader(num_workers=2)
    list(itertools.islice(first, 4))
    resumed.restore_state_rank(state := first.save_state_rank())
    assert same(list(itertools.islice(resumed, 5)), list(itertools.islice(first, 5)))
    with pytest.raises(UserError, match=r"saved inside a step, with .*'world_size': 2"):
        loader(world_size=3).restore_state_rank(state)


def test_a_run_may_be_lengthened_until_it_has_ended(chats):
    def loader(**settings):
        return build_data_loader(chats, text_encoder(), batch_size=8, pack=True, num_workers=0, **settings)

    short, longer = loader(epochs=1), loader(epochs=2)
    begun = list(itertools.islice(short, 3))
    longer.restore_state_rank(short.save_state_rank())
    assert set(seen([*begun, *longer]).values()) == {2}
    list(short)
    with pytest.raises(UserError, match="first_epoch=1"):
        longer.restore_state_rank(short.save_state_rank())
    longer.restore_state_global(longer.save_state_global(0))
    assert list(longer) == []


def test_epochs_cannot_change_where_the_rows_depend_on_them(chats):
    for settings in ({"global_batch_size": 4}, {"group_by_cost": True}):
        short, longer = (
            build_data_loader(chats, text_encoder(), batch_size=2, epochs=epochs, num_workers=0, **settings)
            for epochs in (1, 2)
        )
        next(iter(short))
        with pytest.raises(UserError, match="saved with epochs=1, and now epochs=2"):
            longer.restore_state_rank(short.save_state_rank())


def test_numpy_integers_give_a_plain_state_and_counted_epochs_follow_each_other(chats):
    settings = {
        name: np.int64(value)
        for name, value in {"batch_size": 50, "seed": -3, "epochs": 1, "num_workers": 0}.items()
    }
    loader = build_data_loader(chats, text_encoder(), **settings)
    assert [len(seen(itertools.islice(loader, len(loader)))) for _ in range(2)] == [len(WORDS)] * 2
    loader.restore_state_rank(json.loads(json.dumps(loader.save_state_rank())))


def test_two_passes_do_not_disturb_each_other(chats):
    loader = build_data_loader(chats, text_encoder(), batch_size=50, split="val", num_workers=0)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert same(list(first), list(second)) and list(seen(first).values()) == [1] * len(WORDS)


def test_what_changed_is_named(tmp_path):
    def write(folder, answer="A photo"):
        return write_dataset(tmp_path / folder, [chat("?", answer, images=[jpeg(200, 160)])] * 5)

    def loader(path=write("first/data"), processor=None, seq_length=256, **settings):  # noqa: B008
        encoder = ChatMLTaskEncoder(processor or qwen_processor(), seq_length=seq_length)
        return build_data_loader(path, encoder, batch_size=1, pack=True, **settings)

    state = loader().save_state_rank()
    loader(shutil.copytree(tmp_path / "first/data", tmp_path / "moved/renamed")).restore_state_rank(state)
    other_tokenizer = qwen_processor()
    other_tokenizer.tokenizer = qwen_chat_tokenizer.__wrapped__("qwen2_5_vl")
    other_tokenizer.tokenizer.add_tokens(["photo"])
    write("other")
    for changed, message in (
        (loader(write("edited/data", "A house")), "the content of the dataset data changed"),
        (loader(seed=1), "seed was 0, and is now 1"),
        (loader(seq_length=512), "seq_length was 256, and is now 512"),
        (loader(processor=other_tokenizer), "the tokenizer changed"),
        (loader(processor=qwen_processor(shortest_edge=784, longest_edge=7840)), "pixel budget"),
        (
            loader(write_blend(tmp_path / "blend.yaml", **{"first/data": 1, "other": 1})),
            "number of datasets was 1",
        ),
    ):
        with pytest.raises(UserError, match=message):
            changed.restore_state_rank(state)


@pytest.fixture
def stored_data(tmp_path):
    return write_dataset(
        tmp_path, [chat("Hi", "word " * (number % 23)) for number in range(200)], shard_size=60
    )


def test_a_stored_checkpoint_in_format_1_resumes(stored_data):
    def loader(**settings):
        encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=192)
        return build_data_loader(
            stored_data, encoder, **{"batch_size": 1, "pack": True, "packing_buffer_size": 20} | settings
        )

    stored, first = torch.load(STORED / "format1/loader.pt", weights_only=True), loader()
    if IS_ENERGON_8:
        with pytest.raises(UserError, match='pip install "megatron-energon<8"'):
            first.restore_state_rank(stored["state"])
        return
    (stored_data / ".nv-meta/energon_chatml.json").write_text('{"interleaved": true}')
    first.restore_state_rank(stored["state"])
    keys = [batch.sample_keys for batch in itertools.islice(first, 5)]
    second = loader()
    second.restore_state_rank(first.save_state_rank())
    keys += [batch.sample_keys for batch in itertools.islice(second, 7)]
    assert keys == stored["next_keys"]
    with pytest.raises(UserError, match="batch_size=1, but now batch_size=2"):
        loader(batch_size=2).restore_state_rank(stored["state"])
    first.close()
    second.close()


@pytest.mark.skipif(IS_ENERGON_8, reason="only Energon 7 reads the positions of format 1")
def test_a_pass_saved_in_format_1_goes_on(stored_data):
    settings = {
        "world_size": 3,
        "num_workers": 0,
        "batch_size": 33,
        "packing_buffer_size": None,
        "one_pass": True,
    }
    rest = []
    for rank in range(3):
        loader = build_data_loader(
            stored_data, text_encoder(), batch_size=33, split="val", rank=rank, world_size=3
        )
        loader.restore_state_rank({"format": 1, "settings": settings | {"rank": rank}, "position": 2})
        rest.append([batch.sample_keys for batch in loader])
    assert sorted(map(len, itertools.chain(*rest))) == [0, 1, 1] and rest[0] == [["000066"]]
    assert len(list(loader)) == 3


def test_a_stored_checkpoint_in_format_2_resumes(stored_data):
    stored = json.loads((STORED / "format2/loader.json").read_text())
    loader = build_data_loader(stored_data, text_encoder(), batch_size=2, pack=True, num_workers=0)
    loader.restore_state_rank(stored["state"])
    assert [batch.sample_keys for batch in itertools.islice(loader, 6)] == stored["next_keys"]
