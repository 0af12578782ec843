import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
from local_s3 import SECRET

from energon_chatml import storage
from energon_chatml.errors import UserError
from energon_chatml.storage import StorageError, as_path

DATA = bytes(range(256)) * 40


@pytest.fixture(params=["local", "s3", "msc"])
def folder(request, s3, tmp_path):
    urls = {"local": tmp_path, "s3": s3.url(), "msc": s3.url().replace(f"s3://{s3.bucket}", "msc://bucket")}
    return as_path(urls[request.param])


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_files_behave_alike_wherever_they_are(folder):
    path = folder / "a b#c?d;é%20.tar"
    assert not path.exists() and storage.list_files(folder / "none") == {}
    with pytest.raises(FileNotFoundError, match="a b#c"):
        path.read_bytes()
    storage.write_whole(path, DATA)
    (folder / "sub").mkdir()
    storage.write_whole(folder / "sub" / "empty", b"")
    storage.write_whole(folder / "subway", b"1")
    assert storage.read_range(folder / "sub" / "empty", 0, 9) == b""
    assert path.read_bytes() == DATA and path.is_file() and not path.is_dir()
    assert (folder / "sub").is_dir() and not (folder / "sub").is_file() and not (folder / "su").exists()
    for start, size in [(0, 1), (300, 700), (len(DATA) - 3, 10), (len(DATA), 5), (7, 0)]:
        assert storage.read_range(path, start, size) == DATA[start : start + size]
    with path.open("rb") as file:
        assert (file.seek(-9, os.SEEK_END), file.read()) == (len(DATA) - 9, DATA[-9:])
    assert set(storage.list_files(folder)) == {path.name, "subway"}
    assert set(storage.list_files(folder / "sub")) == {"empty"}
    assert set(storage.list_files(folder, recursive=True)) == {path.name, "subway", "sub/empty"}
    before = storage.list_files(folder)[path.name]
    assert before == storage.file_info(path) and before.size == len(DATA)
    storage.write_whole(path, DATA[::-1])
    assert storage.file_info(path).stamp != before.stamp
    path.unlink()
    path.unlink(missing_ok=True)
    assert not path.exists()


def test_nothing_appears_until_it_is_whole(folder):
    with pytest.raises(KeyError), storage.whole_file(folder / "a") as file:
        file.write(DATA)
        assert not (folder / "a").exists()
        raise KeyError
    assert storage.list_files(folder) == {}


def test_a_file_profile_is_a_local_folder(s3):
    assert as_path("msc://disk/a/b") == s3.disk / "a/b" and not storage.is_remote("msc://disk/a")
    assert as_path("file:///a/b") == Path("/a/b")


def test_a_url_that_went_through_pathlib_is_still_a_url(s3):
    url = s3.url()
    assert str(as_path(Path(url))) == url == str(as_path(f"{url}//x/../"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("s4://bucket/a", "neither a local path"),
        ("s3:///a", "neither a local path"),
        (f"s3://dummy:{SECRET}@bucket/a", "holds credentials"),
        ("msc://unheard-of/a", "has this profile"),
    ],
)
def test_a_bad_url_is_an_error(s3, name, message):
    with pytest.raises(UserError, match=message) as caught:
        as_path(name)
    assert SECRET not in str(caught.value)


def test_refusals_and_cut_replies_are_tried_again(s3, no_waiting):
    path = as_path(s3.url()) / "a"
    with s3.faults(refuse_every=3, cut_every=2) as requests:
        for start in range(4):
            storage.write_whole(path, DATA)
            assert storage.read_range(path, start, 999) == DATA[start : start + 999]
            assert path.read_bytes() == DATA
            assert list(storage.list_files(path.parent)) == ["a"]
    assert {fault for *_, fault in requests} == {None, "refused", "cut"}


@pytest.mark.parametrize("fault", ["refuse_every", "cut_every"])
def test_a_request_that_keeps_failing_is_named(s3, no_waiting, caplog, fault):
    path = as_path(s3.url()) / "a"
    storage.write_whole(path, DATA)
    for action in (path.read_bytes, lambda: storage.list_files(path.parent)):
        with (
            s3.faults(**{fault: 1}) as requests,
            pytest.raises(StorageError, match=str(path.parent)) as caught,
        ):
            action()
        assert 3 <= len(requests) <= 30
        assert SECRET not in str(caught.value) + caplog.text


def test_a_large_file_goes_up_and_comes_down_in_parts(s3, no_waiting, monkeypatch):
    monkeypatch.setattr(storage.files, "_IN_MEMORY_BYTES", 1 << 20)
    path, data = as_path(s3.url()) / "large", os.urandom(1_000_003) * 70
    with s3.faults(refuse_every=3, cut_every=4) as requests:
        storage.write_whole(path, data)
        with path.open("rb", 32 << 20) as file:
            assert file.read() == data
    assert (
        "POST" in [method for method, *_ in requests] and max(size for _, _, size, _ in requests) == 8 << 20
    )


def test_threads_and_forks_share_a_path(s3):
    path = as_path(s3.url()) / "a"
    storage.write_whole(path, DATA)
    assert SECRET.encode() not in pickle.dumps(path)

    def read_all():
        return b"".join(storage.in_flight(lambda at: path.read_range(at, 512), range(0, len(DATA), 512), 8))

    assert read_all() == DATA
    if not (child := os.fork()):
        os._exit(0 if read_all() == DATA else 1)
    assert read_all() == DATA and os.waitpid(child, 0)[1] == 0


def test_importing_it_loads_no_client():
    code = "import sys, energon_chatml.storage; assert not {'torch', 'multistorageclient'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
