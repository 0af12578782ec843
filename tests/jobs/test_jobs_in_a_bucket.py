"""With input and output in a bucket, a job writes the bytes that it writes on a local disk."""

import itertools
import json
import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from local_ray import ENVIRONMENT, local_ray
from local_s3 import SECRET
from source_files import (
    COMMAND,
    chat,
    files_under,
    image_bytes,
    moving_pictures,
    run_command,
    stored_samples,
    write_jsonl,
    write_video,
)
from texts import load

from energon_chatml import storage
from energon_chatml.convert import convert, prepare
from energon_chatml.errors import UserError
from energon_chatml.indexed import tokenize
from energon_chatml.jobs.journal import Journal


def comparable(files):
    """Without the two files that name the sources by their whole paths."""
    return {name: data for name, data in files.items() if not name.endswith(("job.json", "rejects.jsonl"))}


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


@pytest.fixture(scope="module")
def inputs(s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "images").mkdir()
    for number in range(20):
        (folder / f"images/{number}.jpg").write_bytes(image_bytes(number))
    write_jsonl(folder / "chats.jsonl", [chat(f"Q{n}", image=f"images/{n % 21}.jpg") for n in range(48)])
    texts = [{"text": None if n == 3 else f"Row {n}. " * n, "padding": "x" * 300_000} for n in range(24)]
    write_jsonl(folder / "texts.jsonl", texts)
    load("gpt2").save_pretrained(tokenizer := tmp_path_factory.mktemp("gpt2"))
    return SimpleNamespace(folder=folder, url=s3.upload(folder), tokenizer=tokenizer)


@pytest.fixture(scope="module", params=["convert", "tokenize"])
def job(request, inputs, tmp_path_factory):
    def run(source, out, **options):
        if request.param == "convert":
            return convert(f"{source}/chats.jsonl", out, shard_rows=8, val=0.2, **options)
        return tokenize(f"{source}/texts.jsonl", f"{out}/p", tokenizer=load("gpt2"), **options)

    def arguments(out):
        if request.param == "convert":
            return ["convert", f"{inputs.url}/chats.jsonl", "-o", out, "--shard-rows", "8", "--val", "0.2"]
        options = ["--output-prefix", f"{out}/p", "--tokenizer", str(inputs.tokenizer)]
        return ["tokenize", f"{inputs.url}/texts.jsonl", *options]

    summary = run(inputs.folder, out := tmp_path_factory.mktemp("local"), workers=1)
    return SimpleNamespace(run=run, arguments=arguments, summary=summary, files=comparable(files_under(out)))


def test_the_same_bytes_despite_refusals_and_cut_replies(s3, inputs, job, tmp_path, monkeypatch, no_waiting):
    monkeypatch.chdir(tmp_path)
    out = s3.url().replace(f"s3://{s3.bucket}", "msc://bucket")
    with s3.faults(refuse_every=11, cut_every=17) as requests:
        summary = job.run(inputs.url, out, workers=2)
    assert {fault for *_, fault in requests} == {None, "refused", "cut"}
    written = s3.contents(out)
    assert comparable(written) == job.files and not os.listdir(tmp_path)
    assert summary.rejected == job.summary.rejected > 0 and summary.first_reject().startswith(inputs.url)
    assert not any(SECRET.encode() in data or s3.endpoint.encode() in data for data in written.values())
    with s3.faults(matching="^PUT") as requests:
        assert job.run(inputs.url, out) == summary
    assert all(key.endswith("/lock") for _, key, *_ in requests)


def test_a_killed_job_is_finished_by_a_rerun(s3, inputs, job, tmp_path):
    out = s3.url()
    command = [*COMMAND, *job.arguments(out), "--workers", "1"]
    with s3.faults(delay=0.1, matching="^PUT"), subprocess.Popen(command, cwd=tmp_path) as process:
        while not (done := [name for name in s3.names(out) if name.endswith(".receipt")]):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    visible = {name: data for name, data in s3.contents(out).items() if not name.startswith(".")}
    assert visible.items() <= job.files.items() and not any("ending" in name for name in s3.names(out))
    with s3.faults(matching="^PUT") as requests:
        job.run(inputs.url, out, workers=2)
    assert comparable(s3.contents(out)) == job.files and not os.listdir(tmp_path)
    assert not any(key.endswith(done[0]) for _, key, *_ in requests)


@pytest.mark.parametrize("command", ["convert", "tokenize"])
def test_a_stop_before_any_write_or_deletion_is_harmless(s3, tmp_path, monkeypatch, command):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": None}, {"text": "one"}, {"text": "two"}])

    def run(out):
        if command == "convert":
            convert(source, out, val=0, workers=1)
        else:
            tokenize(source, f"{out}/p", tokenizer=load("gpt2"), workers=1)

    def stopping(function, steps):
        def step(*arguments, main=os.getpid(), **options):  # noqa: B008
            if os.getpid() == main and next(steps) <= 0:  # a killed job doesn't tidy up either
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return step

    run(tmp_path / "local")
    for count in itertools.count(0, 2 if command == "convert" else 1):
        out, steps = s3.url(), itertools.count(count, -1)
        try:
            with monkeypatch.context() as patch:
                for name in ("upload", "unlink"):
                    patch.setattr(
                        storage.RemotePath, name, stopping(getattr(storage.RemotePath, name), steps)
                    )
                run(out)
            break
        except KeyboardInterrupt:
            run(out)
        assert s3.contents(out) == files_under(tmp_path / "local")
    assert count > 10


def test_ray_needs_no_shared_file_system(s3, inputs, tmp_path):
    """The workers get no local path: not of a source, an image or the output."""
    arguments = ["--shard-rows", 8, "--max-rejects", 1]
    run_command("convert", inputs.folder / "chats.jsonl", "-o", tmp_path / "local", *arguments)
    texts = ["tokenize", f"{inputs.url}/texts.jsonl", "--tokenizer", inputs.tokenizer, "--output-prefix"]
    tokenize(inputs.folder / "texts.jsonl", tmp_path / "local/p", tokenizer=load("gpt2"))
    with local_ray() as (address, _):  # started here, so that its workers have the server's environment
        out, options = s3.url(), {"env": os.environ | ENVIRONMENT}
        for words in (["convert", f"{inputs.url}/chats.jsonl", "-o", out, *arguments], [*texts, f"{out}/p"]):
            result = run_command(*words, "--ray", address, **options)
            assert result.returncode == 0, result.stderr
    assert comparable(s3.contents(out)) == comparable(files_under(tmp_path / "local"))


def test_an_outage_stops_the_job_and_rejects_no_row(s3, inputs, no_waiting):
    out = s3.url()
    with (
        s3.faults(refuse_every=1, matching="images/5.jpg"),
        pytest.raises(OSError, match=r"images/5\.jpg: every"),
    ):
        convert(f"{inputs.url}/chats.jsonl", out, workers=1)
    assert convert(f"{inputs.url}/chats.jsonl", out, workers=1).rejected_by_reason == {"missing_file": 2}


def test_a_run_stops_when_another_takes_over(s3, inputs, monkeypatch):
    out, keep = s3.url(), Journal.keep

    def overtaken(journal, receipt):
        with pytest.raises(UserError, match="An earlier run wrote here, and its val fraction was"):
            convert(f"{inputs.url}/chats.jsonl", out, val=0.5)
        s3.put(f"{out}/.energon-chatml/lock", b"a newer run")
        keep(journal, receipt)

    monkeypatch.setattr(Journal, "keep", overtaken)
    with pytest.raises(UserError, match="Another run has taken over"):
        convert(f"{inputs.url}/chats.jsonl", out, workers=1)
    assert not any(name.endswith(".receipt") for name in s3.names(out))


def test_a_folder_of_more_objects_than_one_listing_holds(s3, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number in range(510):
        (folder / f"{number}.jpg").write_bytes(image_bytes(number, size=(8, 8)))
        (folder / f"{number}.txt").write_text(f"Caption {number}")
    assert convert(s3.upload(folder), tmp_path / "remote").written == 510
    convert(folder, tmp_path / "local")
    assert comparable(files_under(tmp_path / "remote")) == comparable(files_under(tmp_path / "local"))


def test_every_kind_of_source_and_media_in_a_bucket(s3, inputs, tmp_path):
    folder = shutil.copytree(inputs.folder / "images", tmp_path / "in/frames").parent
    shutil.make_archive(folder / "packed", "zip", folder / "frames")
    write_video(folder / "clip.mp4", moving_pictures(20))
    rows = [chat(image=name) for name in ("frames/1.jpg", "frames\\2", "packed/3.jpg", "packed.zip/4.jpg")]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, folder / "rows-1.parquet")
    with pyarrow.ipc.new_stream(str(folder / "rows-2.arrow"), table.schema) as writer:
        writer.write_table(table)
    (folder / "rows-10.json").write_text(json.dumps([chat(video="clip.mp4"), chat(video="frames")]))
    url = s3.upload(folder)
    for name, source in [("local", f"{folder}/rows-*"), ("glob", f"{url}/rows-*")]:
        assert convert(source, tmp_path / name).written == 10
    convert([chat(image=f"{url}/frames/1.jpg")], tmp_path / "named")
    convert(folder / "rows-1.parquet", tmp_path / "rooted", media_root=url)
    expected = stored_samples(tmp_path / "local")
    assert stored_samples(tmp_path / "glob") == expected
    assert (stored_samples(tmp_path / "named"), stored_samples(tmp_path / "rooted")) == (
        expected[:1],
        expected[:4],
    )


def test_prepare_in_a_bucket(s3, inputs, tmp_path):
    convert(inputs.folder / "chats.jsonl", tmp_path / "made", shard_rows=16, val=0)
    (tmp_path / "tars/sub").mkdir(parents=True)
    for path in (tmp_path / "made").glob("*.tar"):
        shutil.copy(path, tmp_path / "tars/sub")
    url = s3.upload(tmp_path / "tars")
    assert prepare(url, val=0.4) == prepare(tmp_path / "tars", val=0.4)
    assert s3.contents(url) == files_under(tmp_path / "tars")


def test_an_output_url_never_becomes_a_local_folder(s3, inputs, tmp_path):
    for out in ("s4://bucket/out", "msc://unheard-of/out"):
        result = run_command("convert", inputs.folder / "chats.jsonl", "-o", out, cwd=tmp_path)
        assert result.returncode == 1 and result.stderr.startswith(f"Error: {out}")
    convert(inputs.folder / "chats.jsonl", "msc://disk/out")
    assert not os.listdir(tmp_path) and (s3.disk / "out/.nv-meta/dataset.yaml").exists()
