"""What is held out of training stays out: test rows, and files that repeat them or that failed a review."""

import gzip
import shutil

import openpyxl
import pytest
from source_files import audio_bytes, chat, stored_samples, write_jsonl

from energon_chatml.convert import convert
from energon_chatml.errors import UserError


def texts_by_split(out):
    splits = ("train", "val", "test")
    return [[sample["json"]["text"] for sample in stored_samples(out, split)] for split in splits]


def write_texts(folder, files):
    for name, texts in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [{"id": name, "text": text} for text in texts])
    return folder


def test_a_test_row_that_train_has_too_goes_to_train(tmp_path):
    source = write_texts(tmp_path / "in", {"train.jsonl": "abc", "test.jsonl": "xbyc"})
    summary = convert(source, tmp_path / "out", val=0, shard_rows=2)
    train, _, test = texts_by_split(tmp_path / "out")
    assert (sorted(train), test, summary.moved_to_train) == (list("abbcc"), list("xy"), 2)


def test_a_test_row_may_share_an_image_with_train(tmp_path, media):
    rows = [chat(question, image="a.jpg", split=split) for question, split in (("P", "train"), ("Q", "test"))]
    summary = convert(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", media_root=media, val=0.99)
    assert (summary.train, summary.val, summary.test) == (1, 0, 1)


def test_an_append_brings_no_content_into_both_train_and_test(tmp_path):
    out = tmp_path / "out"
    convert(write_texts(tmp_path / "old", {"train.jsonl": "a", "test.jsonl": "x"}), out, val=0)
    convert(write_texts(tmp_path / "new", {"more.jsonl": "bx", "test.jsonl": "ay"}), out, append=True)
    assert list(map(sorted, texts_by_split(out))) == [list("aab"), [], list("xxy")]


@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("split", ("train_sft", "val_unseen", "testA")),
        ("split", ("unit testing tips", "dev-clean", "sft_test")),
        ("split", ("web dev", "val", "test")),
        ("split", ("non_test", "val", "test")),
        ("Set", ("train2017", "val2017", "test2017")),
        ("subset", ("test tubes", "validation", "test")),
    ],
)
def test_a_row_names_its_split_in_other_words(tmp_path, column, names):
    rows = [{"text": text, column: name} for text, name in zip("abc", names, strict=True)]
    convert(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out")
    assert texts_by_split(tmp_path / "out") == [["a"], ["b"], ["c"]]


def test_rows_name_their_split_beside_a_file_that_names_its_own(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"text": "a", "split": "test"}])
    write_jsonl(tmp_path / "more.jsonl", [{"text": "b"}, {"text": "c", "split": "test"}])
    convert(tmp_path, tmp_path / "out", val=0)
    assert texts_by_split(tmp_path / "out") == [["b", "a"], [], ["c"]]


def test_rows_named_val_beside_a_file_named_train_are_all_of_val(tmp_path):
    write_texts(tmp_path, {"train.jsonl": list(map(str, range(50)))})
    write_jsonl(tmp_path / "more.jsonl", [{"text": "a", "split": "val"}])
    assert convert(tmp_path, tmp_path / "out", val=0.5).val == 1


def test_a_sheet_with_no_split_of_its_own_goes_where_its_file_does(tmp_path):
    (source := tmp_path / "in").mkdir()
    for file, sheets in (("train", ("Train", "Extra", "Dev")), ("test", ("Training manuals", "More"))):
        book = openpyxl.Workbook(write_only=True)
        for name in sheets:
            sheet = book.create_sheet(name)
            sheet.append(["text"])
            sheet.append([name])
        book.save(source / f"{file}.xlsx")
    convert(source, tmp_path / "out")
    assert texts_by_split(tmp_path / "out") == [["Train", "Extra"], ["Dev"], ["Training manuals", "More"]]


def test_a_workbooks_sheets_name_their_splits(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["A note on the data"])
    for name in ("Test", "more", "dev", "train"):
        sheet = book.create_sheet(name)
        sheet.append(["text"])
        sheet.append([name])
    book.save(source := tmp_path / "a.xlsx")
    convert(source, tmp_path / "out")
    assert texts_by_split(tmp_path / "out") == [["more", "train"], ["dev"], ["Test"]]
    assert convert(source, tmp_path / "all", val=0, named_splits=False).train == 4


@pytest.mark.parametrize(
    "name",
    ["all.jsonl", "full_data.jsonl", "trainval.jsonl", "rejected.jsonl", "removed/0.jsonl", "train.json"],
)
def test_a_file_that_repeats_others_or_failed_a_review_stops_the_job(tmp_path, name):
    source = write_texts(tmp_path / "in", {"train.csv": "", "val.jsonl": "v", name: "av"})
    (source / "train.csv").write_text("text\na\n")
    with pytest.raises(UserError, match=f"{name}\n.*--skip"):
        convert(source, tmp_path / "out")
    assert convert(source, tmp_path / "out", skip=[name]).unread_files == [str(source / name)]
    assert texts_by_split(tmp_path / "out") == [["a"], ["v"], []]
    assert convert(source / name, tmp_path / "alone").written == 2


def test_names_that_only_resemble_those_are_read(tmp_path):
    names = ("gpt4all.jsonl", "chosen_rejected.jsonl", "names_removed.jsonl", "trainval.jsonl", "test.jsonl")
    assert (
        convert(write_texts(tmp_path / "in", {name: [name] for name in names}), tmp_path / "out").written == 5
    )


def test_a_compressed_copy_stops_the_job(tmp_path):
    source = write_texts(tmp_path / "in", {"a.jsonl": "a"})
    (source / "a.jsonl.gz").write_bytes(gzip.compress((source / "a.jsonl").read_bytes()))
    with pytest.raises(UserError, match=r"again, in another form:\n.*a\.jsonl\.gz"):
        convert(source, tmp_path / "out")


def test_skip_leaves_out_files_that_a_glob_matches(tmp_path):
    source = write_texts(tmp_path / "in", {"a.jsonl": "a", "b.jsonl": "b"})
    summary = convert(source / "*.jsonl", tmp_path / "out", skip=["b.*"])
    assert (summary.written, summary.unread_files) == (1, [str(source / "b.jsonl")])
    with pytest.raises(UserError, match="Every source is skipped"):
        convert(source / "*.jsonl", tmp_path / "none", skip=["*.jsonl"])


def test_common_voice_is_read_once_and_without_what_failed_review(tmp_path):
    (source := tmp_path / "en").mkdir()
    (source / "clips").mkdir()
    header = "client_id\tpath\tsentence\tup_votes\tdown_votes\taccents\tlocale\tsegment\n"
    accents = "United States English,Midwestern,a little slow,low and rather quiet"
    tables = {"train": "0", "dev": "1", "test": "2", "validated": "0123", "invalidated": "4", "other": "5"}
    for name, clips in tables.items():
        lines = [f"c\t{n}.wav\tClip {n}.\t2\t0\t{accents}\ten\tBenchmark\n" for n in clips]
        (source / f"{name}.tsv").write_text(header + "".join(lines))
    for number in range(6):
        (source / "clips" / f"{number}.wav").write_bytes(audio_bytes(number))
    (source / "reported.tsv").write_text("sentence\tlocale\treason\nClip 9.\ten\tgrammar\n")
    summary = convert(source, tmp_path / "out")
    assert texts_by_split(tmp_path / "out") == [["Clip 0."], ["Clip 1."], ["Clip 2."]]
    assert (summary.rejected, summary.unread_file_count) == (0, 7)
    with pytest.raises(UserError, match=r"/validated\.tsv\n.*/invalidated\.tsv"):
        convert(source / "*.tsv", tmp_path / "by a glob")

    (mine := source / "mine.tsv").write_text("audio\ttext\nclips/0.wav\tMy own words.\n")
    assert convert(mine, tmp_path / "mine").written == 1
    mine.unlink()

    shutil.rmtree(tmp_path / "out")
    for name in ("train", "dev", "test"):  # as in a release that has only the newest clips
        (source / f"{name}.tsv").unlink()
    assert convert(source, tmp_path / "out").written == 4
