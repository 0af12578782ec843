import gc
import io
import os
import random
import tarfile
import zipfile

import psutil
import pytest

from energon_chatml import storage
from energon_chatml.errors import UserError
from energon_chatml.storage.archives import ArchivePath, packed_folder, through_archives

RNG = random.Random(0)
FILES = {
    "a.jpg": RNG.randbytes(5000),
    "empty": b"",
    "images/猫 1.txt": b"text " * 4000,
    f"images/{'long' * 150}/b.png": RNG.randbytes(700),
    "images0.jpg": b"0",
    **{f"many/{n}": b"%d" % n for n in range(600)},
}


def zip_bytes(files=FILES, method=zipfile.ZIP_STORED, comment=b""):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.comment = comment
        archive.writestr("images/", b"")
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def zip64_bytes(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    return zip_bytes()


def tar_bytes(files=FILES, tar_format=tarfile.PAX_FORMAT, mode="w", links=()):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, format=tar_format) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        for name, kind, target in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            archive.addfile(info)
    return file.getvalue()


KINDS = {
    "stored.zip": lambda _: zip_bytes(comment=b"hello"),
    "deflated.ZIP": lambda _: zip_bytes(method=zipfile.ZIP_DEFLATED),
    "bzip2.zip": lambda _: zip_bytes(method=zipfile.ZIP_BZIP2),
    "large.zip": zip64_bytes,
    "prefixed.zip": lambda _: b"#!/bin/sh\n" + zip_bytes(),
    "windows.zip": lambda _: zip_bytes({name.replace("/", "\\"): data for name, data in FILES.items()}),
    "pax.tar": lambda _: tar_bytes(),
    "gnu.tar": lambda _: tar_bytes(tar_format=tarfile.GNU_FORMAT),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_is_the_folder_that_was_packed(tmp_path, monkeypatch, kind):
    (tmp_path / kind).write_bytes(KINDS[kind](monkeypatch))
    top = through_archives(tmp_path / kind)
    listed = storage.list_files(top, recursive=True)
    assert {name: info.size for name, info in listed.items()} == {n: len(d) for n, d in FILES.items()}
    assert list(storage.list_files(top / "images")) == ["猫 1.txt"]
    for name, data in FILES.items():
        assert through_archives(tmp_path / kind / name).read_bytes() == data
    for name in ("a.jpg", "images/猫 1.txt"):
        with (top / name).open("rb", 64) as file:
            assert (file.seek(3000), file.read(10)) == (3000, FILES[name][3000:3010])
            assert (file.seek(0), file.read()) == (0, FILES[name])
    assert (top / "images").is_dir() and not (top / "image").exists() and not (top / "a.jpg").is_dir()
    assert (top / "../../a.jpg").read_bytes() == FILES["a.jpg"]  # no name leads out of it
    assert os.listdir(tmp_path) == [kind]


@pytest.mark.parametrize("kind", ["deflated.ZIP", "pax.tar"])
def test_a_member_in_a_bucket_costs_one_request(s3, kind):
    s3.put(url := f"{s3.url()}/{kind}", KINDS[kind](None))
    member = through_archives(storage.as_path(url) / "a.jpg")
    assert member.is_file()
    with s3.faults() as requests:
        assert member.read_bytes() == FILES["a.jpg"]
    assert len(requests) == 1 and requests[0][2] < 6000


def test_links_in_a_tar_lead_to_its_members_and_nowhere_else(tmp_path):
    (tmp_path / "outside").write_text("no")
    links = [
        ("first", tarfile.SYMTYPE, "hard"),
        ("hard", tarfile.LNKTYPE, "a.jpg"),
        ("images/soft", tarfile.SYMTYPE, "../a.jpg"),
    ]
    (tmp_path / "a.tar").write_bytes(tar_bytes(links=[*links, ("out", tarfile.SYMTYPE, "../outside")]))
    top = ArchivePath.top_of(tmp_path / "a.tar")
    assert (top / "hard").read_bytes() == (top / "images/soft").read_bytes() == FILES["a.jpg"]
    assert (top / "first").read_bytes() == FILES["a.jpg"]  # it comes before the member that it names
    assert not (top / "out").exists()


@pytest.mark.parametrize("inner", ["", "images/"])
def test_a_packed_folder_stands_in_for_the_folder(tmp_path, inner):
    (tmp_path / "images.zip").write_bytes(zip_bytes({f"{inner}train/1.jpg": b"one"}))
    assert (packed_folder(tmp_path / "images/train", below=tmp_path) / "1.jpg").read_bytes() == b"one"
    assert packed_folder(tmp_path / "other", below=tmp_path) is None


def test_a_replaced_archive_is_indexed_again(tmp_path):
    for content in (b"old", b"newer"):
        (tmp_path / "a.zip").write_bytes(zip_bytes({"pad": content * 9, "a": content}))
        assert through_archives(tmp_path / "a.zip/a").read_bytes() == content


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.zip", zip_bytes()[:-30], "no directory at its end"),
        ("a.zip", zip_bytes().replace(b"PK\1\2", b"PK\1\3"), "directory is damaged"),
        ("a.tar", tar_bytes()[:8192], "doesn't end as a tar file does|unexpected end"),
        ("a.tar", tar_bytes(mode="w:gz"), "only a plain tar file"),
    ],
    ids=["cut zip", "damaged zip", "cut tar", "gzipped tar"],
)
def test_a_damaged_archive_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name} can't be read as an archive .*({message})"):
        through_archives(tmp_path / name / "a.jpg").read_bytes()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_changed_byte_never_goes_unnoticed(tmp_path, method):
    files = {"a": FILES["a.jpg"][:200], "b": b"text " * 50}
    clean = zip_bytes(files, method)
    for at in range(len(clean)):
        (path := tmp_path / f"{at}.zip").write_bytes(clean[:at] + bytes([clean[at] ^ 0x41]) + clean[at + 1 :])
        for name, data in files.items():
            try:
                assert through_archives(path / name).read_bytes() == data
            except (UserError, OSError):
                continue


def test_many_archives_keep_few_files_open(tmp_path):
    before, data = psutil.Process().num_fds(), zip_bytes({"a": b"1"})
    gc.disable()  # a job may well open hundreds between two collections
    try:
        for number in range(400):
            (path := tmp_path / f"{number}.zip").write_bytes(data)
            assert through_archives(path / "a").read_bytes() == b"1"
        assert psutil.Process().num_fds() - before <= 256
    finally:
        gc.enable()
