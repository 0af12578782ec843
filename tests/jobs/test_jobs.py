"""`convert` and `tokenize` end with the same bytes: killed, interrupted, out of space, or on Ray."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from local_ray import ENVIRONMENT, local_ray
from source_files import COMMAND, chat, files_under, image_bytes, run_command, write_jsonl
from stops import stopped_at
from texts import awkward_texts, load

from energon_chatml.convert import convert
from energon_chatml.errors import UserError
from energon_chatml.indexed import tokenize
from energon_chatml.jobs.journal import Journal


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for number in range(50):
        (folder / f"{number}.jpg").write_bytes(image_bytes(number))
    write_jsonl(folder / "chats.jsonl", [chat(id=n, image=f"{n % 51}.jpg") for n in range(12_000)])
    texts = [text for text in awkward_texts(2000) if text.isascii()]
    rows = [{"text": None if n % 997 == 0 else texts[n % len(texts)] + str(n)} for n in range(250_000)]
    write_jsonl(folder / "texts.jsonl", rows)
    load("gpt2").save_pretrained(folder / "gpt2")
    return folder


@pytest.fixture(scope="module", params=["convert", "tokenize"])
def job(request, inputs, tmp_path_factory):
    """A command that has many tasks, and what it writes on one worker when nothing disturbs it."""

    def arguments(out):
        if request.param == "convert":
            return ["convert", inputs / "chats.jsonl", "-o", out, "--shard-rows", "1000", "--val", "0.1"]
        return [
            "tokenize",
            inputs / "texts.jsonl",
            "--output-prefix",
            out / "p",
            "--tokenizer",
            inputs / "gpt2",
        ]

    out = tmp_path_factory.mktemp("undisturbed")
    assert run_command(*arguments(out), "--workers", 1).returncode == 0
    return SimpleNamespace(arguments=arguments, files=files_under(out))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


@contextlib.contextmanager
def started(arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def pause_in_mid_run(process, out):
    wait_for(lambda: any(out.glob(".*/*.receipt")))
    process.send_signal(signal.SIGSTOP)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("disturb", "status", "message"),
    [
        (lambda main, workers: main.kill(), -signal.SIGKILL, ""),
        (lambda main, workers: os.killpg(main.pid, signal.SIGINT), 130, "Interrupted.\n"),
        (lambda main, workers: workers[0].kill(), 1, "Error: A worker died (Killed) while reading"),
    ],
    ids=["killed", "ctrl-c", "worker killed"],
)
def test_a_stopped_job_leaves_no_process_and_is_taken_up_again(job, tmp_path, disturb, status, message):
    with started([*job.arguments(tmp_path), "--workers", 2]) as process:
        pause_in_mid_run(process, tmp_path)
        workers = psutil.Process(process.pid).children()
        disturb(process, workers)
        process.send_signal(signal.SIGCONT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == status and said.startswith(message) and "Traceback" not in said
    wait_for(lambda: not any(map(is_alive, workers)))
    visible = {name: data for name, data in files_under(tmp_path).items() if not name.startswith(".")}
    assert visible.items() <= job.files.items()  # whatever looks finished is
    assert run_command(*job.arguments(tmp_path), "--workers", 3).returncode == 0
    assert files_under(tmp_path) == job.files


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_that_arrives_in_a_finalizer_still_stops_the_job(tmp_path, monkeypatch):
    class PressedWhileCollected:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    keep = Journal.keep
    monkeypatch.setattr(Journal, "keep", lambda *arguments: [keep(*arguments), PressedWhileCollected()])
    with pytest.raises(KeyboardInterrupt):
        convert(write_jsonl(tmp_path / "a.jsonl", [chat()] * 9), tmp_path / "out", shard_rows=1, workers=1)
    assert len(list(tmp_path.glob("out/.*/*.receipt"))) == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_disk_that_takes_no_more_is_one_clear_error(job, tmp_path):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))  # noqa: E731
    result = run_command(*job.arguments(tmp_path), preexec_fn=limit)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: {tmp_path}/") and result.stderr.endswith(
        "the same command again.\n"
    )
    assert run_command(*job.arguments(tmp_path)).returncode == 0
    assert files_under(tmp_path) == job.files


@pytest.mark.parametrize("command", ["convert", "tokenize"])
def test_a_stop_before_any_rename_or_deletion_is_harmless(inputs, tmp_path, command):
    rows = [{"text": None}, *({"text": f"row {n}", "padding": "x" * 400_000} for n in range(5))]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    tokenizer = load("gpt2")

    def run(out):
        if command == "convert":
            convert(source, out, val=0.5, shard_rows=3, workers=1)
        else:
            tokenize(source, out / "p", tokenizer=tokenizer, workers=1)

    run(tmp_path / "undisturbed")
    for count in itertools.count():
        with stopped_at(count):
            run(tmp_path / str(count))
            break
        run(tmp_path / str(count))
        assert files_under(tmp_path / str(count)) == files_under(tmp_path / "undisturbed")
    assert count > 10


def test_a_rerun_redoes_only_unfinished_shards(inputs, tmp_path):
    arguments = ["convert", inputs / "chats.jsonl", "-o", tmp_path, "--shard-rows", 1000]
    with started([*arguments, "--workers", 1]) as process:
        pause_in_mid_run(process, tmp_path)
        with pytest.raises(UserError, match="Another run is writing"):
            convert(inputs / "chats.jsonl", tmp_path, shard_rows=1000)
    with pytest.raises(UserError, match=r"its shard size was 1000, not 500\. Choose another output folder"):
        convert(inputs / "chats.jsonl", tmp_path, shard_rows=500)
    before = (tmp_path / "train-000000.tar").stat()
    assert convert(inputs / "chats.jsonl", tmp_path, shard_rows=1000).read == 12_000
    after = (tmp_path / "train-000000.tar").stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)


def test_a_finished_dataset_is_mended_but_never_changed(tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", [chat()]), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    convert(source, out)
    (out / ".nv-meta" / "dataset.yaml").write_text("edited")
    finished = files_under(out)
    (out / "train-000000.tar").unlink()
    convert(source, out)
    write_jsonl(source, [chat(), chat()])
    with pytest.raises(UserError, match=r"a\.jsonl has changed since"):
        convert(source, out)
    assert files_under(out) == finished and finished["notes.txt"] == b"mine"


@pytest.mark.parametrize("name", ["train-000003.tar", "rejects.jsonl", ".nv-meta"])
def test_files_of_our_names_that_are_not_ours_stay(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("theirs")
    with pytest.raises(UserError, match="this job didn't write it"):
        convert(write_jsonl(tmp_path / "a.jsonl", [chat()]), tmp_path / "out")
    assert files_under(tmp_path / "out") == {name: b"theirs"}


@pytest.fixture(scope="session")
def cluster():
    with local_ray() as (address, pid):
        yield address, psutil.Process(pid)


def test_ray_gives_the_same_bytes_although_a_worker_is_killed(job, cluster, tmp_path):
    address, head = cluster

    def busy_workers():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [p for p in head.children(recursive=True) if "ray::_perform" in "".join(p.cmdline())]

    with started([*job.arguments(tmp_path), "--ray", address], env=os.environ | ENVIRONMENT) as process:
        wait_for(busy_workers)[0].kill()
        said = process.communicate(timeout=100)[1]
    assert process.returncode == 0, said
    assert files_under(tmp_path) == job.files
    for member in head.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = member.net_connections()
            assert all(
                end.ip.endswith(("127.0.0.1", "::1")) for s in sockets for end in (s.laddr, s.raddr) if end
            )


def test_no_ray_instance_is_started_for_a_wrong_address(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for address in ("local", f"127.0.0.1:{silent.getsockname()[1]}"):
            with pytest.raises(UserError, match="No Ray cluster answers"):
                convert(write_jsonl(tmp_path / "a.jsonl", [chat()]), tmp_path / "out", ray=address)


def test_help_and_convert_import_neither_torch_nor_energon(tmp_path):
    script = """import sys
from energon_chatml.cli import main
for words in ["--help"], ["tokenize", "--help"], ["convert", "a.jsonl", "-o", "out"]:
    main(words, standalone_mode=False)
assert not {"torch", "megatron.energon", "transformers"} & sys.modules.keys()"""
    write_jsonl(tmp_path / "a.jsonl", [chat()])
    assert "1 written" in subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)


def test_a_mistake_is_one_line_that_cannot_steer_the_terminal(tmp_path):
    result = run_command("convert", "\x1b[2Jgone.json", "-o", tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "Error: \\x1b[2Jgone.json: no such file or folder. Check the path.\n",
    )
