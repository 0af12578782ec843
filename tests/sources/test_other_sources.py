"""The Hub's formats, objects in memory, spreadsheets and archives give what the same loose files give."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import pickle
import shutil
import zipfile

import datasets
import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.feather
import pytest
from local_hub import local_hub
from PIL import Image
from source_files import (
    audio_bytes,
    chat,
    image_bytes,
    moving_pictures,
    rejects_in,
    run_command,
    stored_samples,
    write_jsonl,
    write_video,
)
from texts import load

from energon_chatml.convert import convert
from energon_chatml.errors import UserError
from energon_chatml.indexed import tokenize
from energon_chatml.media.images import Picture
from energon_chatml.sources import Exclusions, arrow, discover, find_sources
from energon_chatml.sources.opening import zstd

ROWS = [chat(f"<image>Question {n}?", f"Answer {n} 猫.", image=f"images/{n % 7}.jpg") for n in range(30)]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS).encode()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "in/images").mkdir(parents=True)
    for number in range(7):
        (tmp_path / f"in/images/{number}.jpg").write_bytes(image_bytes(number))
    (tmp_path / "in/rows.jsonl").write_bytes(LINES)
    monkeypatch.chdir(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def samples_of(tmp_path_factory):
    def run(source, **options):
        out = tmp_path_factory.mktemp("out")
        assert convert(source, out, workers=1, **options).rejected == 0
        return stored_samples(out)

    return run


@pytest.fixture
def expected(folder, samples_of):
    return samples_of(folder / "rows.jsonl")


def rows_of(source):
    [found] = find_sources(source, columns={"image", "caption"})
    batches = [pickle.loads(pickle.dumps(batch)) for batch in found.batches()]
    return [(line, batch.parse(item)) for batch in batches for line, item in batch.items()]


def with_embedded_images():
    rows = [{**row, "image": {"bytes": image_bytes(n % 7), "path": None}} for n, row in enumerate(ROWS)]
    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


COMPRESS = {".gz": gzip.compress, ".zst": zstd.compress, ".BZ2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_rows_in_several_streams_or_cut_short(folder, samples_of, expected, suffix):
    data = COMPRESS[suffix](LINES[:1000]) + COMPRESS[suffix](LINES[1000:])
    (folder / "rows.jsonl").unlink()
    (path := folder / f"rows.jsonl{suffix}").write_bytes(data)
    assert samples_of(folder) == expected
    for damaged in (data[:-12], LINES):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"cut short or not a {suffix.lower()} file"):
            samples_of(path)


def test_zstd_with_a_long_window(tmp_path):
    with zstd.ZstdFile(
        tmp_path / "a.jsonl.zst", "w", options={zstd.CompressionParameter.window_log: 31}
    ) as file:
        file.write(LINES)
    assert [row for _, row in rows_of(tmp_path / "a.jsonl.zst")] == ROWS


def test_plain_text_is_a_document_to_a_line(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.TXT").write_bytes('\ufeff One "1"\r\n\r\n{"a": 2}\n'.encode() + b"caf\xe9\nlast")
    write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in (' One "1"', '{"a": 2}', "last")])
    summary = tokenize(tmp_path / "in", tmp_path / "txt", tokenizer=load("gpt2"), workers=1)
    tokenize(tmp_path / "a.jsonl", tmp_path / "json", tokenizer=load("gpt2"), workers=1)
    assert summary.rejected_by_reason == {"not_utf8": 1} and rejects_in(summary.rejects_path)[0]["line"] == 4
    for end in ("_text_document.bin", "_text_document.idx"):
        assert (tmp_path / f"txt{end}").read_bytes() == (tmp_path / f"json{end}").read_bytes()


def test_lines_that_end_in_a_bare_carriage_return(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\rtwo\r")
    assert rows_of(tmp_path / "a.txt") == [(1, {"text": "one"}), (3, {"text": "two"})]


@pytest.mark.parametrize("form", ["stream", "dictionary stream", "file", "compressed file"])
def test_arrow_files_in_every_form(tmp_path, monkeypatch, form):
    monkeypatch.setattr(arrow, "BATCH_BYTES", 500)
    table, path = pyarrow.Table.from_pylist(ROWS), tmp_path / "a.arrow"
    if "file" in form:
        pyarrow.feather.write_feather(
            table, path, "zstd" if "compressed" in form else "uncompressed", None, 11
        )
    else:
        if "dictionary" in form:
            table = table.set_column(1, "image", table["image"].dictionary_encode())
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 11)
    assert rows_of(path) == list(enumerate(ROWS, 1))
    [source] = find_sources(path, columns=())
    carries_rows = b"Question" in pickle.dumps(list(source.batches()))
    assert carries_rows == (form not in ("stream", "file"))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"a\.arrow can't be read as Arrow"):
        rows_of(path)


GIVEN = {
    "list": lambda: ROWS,
    "generator": lambda: (dict(row) for row in ROWS),
    "data frame": lambda: pandas.DataFrame(ROWS),
    "opened pictures": lambda: ({**row, "image": Image.open(row["image"])} for row in ROWS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "dataset with images": with_embedded_images,
    "reordered dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(29, -1, -1)),
    "transformed dataset": lambda: datasets.Dataset.from_dict({"n": range(30)}).with_transform(
        lambda batch: {key: [ROWS[n][key] for n in batch["n"]] for key in ROWS[0]}
    ),
    "streamed dataset": lambda: with_embedded_images().to_iterable_dataset(),
    "several": lambda: [datasets.Dataset.from_list(ROWS[:9]), datasets.Dataset.from_list(ROWS[9:])],
}


@pytest.mark.parametrize("kind", GIVEN)
def test_rows_from_a_program(samples_of, expected, kind):
    assert samples_of(GIVEN[kind]()) == expected


@pytest.mark.parametrize("saved", [False, True])
def test_a_dataset_dict_keeps_its_splits(tmp_path, samples_of, expected, saved):
    whole = with_embedded_images()
    parts = {"train": [0, 1, 7], "validation": [2, 9], "test": [3]}
    source = datasets.DatasetDict({name: whole.select(numbers) for name, numbers in parts.items()})
    if saved:
        source.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
        # `map` on a loaded dataset leaves its results beside the dataset's own files.
        datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})
        source = tmp_path / "saved"
    convert(source, tmp_path / "out", workers=1)
    for name, split in [("train", "train"), ("validation", "val"), ("test", "test")]:
        assert stored_samples(tmp_path / "out", split) == [expected[number] for number in parts[name]]


@pytest.mark.parametrize("make", [iter, datasets.Dataset.from_list])
def test_a_rerun_knows_whether_the_rows_are_the_same(folder, tmp_path, make):
    first = convert(make(ROWS), tmp_path / "out", workers=1)
    assert convert(make(ROWS), tmp_path / "out", workers=1) == first
    with pytest.raises(UserError, match="has changed since"):
        convert(make([*ROWS[:-1], ROWS[0]]), tmp_path / "out", workers=1)


def test_pictures_and_waveforms_in_memory_lose_nothing(tmp_path):
    import soundfile

    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    rows = [{"image": Image.fromarray(pixels), "caption": "a"}, {"image": object(), "caption": "b"}]
    summary = convert(rows, tmp_path / "pictures", workers=1)
    assert summary.rejected_by_reason == {"malformed_row": 1}
    assert (Picture.open(stored_samples(tmp_path / "pictures")[0]["jpg"]).pixels() == pixels).all()
    samples, rate = soundfile.read(io.BytesIO(audio_bytes(0)))
    convert(
        [{"audio": {"array": samples, "sampling_rate": rate}, "text": "a"}], tmp_path / "waves", workers=1
    )
    stored = soundfile.read(io.BytesIO(stored_samples(tmp_path / "waves")[0]["wav"]))
    assert stored[1] == rate and np.allclose(stored[0], samples, atol=1e-8)


def test_a_workbook_as_people_fill_it_in(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Captions, May"], [], [None, " Image", "CAPTION "], [None, 7, "a\nb"], [], [None, "b", 1.5]):
        book.active.append(row)
    book.create_sheet("empty")
    for row in (["image", "caption"], ["007", datetime.date(2024, 5, 1)], ["d", None]):
        (book["more"] if "more" in book else book.create_sheet("more")).append(row)
    book.save(tmp_path / "a.XLSX")
    captions = [(4, "7", "a\nb"), (6, "b", "1.5"), (2, "007", "2024-05-01"), (3, "d", "")]
    assert rows_of(tmp_path / "a.XLSX") == [(n, {"image": i, "caption": c}) for n, i, c in captions]
    book.create_sheet("notes", 0).append(["Ask about these"])
    book.save(tmp_path / "a.XLSX")
    found = discover(tmp_path / "a.XLSX", {"image", "caption"}, Exclusions(), named_splits=False)
    assert found.unread == [f"{tmp_path}/a.XLSX (sheet notes)"] and len(rows_of(tmp_path / "a.XLSX")) == 4
    book["notes"].append(["e.jpg", "A row under no header"])
    book.save(tmp_path / "a.XLSX")
    with pytest.raises(UserError, match=r"a\.XLSX \(sheet notes\).*no header with a known column"):
        rows_of(tmp_path / "a.XLSX")
    (tmp_path / "a.XLSX").write_bytes(b"image,caption")
    with pytest.raises(UserError, match="can't be read as a workbook"):
        rows_of(tmp_path / "a.XLSX")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_media_and_rows_in_archives(folder, tmp_path, samples_of, expected, kind):
    everything = shutil.make_archive(tmp_path / "all", kind, folder)
    shutil.make_archive("images", kind, "images")
    shutil.rmtree("images")
    assert samples_of("rows.jsonl") == expected  # images/ is found in the archive of that name
    assert samples_of(folder) == expected
    assert samples_of(everything) == samples_of(f"{everything}/rows.jsonl") == expected
    assert samples_of(ROWS, media_root=everything) == expected
    named = [{**row, "image": row["image"].replace("images", f"images.{kind}")} for row in ROWS]
    assert samples_of(named) == expected
    summary = convert([ROWS[0], {**ROWS[0], "image": "images/9.jpg"}], tmp_path / "out", workers=1)
    assert summary.rejected_by_reason == {"missing_file": 1}


def test_captioned_pictures_videos_and_frames_in_a_zip(folder, tmp_path, samples_of):
    for number in range(7):
        (folder / f"images/{number}.txt").write_text(f"Caption {number}")
    write_video(folder / "clip.mp4", moving_pictures(20))
    everything = shutil.make_archive(tmp_path / "all", "zip", folder)
    assert samples_of(f"{everything}/images") == samples_of(folder / "images")
    rows = [chat("<video>What?", video=name) for name in ("clip.mp4", "clip", "images")]
    assert samples_of(rows, media_root=everything) == samples_of(rows)


def test_a_damaged_member_costs_only_its_rows(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(7):
            archive.write(f"images/{number}.jpg")
    data = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(data[:700] + bytes([data[700] ^ 1]) + data[701:])
    summary = convert(ROWS, tmp_path / "out", media_root=tmp_path / "a.zip", workers=1)
    assert summary.rejected_by_reason == {"unreadable_file": 5}
    assert "a.zip/images/0.jpg" in summary.first_reject() and "CRC" in summary.first_reject()


def test_a_heic_photograph_comes_out_upright(tmp_path, samples_of):
    import pillow_heif

    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[:32, :48] = 255
    (exif := Image.Exif())[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(tmp_path / "IMG_1.HEIC", exif=exif.tobytes())
    (tmp_path / "IMG_1.txt").write_text("A corner")
    [sample] = samples_of(tmp_path)
    picture = Picture.open(sample["jpg"])
    assert (picture.width, picture.height) == (64, 96)
    assert np.abs(picture.pixels().astype(int) - np.rot90(pixels, -1)).mean() < 3


def test_a_hub_dataset_is_fetched_as_far_as_it_is_named(folder, tmp_path, expected):
    pictures = open(shutil.make_archive(tmp_path / "pictures", "zip", folder, "images"), "rb").read()  # noqa: SIM115
    files = {"data/a.jsonl": LINES, "other/b.jsonl": b"{}", "images.zip": pictures, "README.md": b"Hello"}
    url = "hf://datasets/team/chats"
    with local_hub("team/chats", files, tmp_path / "home") as (environment, fetched):

        def run(source, out):
            options = ["-o", tmp_path / out, "--media-root", f"{url}@main/images.zip"]
            return run_command("convert", source, *options, env=environment)

        for out, source in enumerate([f"{url}/data", f"{url}/**/a.*"]):
            assert (result := run(source, str(out))).returncode == 0, result.stderr
            assert stored_samples(tmp_path / str(out)) == expected
        assert sorted(fetched) == ["data/a.jsonl", "images.zip"]
        assert "no such file or folder" in run(f"{url}/none", "none").stderr
        assert "can't be fetched" in run("hf://datasets/team/none", "none").stderr
