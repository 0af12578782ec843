"""A dataset in a bucket gives the findings, the plan and the batches of its local copy."""

import functools
import json
import os
import pickle
import random
import shutil
import time
from itertools import islice
from types import SimpleNamespace

import pytest
from chat_models import qwen_processor
from click.testing import CliRunner
from resuming import same
from shards import chat as stored_chat
from shards import write_blend, write_dataset
from source_files import chat, image_bytes, write_jsonl

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml._energon import tar_files
from energon_chatml.cli import main
from energon_chatml.convert import convert
from energon_chatml.jobs.journal import Journal
from energon_chatml.loading import measuring
from energon_chatml.report.check import check
from energon_chatml.storage import StorageError


@functools.cache
def encoder():
    return ChatMLTaskEncoder(qwen_processor(), seq_length=192)


def loader_of(dataset, **settings):
    defaults = {"batch_size": 2, "pack": True, "num_workers": 0, "epochs": 1}
    return build_data_loader(dataset, encoder(), **defaults | settings)


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def no_waiting(monkeypatch):
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.01)))


@pytest.fixture(scope="module")
def data(s3, tmp_path_factory):
    """The same rows, converted from a disk to a disk and from a bucket to a bucket."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("bucket")
    (folder / "in").mkdir()
    for number in range(0, 60, 3):
        (folder / f"in/{number}.jpg").write_bytes(image_bytes(number, size=(90, 60)))
    rows = [
        chat(f"Q{n}", "word " * rng.randrange(1, 90), images=[f"{n}.jpg"] * (n % 3 == 0)) for n in range(60)
    ]
    write_jsonl(folder / "in/rows.jsonl", rows)
    local, url = folder / "chats", f"{s3.url()}/chats"
    for source, out in [(folder / "in", local), (s3.upload(folder / "in"), url)]:
        convert(source, out, val=0.1, shard_rows=25, workers=1)
    return SimpleNamespace(local=local, url=url, batches=list(loader_of(local)))


def test_check_plan_and_preview(s3, data, tmp_path, monkeypatch, no_waiting):
    qwen_processor().save_pretrained(processor := tmp_path / "processor")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    options = ["--processor", processor, "--seq-length", 192, "--json", "--workers", 2]
    page = f"{s3.url()}/page.html"
    with s3.faults(refuse_every=9, cut_every=14):
        for words in (["check"], ["plan", "--global-batch-size", 4, "--step", 1]):
            remote, local = (json.loads(command(*words, place, *options)) for place in (data.url, data.local))
            assert remote == local
        command("preview", data.url, "-o", page, "--key", "000000003")
    command("preview", data.local, "-o", tmp_path / "page.html", "--key", "000000003")
    assert s3.contents(page.rpartition("/")[0])["page.html"] == (tmp_path / "page.html").read_bytes()
    assert not os.listdir()


def test_training_and_resuming_despite_refusals_and_cut_replies(s3, data, tmp_path, no_waiting):
    with s3.faults(refuse_every=9, cut_every=14) as requests:
        loader = loader_of(data.url, num_workers=2, cache_dir=tmp_path)
        first = list(islice(loader, 3))
        state = loader.save_state_rank()
        loader.close()
        resumed = loader_of(data.url.replace(f"s3://{s3.bucket}", "msc://bucket"), cache_dir=tmp_path)
        resumed.restore_state_rank(state)
        assert same([*first, *resumed], data.batches)
    assert {fault for *_, fault in requests} == {None, "refused", "cut"}


def test_a_rank_reads_its_own_samples_and_no_others(s3, data, tmp_path, monkeypatch):
    monkeypatch.setattr(tar_files, "_SAMPLES_IN_PAGE", 7)
    with s3.faults(matching=r"GET .*\.tar$") as measuring_requests:
        loader = loader_of(data.url, rank=1, world_size=3, cache_dir=tmp_path)
    assert len(measuring_requests) == len(list(data.local.glob("train-*.tar")))
    with s3.faults(matching=r"\.tar$") as requests:
        batches = list(loader)
    assert same(batches, list(loader_of(data.local, rank=1, world_size=3)))
    assert len(requests) == sum(len(batch.samples) for batch in batches) > 10
    assert sum(size for _, _, size, _ in requests) < sum(size for _, _, size, _ in measuring_requests) / 2


def test_requests_are_in_flight_ahead_of_the_trainer(s3, data):
    loader = loader_of(data.url, epochs=None)
    with s3.faults(matching=r"\.tar$") as requests:
        batch = next(batches := iter(loader))
        time.sleep(1)
    assert len(requests) > len(batch.samples) + 20 and next(batches)
    loader.close()


def test_an_outage_is_named_and_no_sample_is_skipped(s3, data, tmp_path, no_waiting):
    with s3.faults(refuse_every=1, matching=r"train-000001\.tar$"):
        with pytest.raises(StorageError, match=f"{data.url}/train-000001.tar: every attempt"):
            loader_of(data.url, cache_dir=tmp_path)
        with pytest.raises(StorageError, match=r"train-000001\.tar: every attempt"):
            check(data.url, workers=1)
    with s3.faults(refuse_every=1), pytest.raises(StorageError, match=f"{data.url}: every attempt"):
        check(data.url, workers=1)
    assert same(list(loader_of(data.url, cache_dir=tmp_path)), data.batches)


def test_check_finds_damage_in_a_bucket(s3, data):
    url = s3.upload(data.local)
    s3.put(f"{url}/train-000000.tar", (data.local / "train-000000.tar").read_bytes()[:9000])
    s3.put(f"{url}/more/late.tar", bytes(1024))
    found = {(problem.shard, problem.reason) for problem in check(url, workers=1).problems}
    assert found == {("train-000000.tar", "cut_shard"), ("more/late.tar", "stale_index")}


def test_blends_file_profiles_and_media_beside_the_shards(s3, data, tmp_path):
    shutil.copytree(data.local, s3.disk / "here/chats")
    assert same(list(loader_of("msc://disk/here/chats")), data.batches)
    sample = stored_chat("What?", "A picture") | {"jpgs": pickle.dumps(["a.jpg"])}
    linked = write_dataset(tmp_path / "linked", [sample], media_root="../media")
    (tmp_path / "media").mkdir()
    (tmp_path / "media/a.jpg").write_bytes(image_bytes(0))
    write_blend(tmp_path / "remote.yaml", **{data.url: 3, "linked": 1})
    write_blend(tmp_path / "local.yaml", **{str(data.local): 3, str(linked): 1})
    remote, local = loader_of(f"{s3.upload(tmp_path)}/remote.yaml"), loader_of(tmp_path / "local.yaml")
    assert same(batches := list(remote), list(local))
    assert {sample.dataset for batch in batches for sample in batch.samples} == {"chats", "linked"}


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_an_append_disturbs_no_run_and_only_its_shards_are_measured(s3, data, tmp_path, monkeypatch, where):
    out = f"{s3.url()}/chats" if where == "bucket" else shutil.copytree(data.local, tmp_path / "chats")
    if where == "bucket":
        s3.upload(data.local, out)
    new_rows = [chat(f"New in a {where}: {number}") for number in range(9)]
    running = iter(loader := loader_of(out, num_workers=2))
    first, state = list(islice(running, 2)), loader.save_state_rank()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "keep", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        convert(new_rows, out, append=True, val=0, workers=1)
    assert not check(str(out), workers=1).problems and same(list(loader_of(out)), data.batches)

    convert(new_rows, out, append=True, val=0, workers=1)
    assert same([*first, *running], data.batches)
    measured, measure = [], measuring._measure
    monkeypatch.setattr(measuring, "_measure", lambda *job: measured.append(job[1].place) or measure(*job))
    grown = sum(len(batch.samples) for batch in loader_of(out))
    assert grown == 9 + sum(len(batch.samples) for batch in data.batches)
    assert len(measured) == 1 and not (data.local.parent / measured[0]).exists()
    assert not check(str(out), workers=1).problems

    as_it_was = {"train": {"path": str(out), "split_config": "split-before-append-1.yaml"}}
    config = {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": as_it_was}
    (tmp_path / "before.yaml").write_text(json.dumps(config))
    (resumed := loader_of(tmp_path / "before.yaml")).restore_state_rank(state)
    assert same(list(resumed), data.batches[2:])
