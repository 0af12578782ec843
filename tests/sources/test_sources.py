"""Every reader gives the same rows, however the file was saved."""

import csv
import gzip
import io
import json
import os
import random

import pyarrow
import pyarrow.parquet
import pytest

from energon_chatml.errors import DataError, UserError
from energon_chatml.sources import batches, find_sources, json_document, lines, parquet, tables

ROWS = [
    {"image": "a.jpg", "caption": 'He said, "hi"; then\nleft.'},
    {"image": "007", "caption": "猫 é \u2028 [{"},
    {"image": "c.jpg", "caption": "=1+1\t\\"},
]
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)


def table(separator=",", ending="\n", header=("image", "caption")):
    csv.writer(file := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(
        [header, *(row.values() for row in ROWS)]
    )
    return file.getvalue()


def read(given):
    """(line, row), with the reason in the place of a bad row."""
    found = []
    for source in find_sources(given, columns={"image", "caption"}):
        for batch in source.batches():
            for line, item in batch.items():
                try:
                    found.append((line, batch.parse(item)))
                except DataError as error:
                    found.append((line, error.reason))
    return found


SAVED = {
    "plain.jsonl": (LINES, [1, 2, 3]),
    "lines.json": (LINES.rstrip(), [1, 2, 3]),
    "windows.JSONL": ("\ufeff\r\n" + LINES.replace("\n", "\r\n \t\r\n"), [2, 4, 6]),
    "array.json": (json.dumps(ROWS), [1, 1, 1]),
    "array.jsonl": (json.dumps(ROWS), [1, 1, 1]),
    "indented.json": ("\ufeff" + json.dumps(ROWS, indent=1).replace("\n", "\r\n"), [2, 6, 10]),
    "row-a-line.json": ("[\n" + LINES.replace("}\n", "},\n") + "]", [2, 3, 4]),
    "manifest.json": (json.dumps({"info": {"a": [1]}, "data": ROWS, "end": 1}), [1, 1, 1]),
    "indented-manifest.json": (json.dumps({"data": ROWS}, indent=1), [3, 7, 11]),
    "jq.jsonl": ("\n".join(json.dumps(row, indent=1) for row in ROWS), [1, 5, 9]),
    "plain.csv": (table(), [2, 4, 5]),
    "excel.CSV": ("\ufeff" + table(";", "\r\n", (" Image", "CAPTION ")) + ";\r\n\r\n", [2, 4, 5]),
    "titled.csv": ("Captions, May\n\n" + table(), [4, 6, 7]),
    "tabs.tsv": (table("\t"), [2, 4, 5]),
    "tabs.csv": ("sep=\t\n" + table("\t"), [3, 5, 6]),
}


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, gzipped):
    text, numbers = SAVED[name]
    path = tmp_path / (name + ".gz" * gzipped)
    path.write_bytes(gzip.compress(text.encode()) if gzipped else text.encode())
    assert read(path) == list(zip(numbers, ROWS, strict=True))


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.4:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else {f"k{n}": item for n, item in enumerate(items)}
    return rng.choice([None, True, 12345, -1.5e300, "", "".join(rng.choices('ab"\\\n]},é😀', k=40))])


@pytest.mark.parametrize("window", [1, 7, 64, 1000])
def test_rows_survive_any_cut_between_batches(tmp_path, monkeypatch, window):
    for module in (batches, json_document, lines, parquet):
        monkeypatch.setattr(module, "BATCH_BYTES", window)
    rng = random.Random(window)
    rows = [{"v": random_value(rng)} for _ in range(200)]
    texts = [{"v": json.dumps(row)} for row in rows]
    (tmp_path / "a.json").write_text(json.dumps([*rows, 1234567], indent=2, ensure_ascii=window < 10))
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(texts), tmp_path / "a.parquet", row_group_size=70)
    assert [row for _, row in read(tmp_path / "a.json")] == [*rows, 1234567]
    assert read(tmp_path / "a.jsonl") == list(zip(range(1, 400, 2), rows, strict=True))
    assert read(tmp_path / "a.parquet") == list(enumerate(texts, 1))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv"])
def test_damage_is_a_rejected_row_or_a_message(tmp_path, name):
    rng = random.Random(name)
    clean = {"a.jsonl": LINES, "a.json": json.dumps(ROWS, indent=1), "a.csv": table(), "a.tsv": table("\t")}
    outcomes = set()
    for _ in range(300):
        data = bytearray(clean[name].encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(4)] = rng.choices(b'"\\{}[],:\r\n\t\0\xff', k=rng.randrange(3))
        (tmp_path / name).write_bytes(data)
        try:
            outcomes.update(type(row) for _, row in read(tmp_path / name))
        except UserError as error:
            assert name in str(error)
    assert {dict, str} <= outcomes


def test_a_bad_line_costs_only_itself(tmp_path):
    saved = [b'{"a": ', b'{"a": NaN}', b'{"a": "\xe9"}', b'{"a": "\\ud83d"}', b"[" * 100_000, b'{"a": 1}']
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([saved[0], *saved]))
    expected = ["invalid_json"] * 2 + [{"a": None}, "not_utf8", "invalid_json", "invalid_json", {"a": 1}]
    assert read(tmp_path / "a.jsonl") == list(enumerate(expected, 1))


def test_a_stray_quote_swallows_no_rows(tmp_path):
    text = b'image\tcaption\na\t"Hi" he said\nb\t"open\nc\t5" nail\nd\tone\ttoo many\ne\ncaf\xe9\tx\n'
    (tmp_path / "a.tsv").write_bytes(text)
    found = [row if isinstance(row, str) else row["caption"] for _, row in read(tmp_path / "a.tsv")]
    assert found == ['"Hi" he said', '"open', '5" nail', "malformed_row", "malformed_row", "not_utf8"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b'[\n{"a": 1},\n{"a": oops},\n{"a": 3}]', "line 3: the JSON is broken at 'oops"),
        ("a.json", b'[\n{"a": 1},\n{"a": 2}', "line 3: the JSON is broken at the end of the file"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cut short or not a .gz file"),
        ("a.csv", table().encode("utf-16"), "not UTF-8 text. Save it as UTF-8"),
        ("a.csv", b"a.jpg,a cat\n", "no header with a known column"),
        ("a.csv", b"image,caption,Caption\n", r"repeats \['caption'\]"),
        ("a.parquet", b"PAR1 and no more", "can't be read as Parquet"),
        ("a.xls", b"", "the name must end in one of"),
        ("a.tar.gz", b"", "can't be read in place"),
        ("a.json", b'{"data": [{"a": 1}], "test": [{"a": 2}]}', '"test" beside it would be lost'),
        ("a.json", b'{"task": ["Say in a word what it means"], "rows": [{"a": 1}]}', '"task" beside it'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", '{"a": 1}\n{"a": "%s"}\n'), ("a.json", '[{"a": 1},\n{"a": "%s"}]'), ("a.csv", "image\n%s")],
)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(tables, "MAX_ROW_BYTES", 100)
    for module in (json_document, lines):
        monkeypatch.setattr(module, "BATCH_BYTES", 20)
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 100)
    (tmp_path / name).write_text(text % ("x" * 200))
    with pytest.raises(UserError, match="line 2: the row is longer than the limit"):
        read(tmp_path / name)


def test_folders_and_globs_are_read_in_natural_order(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    for name in ("10.jsonl", "2.jsonl", "sub/1.jsonl", ".hidden.jsonl", "dataset_info.json"):
        (tmp_path / name).write_text(json.dumps({"name": name}))
    assert [row["name"] for _, row in read(tmp_path)] == ["2.jsonl", "10.jsonl", "sub/1.jsonl"]
    given = [tmp_path / "10.jsonl", f"{tmp_path}/*.jsonl"]
    assert [row["name"] for _, row in read(given)] == ["10.jsonl", "2.jsonl"]
    with pytest.raises(UserError, match="no such file or folder"):
        read(f"{tmp_path}/*.csv")
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(UserError, match="not a regular file"):
        read(tmp_path / "pipe.jsonl")
