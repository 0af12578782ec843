"""Measuring once, and never trusting the cache wrongly."""

import datetime
import multiprocessing
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from chat_models import qwen_chat_tokenizer, qwen_processor
from megatron.energon.epathlib import EPath
from planned import seen, text_encoder, write_chats
from resuming import same
from shards import chat, energon_config, jpeg, noise, sound, write_dataset, write_tar

from energon_chatml import AudioTextTaskEncoder, ChatMLTaskEncoder, build_data_loader
from energon_chatml.errors import UserError
from energon_chatml.loading.cache import Cache
from energon_chatml.loading.fingerprints import fingerprint
from energon_chatml.loading.measuring import Measured
from energon_chatml.loading.table import Totals
from energon_chatml.planning.lengths import RECORD, Lengths


class Watched(ChatMLTaskEncoder):
    """Writes down each sample that any process encodes."""

    def __init__(self, log, seconds=0, **settings):
        super().__init__(qwen_chat_tokenizer(), **{"seq_length": 256} | settings)
        self._log, self._seconds = log, seconds
        log.touch()

    def encode(self, sample, origin):
        with open(self._log, "a") as file:
            print(os.environ.get("RANK", 0), origin.key, file=file)
        time.sleep(self._seconds * (origin.key < "000010"))
        return super().encode(sample, origin)

    def encoded_since(self):
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return lines


@pytest.fixture
def build(tmp_path):
    return lambda path, encoder, **settings: build_data_loader(
        path,
        encoder,
        **{"batch_size": 4, "pack": True, "epochs": 1, "cache_dir": tmp_path / "cache"} | settings,
    )


def test_only_what_changed_is_measured_again(tmp_path, build):
    data, encoder = write_chats(tmp_path / "data", range(1, 31), shard_size=10), Watched(tmp_path / "log")
    files = sorted(data.rglob("*"))
    build(data, encoder)
    assert len(encoder.encoded_since()) == 30 and sorted(data.rglob("*")) == files
    build(EPath(data), encoder, seed=3, batch_size=1)
    build(shutil.copytree(data, tmp_path / "copy/data"), encoder)
    assert not encoder.encoded_since()

    shard = data / "shard-1.tar"
    before = shard.stat()
    write_tar(shard, [chat("Hi", " w o " * count) for count in range(11, 21)], 10)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.stat().st_size == before.st_size
    loader = build(data, encoder)
    assert len(encoder.encoded_since()) == 10 and len(seen(loader)) == 30

    encoder.encoded_since()
    build(data, Watched(tmp_path / "log", pad_multiple=8))
    assert len(encoder.encoded_since()) == 30


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-20] + b"?" + data[-19:]],
)
def test_a_damaged_cache_is_made_again(tmp_path, build, damage):
    book = {"json": {"text": " ".join(map(str, range(2000)))}}
    data = write_dataset(tmp_path / "data", [book, *(chat("Hi", " word" * n) for n in range(1, 40))])
    expected = list(build(data, text_encoder(), num_workers=0))
    files = list((tmp_path / "cache").glob("*/*/*"))
    assert {path.parents[1].name for path in files} >= {"lengths-1", "tables-1", "pieces-1"}
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    assert same(list(build(data, text_encoder(), num_workers=0)), expected)


def test_a_stored_cache_is_read_as_it_was_written_and_serves_no_other_data(tmp_path, build):
    """If this fails, the meaning of the cache's files has changed, so its FORMAT must be raised."""
    cache = Cache(shutil.copytree(Path(__file__).parents[1] / "format2/cache", tmp_path / "cache"))
    [chunk], [table] = (list(cache.folder.glob(f"{kind}-*/*/*")) for kind in ("lengths", "tables"))
    measured, [totals] = (
        cache.read("lengths", chunk.name, Measured),
        cache.read("tables", table.name, list[Totals]),
    )
    for records in np.frombuffer(measured.records, RECORD), Lengths(table, totals.items).take(np.arange(3)):
        assert records[["sample", "tokens", "trained_tokens"]].tolist() == [
            (0, 32, 2),
            (1, 36, 6),
            (2, 51, 21),
        ]
    assert measured.counts == totals.counts and totals.counts.skipped == {"too_long": 1}
    # The stored cache is of a dataset with the same name and size, and with 20 words in its third chat.
    [batch] = build(write_chats(tmp_path / "data", [1, 5, 21, 300]), text_encoder())
    assert sorted(sample.trained_tokens for sample in batch.samples) == [2, 6, 22]


def test_a_book_is_not_encoded_again_for_each_piece(tmp_path, build):
    data = write_dataset(tmp_path / "data", [{"json": {"text": " ".join(map(str, range(3000)))}}])
    encoder = Watched(tmp_path / "log")
    assert (
        len(list(build(data, encoder, batch_size=1, num_workers=0))) > 40
        and len(encoder.encoded_since()) == 1
    )
    shutil.rmtree(tmp_path / "cache/pieces-1")  # as on a node that got its lengths from another
    assert (
        len(list(build(data, encoder, batch_size=1, num_workers=0))) > 40
        and len(encoder.encoded_since()) == 1
    )


def test_a_damaged_piece_in_the_cache_is_not_trained_on(tmp_path, build):
    data = write_dataset(tmp_path / "data", [{"json": {"text": " ".join(map(str, range(600)))}}])
    batches = list(build(data, text_encoder(), num_workers=0))
    [pieces] = (tmp_path / "cache").glob("pieces-*/*/*")
    stored = bytearray(pieces.read_bytes())
    stored[100] ^= 1
    pieces.write_bytes(stored)
    assert same(list(build(data, text_encoder(), num_workers=0)), batches)


def test_a_dataset_swapped_during_the_run_is_an_error(tmp_path, build):
    data = write_chats(tmp_path / "data", [20] * 10)
    loader = build(data, text_encoder())
    write_tar(data / "shard-0.tar", [chat("Hi", " word" * 21)] * 10)
    with pytest.raises(
        UserError,
        match=r"planned with \d+ tokens, 21 of them trained, but \(data/shard-0.tar, key .*has changed",
    ):
        list(loader)


def test_a_swap_that_keeps_the_lengths_is_noticed_too(tmp_path, build):
    data = write_chats(tmp_path / "data", [20] * 10)
    loader = build(data, text_encoder())
    write_tar(data / "shard-0.tar", [chat("Hi", " work" * 20)] * 10)
    with pytest.raises(UserError, match="now has other content"):
        list(loader)


def test_a_swap_of_large_samples_is_noticed_though_only_their_ends_are_checked(tmp_path, build):
    def clips(seed):
        return [{"wav": sound(noise(5, 44_100, seed=seed), 44_100), "txt": "Rain"}] * 3

    data = write_dataset(tmp_path / "data", clips(0), "audio_text")
    loader = build(data, AudioTextTaskEncoder(), pack=False)
    assert sum(len(batch.sample_keys) for batch in loader) == 3
    write_tar(data / "shard-0.tar", clips(1))
    with pytest.raises(UserError, match="now has other content"):
        list(loader)


def test_an_image_that_was_missing_is_looked_for_again(tmp_path, build):
    samples = [chat("?", "!", images=[f"{number}.jpg"]) for number in range(4)]
    data = write_dataset(tmp_path / "data", samples, shard_size=2, media_root=str(tmp_path))
    encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=256)
    for number in range(4):
        (tmp_path / f"{number}.jpg").write_bytes(jpeg())
        assert len(seen(build(data, encoder, num_workers=0))) == number + 1


def test_field_maps_of_the_same_shards_are_measured_apart(tmp_path, build):
    data = write_dataset(
        tmp_path / "data",
        [{"txt": "One", "text": "Three more words"}],
        energon_config("TextSample", text="txt"),
    )
    [[first]] = build(data, text_encoder(), batch_size=1).plan.step(0)
    config = data / ".nv-meta/dataset.yaml"
    config.write_text(config.read_text().replace("text: txt", "text: text"))
    [[second]] = build(data, text_encoder(), batch_size=1).plan.step(0)
    assert (first.tokens, second.tokens) == (1, 3)


def measure_as_rank(rank, data, folder, encoder, with_group):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank))
    settings = {"rank": rank, "world_size": 3, "cache_dir": folder / "cache"}
    if with_group:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=3)
        settings = {
            "group": dist.new_group(timeout=datetime.timedelta(seconds=4)),
            "cache_dir": folder / f"cache{rank}",
        }
    loader = build_data_loader(data, encoder, batch_size=1, pack=True, epochs=1, num_workers=0, **settings)
    (folder / f"rank{rank}").write_text(str(loader.plan.step(0)))


@pytest.mark.parametrize("with_group", [True, False])
def test_ranks_share_the_measuring_and_no_collective_times_out(tmp_path, with_group):
    """The first shard takes longer than the group's timeout. With a group, no rank sees another's cache."""
    data, encoder = (
        write_chats(tmp_path / "data", range(1, 61), shard_size=10),
        Watched(tmp_path / "log", 0.6 if with_group else 0.1),
    )
    torch.multiprocessing.start_processes(
        measure_as_rank, (data, tmp_path, encoder, with_group), 3, start_method="fork"
    )
    ranks, keys = zip(*map(str.split, encoder.encoded_since()), strict=True)
    assert sorted(map(int, keys)) == list(range(60)) and len(set(ranks)) > 1
    assert len({(tmp_path / f"rank{rank}").read_text() for rank in range(3)}) == 1


def fail_as_rank(rank, data, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    settings = {"batch_size": 1, "group": dist.group.WORLD, "cache_dir": folder / f"cache{rank}"}
    with pytest.raises(UserError, match="key 000003: the chat has"):
        build_data_loader(data, text_encoder(on_overflow="error"), **settings)
    build_data_loader(data, text_encoder(), **settings)
    with pytest.raises(UserError, match="Ranks 0 and 1 differ in their samples or tokens"):
        build_data_loader(data, text_encoder(256 << rank), **settings)
    settings["cache_dir"] = folder / f"cold{rank}"
    with pytest.raises(UserError, match="differ in their samples or tokens"):
        build_data_loader(data, text_encoder(256 << rank), **settings)
    with pytest.raises(UserError, match="differ in pack and epochs"):
        build_data_loader(data, text_encoder(), pack=rank, epochs=1 + rank, **settings)
    assert build_data_loader(data, text_encoder(), seed=7 + rank, **settings).identity["seed"] == "7"


def test_an_error_or_a_difference_on_one_rank_stops_them_all(tmp_path):
    data = write_chats(tmp_path / "data", [1, 2, 3, 300], shard_size=2)
    torch.multiprocessing.start_processes(fail_as_rank, (data, tmp_path), 2, start_method="fork")


THRESHOLD = 3


def test_a_fingerprint_follows_all_that_a_function_uses(monkeypatch):
    def make(limit, pattern="a", default=1):
        compiled = re.compile(pattern)
        return lambda text, step=default: len(text) > limit + THRESHOLD and compiled.match(text)

    class Step:
        def __init__(self, words):
            self.words, self.lock, self.itself = words, multiprocessing.Lock(), self

    def digests():
        functions = [make(1), make(2), make(1, "b"), make(1, default=2), lambda x: x + 1, lambda x: x - 1]
        return [
            fingerprint(one)
            for one in (*functions, Step({"a", "b"}), Step({"a"}), torch.ones(2), torch.zeros(2))
        ]

    before = digests()
    assert len(set(before)) == len(before) and digests() == before
    monkeypatch.setitem(globals(), "THRESHOLD", 4)
    assert fingerprint(make(1)) != before[0]


def test_a_fingerprint_follows_private_attributes_submodules_and_late_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "steps_package").mkdir()
    (tmp_path / "steps_package/__init__.py").touch()
    (tmp_path / "steps_package/rules.py").write_text("LIMIT = 1")
    (tmp_path / "late_helper.py").write_text("LIMIT = 1")
    code = "import steps_package.rules\nclass Step:\n _MAX = 1\n"
    code += " def __call__(self):\n  import late_helper\n  return steps_package.rules.LIMIT"
    exec(code, names := {"__name__": __name__})
    digests = {fingerprint(names["Step"]())}
    for edit in (
        lambda: setattr(names["Step"], "_MAX", 2),
        lambda: setattr(names["steps_package"].rules, "LIMIT", 2),
        lambda: (tmp_path / "late_helper.py").write_text("LIMIT = 2"),
    ):
        edit()
        digests.add(fingerprint(names["Step"]()))
    assert len(digests) == 4
