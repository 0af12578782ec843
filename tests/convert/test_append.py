"""`convert --append`, against what the standard library and Energon read from the grown dataset."""

import contextlib
import itertools
import json
import pickle
import random
import shutil
import sqlite3
import tarfile
from pathlib import Path

import pytest
import yaml
from converted import load
from source_files import chat, files_under, image_bytes, rejects_in, run_command, stored_samples, write_jsonl
from stops import stopped_at

from energon_chatml.convert import convert, growth, prepare
from energon_chatml.errors import UserError

IMAGES = [image_bytes(seed, size=(8, 8)) for seed in range(120)]
FORMAT_1 = Path(__file__).parent.parent / "format1"


def rows(numbers, images=lambda n: [n]):
    return [chat(f"Q{n}", id=str(n), images=[{"bytes": IMAGES[i]} for i in images(n)]) for n in numbers]


def ids(dataset, split="*"):
    return [int(sample["json"]["id"]) for sample in stored_samples(dataset, split)]


def images_in(dataset, split):
    return {image for sample in stored_samples(dataset, split) for image in sample["jpgs"]}


def listed_keys(dataset):
    """What a reader that goes by split.yaml would get."""
    parts = yaml.safe_load((dataset / ".nv-meta/split.yaml").read_text())["split_parts"]
    counts = json.loads((dataset / ".nv-meta/.info.json").read_text())["shard_counts"]
    keys = set()
    for name in itertools.chain(*parts.values()):
        with tarfile.open(dataset / name) as tar:
            found = {member.name.split(".")[0] for member in tar}
        assert len(found) == counts[name] and (dataset / f"{name}.idx").stat().st_size == 8 * len(found) + 8
        keys |= found
    return keys


def test_appending_gives_what_one_conversion_gives(tmp_path):
    out, options = tmp_path / "out", {"shard_rows": 16, "workers": 1}
    convert(rows(range(50)), out, val=0.3, append=True, **options)
    (split := out / ".nv-meta/split.yaml").write_text(
        split.read_text().replace("exclude: []", "exclude: [x]")
    )
    old = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.glob("*.tar*")}
    assert convert([*rows(range(50, 90)), {"nothing": 1}], out, append=True, **options).rejected == 1
    summary = convert(rows(range(90, 120)), out, append=True, **options)
    assert summary.train + summary.val == summary.written == 30
    assert all((path.read_bytes(), path.stat().st_mtime_ns) == was for path, was in old.items())
    assert (
        yaml.safe_load(split.read_text())["exclude"] == ["x"]
        and len(rejects_in(out / "rejects-1.jsonl")) == 1
    )

    convert(rows(range(120)), tmp_path / "at once", val=0.3, **options)
    for name in ("train", "val"):
        assert stored_samples(out, name) == stored_samples(tmp_path / "at once", name)
        assert len(load(out, name)) == len(ids(out, name)) > 20
    assert len(listed_keys(out)) == 120

    def index_of(dataset):
        names = list(json.loads((dataset / ".nv-meta/.info.json").read_text())["shard_counts"])
        with contextlib.closing(sqlite3.connect(dataset / ".nv-meta/index.sqlite")) as database:
            tables = [database.execute(f"SELECT * FROM {t}").fetchall() for t in ("samples", "sample_parts")]
        return [sorted((names[number], *rest) for number, *rest in table) for table in tables]

    prepare(shutil.copytree(out, tmp_path / "indexed anew"), workers=1)
    assert index_of(out) == index_of(tmp_path / "indexed anew")


@pytest.mark.parametrize("journal", ["kept", "deleted", "damaged"])
def test_no_image_is_ever_in_both_train_and_val(tmp_path, journal):
    rng, out, rejected = random.Random(1), tmp_path / "out", []
    convert(rows(range(60), lambda n: [n % 40]), out, val=0.3, shard_rows=25, workers=1)
    for start in (60, 120, 180):
        if journal == "deleted":
            shutil.rmtree(out / ".energon-chatml")
        elif journal == "damaged":
            for path in out.glob(".energon-chatml/**/fingerprints*"):
                data = path.read_bytes()
                path.write_bytes(data[:50] + bytes(8) + data[58:-9])
        sides = {split: set(ids(out, split)) for split in ("train", "val")}
        new = rows(range(start, start + 60), lambda n: rng.sample(range(120), rng.choice([1, 1, 1, 2])))
        summary = convert(new, out, append=True, val=rng.choice([0, 0.5]), shard_rows=25, workers=1)
        assert summary.written + summary.rejected == 60 and summary.train + summary.val == summary.written
        assert all(was < set(ids(out, split)) for split, was in sides.items())
        in_train, in_val = images_in(out, "train"), images_in(out, "val")
        assert not in_train & in_val
        for reject in rejects_in(summary.rejects_path):
            used = {image["bytes"] for image in new[reject["line"] - 1]["images"]}
            assert reject["reason"] == "in_train_and_val" and used & in_train and used & in_val
            rejected.append(reject)
    assert rejected and len(ids(out)) + len(rejected) == 240


def test_old_shards_are_read_only_where_their_fingerprints_are_missing(tmp_path, monkeypatch):
    out, read, real = tmp_path / "out", [], growth.read_fingerprints
    monkeypatch.setattr(growth, "read_fingerprints", lambda shard: read.append(shard.name) or real(shard))
    convert(rows(range(10)), out, val=0, workers=1)
    convert(rows([10]), out, append=True, workers=1)
    assert not read
    (out / ".energon-chatml/fingerprints").unlink()
    for number in (11, 12):
        convert(rows([number]), out, append=True, workers=1)
    assert read == ["train-000000.tar"]


def test_named_files_go_to_their_splits(tmp_path):
    convert([chat("old")], out := tmp_path / "out", val=0)
    for name, questions in {"test": ["t"], "validation": ["old", "v"], "train": ["v", "new"]}.items():
        convert(write_jsonl(tmp_path / f"{name}.jsonl", map(chat, questions)), out, append=True, workers=1)
    for split, questions in {"test": ["t"], "val": ["v", "v"], "train": ["old", "old", "new"]}.items():
        assert [s["json"]["conversations"][0]["content"] for s in stored_samples(out, split)] == questions


def test_a_source_is_never_added_twice(tmp_path):
    (tmp_path / "in").mkdir()
    out = tmp_path / "out"
    write_jsonl(tmp_path / "in/monday.jsonl", [chat(id=1)])
    convert(tmp_path / "in", out)
    write_jsonl(tmp_path / "in/tuesday.jsonl", [chat("Another", id=2)])
    said = run_command("convert", tmp_path / "in", "-o", out, "--append").stdout
    assert "rows already: 1." in said and "added 1 train" in said
    files = files_under(out)
    again = run_command("convert", tmp_path / "in", "-o", out, "--append")
    assert again.returncode == 0 and "rows already: 2." in again.stdout
    write_jsonl(tmp_path / "in/tuesday.jsonl", [chat("Another", id=2), chat(id=3)])
    with pytest.raises(UserError, match=r"tuesday\.jsonl has changed since its rows were added"):
        convert(tmp_path / "in", out, append=True)
    with pytest.raises(UserError, match="has the type chat"):
        convert([chat()], out, append=True, sample_type="audio-text")
    with pytest.raises(UserError, match="None of the 1 rows"):
        convert([{"nothing": 1}], out, append=True)
    assert ids(out) == [1, 2] and files.items() <= files_under(out).items()
    assert convert([chat(id=3)], out, append=True).written == 1


def test_a_stop_at_any_moment_leaves_a_whole_dataset(tmp_path):
    convert(rows(range(6)), tmp_path / "old", val=0.5, workers=1)

    def append(out):
        return convert(rows(range(6, 12)), out, append=True, shard_rows=4, workers=1)

    append(whole := shutil.copytree(tmp_path / "old", tmp_path / "whole"))
    seen = set()
    for count in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(count))
        with stopped_at(count):
            append(out)
            break
        seen.add(len(keys := listed_keys(out)))
        assert sum(len(load(out, split)) for split in ("train", "val")) == len(keys)
        if count == 3:
            with pytest.raises(UserError, match="Finish that append"):
                convert(rows([20]), out, append=True)
        append(out)
        assert files_under(out) == files_under(whole)
    assert seen == {6, 12} and count > 15


@pytest.mark.parametrize("kind", ["chat", "captioned-image"])
def test_a_dataset_of_the_first_release_grows(tmp_path, kind):
    out = shutil.copytree(FORMAT_1 / kind, tmp_path / "out")
    before = [sample.__key__ for sample in load(out)]
    with tarfile.open(out / "train-000000.tar") as tar:
        member = next(member for member in tar if member.name.endswith((".jpg", ".jpgs")))
        image = tar.extractfile(member).read()
    shared = {"bytes": pickle.loads(image)[0] if kind == "chat" else image}
    new = [chat(image=shared)] if kind == "chat" else [{"image": shared, "caption": "Again"}]
    assert convert(new, out, append=True, val=0.9999).train == 1  # its image is in train
    after = [sample.__key__ for sample in load(out)]
    assert after[:-1] == before and len(set(after)) == len(after)


def test_appending_in_a_bucket_gives_the_same_bytes(s3, tmp_path):
    url = s3.url()
    for out in (tmp_path, url):
        convert(rows(range(20)), out, val=0.3, workers=1)
        with s3.faults(matching=r"\.tar") as requests:
            convert(rows(range(20, 30), lambda n: [n - 15]), out, append=True, workers=1)
    assert s3.contents(url) == files_under(tmp_path)
    assert requests and not any(method == "GET" or "-000000" in key for method, key, *_ in requests)
