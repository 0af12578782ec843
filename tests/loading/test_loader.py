import collections
import datetime
import functools
import itertools
import multiprocessing
import os
import random
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from chat_models import qwen_processor
from megatron.core import parallel_state
from megatron.energon.errors import FatalSampleError
from resuming import assert_resumes_exactly, same
from shards import YAMLS, chat, jpeg, write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.encoders import base
from energon_chatml.errors import UserError

KEYS = [f"{number:06}" for number in range(41)]


def new_encoder(**settings):
    return ChatMLTaskEncoder(qwen_processor(), **{"seq_length": 192, **settings})


@functools.cache
def shared_encoder(**settings):
    return new_encoder(**settings)


def keys_in(batches):
    return sorted(key for batch in batches for key in batch.sample_keys)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rng = random.Random(0)
    samples = [
        chat(
            f"Question {number}",
            "word " * rng.randrange(1, 120 if number < 20 else 5),
            images=[jpeg(150, 120, number)] * (number % 3 == 0),
        )
        for number in range(len(KEYS))
    ]
    return write_dataset(tmp_path_factory.mktemp("loader") / "chats", samples, shard_size=9)


@pytest.fixture(scope="module")
def blend(chats):
    documents = [{"json": {"text": f"Document {number} " * 30 * number}} for number in range(1, 7)]
    write_dataset(chats.parent / "documents", documents, first_key=100)
    return shutil.copy(YAMLS / "blend.yaml", chats.parent)


@pytest.mark.parametrize(
    ("num_workers", "pack", "layout"), [(2, True, "megatron"), (0, True, "flat"), (0, False, "hf")]
)
def test_restoring_at_every_step_gives_the_same_batches(blend, num_workers, pack, layout):
    settings = {
        "batch_size": 2,
        "pack": pack,
        "num_workers": num_workers,
        "packing_buffer_size": 12,
        "shuffle_buffer_size": 5,
    }
    assert_resumes_exactly(
        lambda: build_data_loader(blend, shared_encoder(layout=layout), **settings), steps=20
    )


def test_restarting_after_each_batch_repeats_and_skips_nothing(chats):
    """Each state is saved while the other worker has given no batch, or has hardly started."""

    def new_loader():
        return build_data_loader(chats, shared_encoder(), batch_size=2, shuffle_buffer_size=5)

    state = new_loader().save_state_rank()
    for expected in itertools.islice(new_loader(), 12):
        loader = new_loader()
        loader.restore_state_rank(state)
        assert same(next(iter(loader)), expected)
        state = loader.save_state_rank()
        loader.close()


@pytest.mark.parametrize(
    "change",
    [
        {"pack": True},
        {"seed": 1},
        {"split": "val"},
    ],
)
def test_restoring_under_other_settings_is_an_error(chats, change):
    settings = {"batch_size": 2, "num_workers": 0}
    state = build_data_loader(chats, shared_encoder(), **settings).save_state_rank()
    with pytest.raises(UserError, match="would repeat or skip data"):
        build_data_loader(chats, shared_encoder(), **{**settings, **change}).restore_state_rank(state)


def test_an_epoch_holds_each_sample_once_in_an_order_set_by_the_seed(chats):
    def epoch(seed):
        loader = build_data_loader(
            chats, shared_encoder(), batch_size=1, num_workers=0, seed=seed, shuffle_buffer_size=0
        )
        return [batch.sample_keys[0] for batch in itertools.islice(loader, len(loader))]

    assert epoch(1) == epoch(1) != epoch(2)
    assert sorted(epoch(1)) == KEYS


def test_a_packing_buffer_larger_than_the_dataset_repeats_nothing_early(chats):
    loader = build_data_loader(
        chats, shared_encoder(), batch_size=1, pack=True, num_workers=0, shuffle_buffer_size=0
    )
    keys = (key for batch in loader for key in batch.sample_keys)
    assert sorted(itertools.islice(keys, len(KEYS))) == KEYS


@pytest.mark.parametrize(("count", "num_workers"), [(1, 2), (3, 0)])
def test_tiny_datasets(tmp_path, count, num_workers):
    write_dataset(tmp_path, [chat("Hi", "Ho")] * count)
    settings = {"batch_size": 2, "pack": True, "num_workers": num_workers, "packing_buffer_size": 10}
    validation = build_data_loader(tmp_path, shared_encoder(), split="val", **settings)
    assert keys_in(validation) == KEYS[:count]
    assert next(iter(validation))["tokens"].shape == (2, 192)
    assert set(next(iter(build_data_loader(tmp_path, shared_encoder(), **settings))).sample_keys) <= set(
        KEYS[:count]
    )


def test_a_pass_starts_afresh_unless_it_is_restored(chats):
    loader = build_data_loader(chats, shared_encoder(), batch_size=4, split="val")
    begun = list(itertools.islice(loader, 3))
    state = loader.save_state_rank()
    assert keys_in(loader) == KEYS
    loader.restore_state_rank(state)
    assert keys_in([*begun, *loader]) == KEYS


def test_ranks_without_a_process_group_get_as_many_batches(chats):
    settings = {"batch_size": 1, "split": "val", "pack": True, "num_workers": 0, "world_size": 3}
    passes = [list(build_data_loader(chats, shared_encoder(), rank=rank, **settings)) for rank in range(3)]
    assert len(set(map(len, passes))) == 1
    assert keys_in(itertools.chain(*passes)) == KEYS
    passes = [
        list(build_data_loader(chats, shared_encoder(), rank=rank, **settings | {"world_size": 43}))
        for rank in (0, 42)
    ]
    assert [[len(batch.sample_keys) for batch in batches] for batches in passes] == [[1], [0]]
    assert not passes[1][0]["loss_mask"].any()


def validate_as_rank(rank, path, encoder, store, through_megatron):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2)
    )
    if through_megatron:
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    seen = []
    for batch in build_data_loader(path, encoder, batch_size=1, split="val", pack=True, num_workers=1):
        gathered = [None, None]
        dist.all_gather_object(gathered, batch.sample_keys)  # would hang if a rank ended early
        seen += itertools.chain(*gathered)
    # Two tensor-parallel ranks are one data-parallel rank, and both get everything.
    assert sorted(seen) == sorted(KEYS * (2 if through_megatron else 1))


@pytest.mark.parametrize("through_megatron", [False, True])
def test_two_gloo_ranks_finish_a_pass_together(chats, tmp_path, through_megatron):
    arguments = chats, shared_encoder(), tmp_path / "store", through_megatron
    torch.multiprocessing.start_processes(validate_as_rank, arguments, nprocs=2, start_method="fork")


def test_bad_samples_are_counted_across_workers_and_logged(tmp_path, caplog):
    photo = jpeg(150, 120)
    samples = [
        chat("Good", "Yes"),
        chat("Long", "word " * 300),
        chat("Cut at decoding", "No", images=[photo[:-300]]),
        chat("No image at all", "No", images=[b"text"]),
        chat("Two turns", "Fit", "but", "word " * 300),
        {"json": "{broken"},
    ]
    write_dataset(tmp_path, samples * 2)
    for num_workers, pack in ((2, True), (0, False)):
        encoder = new_encoder()
        loader = build_data_loader(
            tmp_path, encoder, batch_size=2, split="val", pack=pack, num_workers=num_workers
        )
        assert keys_in(loader) == ["000000", "000004", "000006", "000010"]
        assert encoder.counts == {"too_long": 2, "damaged_image": 4, "truncated": 2, "malformed_row": 2}
    assert (
        f"too_long (2 so far): skipped {tmp_path.name}/shard-0.tar, key 000001: the chat has" in caplog.text
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_stream_that_skips_everything_says_why(chats, monkeypatch, split):
    monkeypatch.setattr(base, "MAX_DROPS_IN_A_ROW", 200)
    with pytest.raises((FatalSampleError, UserError), match=r"skipped: \{'too_long'"):
        next(iter(build_data_loader(chats, new_encoder(seq_length=8), batch_size=1, split=split, pack=True)))


def test_batches_that_the_trainer_keeps_are_never_overwritten(tmp_path):
    write_dataset(tmp_path, [chat("?", "!", images=[jpeg(150, 120, seed)]) for seed in range(50)])
    expected = list(build_data_loader(tmp_path, shared_encoder(), batch_size=1, split="val", num_workers=0))
    for keep_every in (1, 3):  # more than a worker has buffers for; and some buffers reused
        loader = build_data_loader(tmp_path, shared_encoder(), batch_size=1, split="val", num_workers=1)
        kept = [batch["pixel_values"][1:] for batch in itertools.islice(loader, 0, None, keep_every)]
        assert all(type(pixels) is torch.Tensor for pixels in kept)
        assert same(kept, [batch["pixel_values"][1:] for batch in expected[::keep_every]])


def test_a_cut_shard_is_named(tmp_path):
    write_dataset(tmp_path, [chat("Hi", "Ho", images=[jpeg()])] * 10)
    os.truncate(tmp_path / "shard-0.tar", 15_000)
    with pytest.raises(Exception, match=r"shard-0\.tar, sample \d+: the shard is cut short"):
        list(build_data_loader(tmp_path, shared_encoder(), batch_size=1, split="val"))


def test_a_killed_worker_is_an_error_and_leaves_no_process(chats):
    before = set(multiprocessing.active_children())
    loader = build_data_loader(chats, shared_encoder(), batch_size=2)
    batches = iter(loader)
    next(batches)
    with pytest.raises(RuntimeError, match="worker"):
        os.kill((set(multiprocessing.active_children()) - before).pop().pid, signal.SIGKILL)
        collections.deque(batches, maxlen=0)
    loader.close()
    assert set(multiprocessing.active_children()) <= before


def test_a_wrong_path_or_split_says_what_to_do(chats, tmp_path):
    with pytest.raises(UserError, match="energon-chatml convert"):
        build_data_loader(tmp_path, shared_encoder(), batch_size=1)
    for split in ("test", "dev"):
        with pytest.raises(UserError, match=f"no samples in the split '{split}'"):
            build_data_loader(chats, shared_encoder(), batch_size=1, split=split)
