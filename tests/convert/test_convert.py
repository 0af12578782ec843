"""What `convert` stores for each kind of row, and what it rejects."""

import base64
import json
import os
import random
import select
import socket

import pyarrow
import pyarrow.parquet
import pytest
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

from energon_chatml.convert import convert, references
from energon_chatml.errors import UserError

A, B, C = (image_bytes(seed) for seed in range(3))


@pytest.fixture
def folder(tmp_path):
    for name, data in {"a.jpg": A, "b.jpg": B, "c.JPG": C, "a.wav": audio_bytes(0)}.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def converted(folder, rows, **options):
    summary = convert(write_jsonl(folder / "rows.jsonl", rows), folder / "out", **options)
    assert summary.read == len(rows) == summary.written + summary.rejected
    samples = stored_samples(folder / "out")
    assert summary.written <= len(samples) == summary.train + summary.val
    return samples, rejects_in(summary.rejects_path)


def test_dialects_mix_in_one_file(folder):
    rows = [
        chat("Q", "A"),
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        [
            {"role": "user", "content": [{"type": "text", "value": "Q"}]},
            {"role": "assistant", "content": "A"},
        ],
        {"Instruction": "Q", "Input": "", "Output": "A"},
        {"prompt": "Q", "completion": "A"},
        {"text": "plain", "url": "https://example.org/a", "path": "setup.py"},
    ]
    samples, rejects = converted(folder, rows)
    expected = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert [sample["json"].get("conversations") for sample in samples] == [expected] * 5 + [None]
    assert samples[5]["json"]["text"] == "plain" and not rejects


def test_every_way_to_name_an_image_stores_its_own_bytes(folder):
    (folder / "sub").mkdir()
    (folder / "sub" / "d.jpg").write_bytes(gif := image_bytes(3, "GIF"))
    uri = f"data:image/jpeg;base64,{base64.b64encode(B).decode()}"
    typed = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "Q"}]
    cases = [
        (chat(id=1, image="a.jpg"), [A]),
        (chat("<image> or <image>?", id="b", image=["b.jpg", str(folder / "a.jpg")]), [B, A]),
        (chat(id=3), None),
        (chat(id="a.1", images=[uri, "c"]), [B, C]),
        (chat(id="a.2", image=(folder / "a.jpg").as_uri()), [A]),
        (chat(id="7", image="sub\\d.jpg"), [gif]),
        (chat(typed, id="7"), [B]),
        ({"id": 8, "file_name": "a.jpg", "question": "Q", "answer": "A"}, [A]),
    ]
    samples, _ = converted(folder, [row for row, _ in cases])
    assert [(s["json"]["id"], s.get("jpgs")) for s in samples] == [(row["id"], jpgs) for row, jpgs in cases]


def test_bad_rows_are_listed_and_good_ones_written(folder, monkeypatch):
    monkeypatch.setattr(references, "MAX_FILE_BYTES", 50_000)
    (folder / "cut.jpg").write_bytes(A[: len(A) * 3 // 4])
    (folder / "cut.png").write_bytes(image_bytes(0, "PNG")[:-200])
    (folder / "cut.wav").write_bytes(audio_bytes(0)[:3000])
    (folder / "huge.jpg").write_bytes(A + bytes(50_000))
    os.mkfifo(folder / "pipe.jpg")
    cases = [
        (chat(image="gone.jpg"), "missing_file", "gone.jpg"),
        (chat(image="nul\0.jpg"), "missing_file", "--media-root"),
        (chat(image="cut.jpg"), "damaged_image", "cut.jpg"),
        (chat(image="cut.png"), "damaged_image", "cut.png"),
        (chat(audio="cut.wav"), "damaged_audio", "cut.wav"),
        (chat(video="a.wav"), "damaged_video", "a.wav"),
        (chat(image="huge.jpg"), "too_large", "the limit is 50,000"),
        (chat(image="pipe.jpg"), "unreadable_file", "not a regular file"),
        (chat(video="pipe.jpg"), "unreadable_file", "not a regular file"),
        (chat(image=True), "malformed_row", "must be a path"),
        (chat("<image><image><image>", images=["a.jpg", "b.jpg"]), "media_mismatch", "3 <image> tags"),
        ({"frage": "Q", "antwort": "A"}, "unknown_dialect", "['frage', 'antwort']"),
        (5, "malformed_row", "JSON object"),
    ]
    samples, rejects = converted(folder, [chat(), *(row for row, _, _ in cases), chat(image="a.jpg")])
    assert len(samples) == 2
    for line, (reject, (_, reason, words)) in enumerate(zip(rejects, cases, strict=True), 2):
        assert (reject["file"], reject["line"], reject["reason"]) == (
            str(folder / "rows.jsonl"),
            line,
            reason,
        )
        assert words in reject["message"]


def test_a_url_is_never_fetched(folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        _, rejects = converted(folder, [chat(), chat(image=url), chat(video=url), chat(audio=url)])
        assert select.select([server], [], [], 0)[0] == []
    assert [reject["reason"] for reject in rejects] == ["url"] * 3


@pytest.mark.parametrize("sample_type", ["chat", "captioned-image", "audio-text"])
def test_no_row_however_odd_stops_the_job(folder, sample_type):
    rng = random.Random(sample_type)
    names = """id image images video audio file_name caption text conversations messages role content value
        from type system tools history instruction output weight bytes path url"""
    leaves = [
        None,
        0,
        1.5,
        True,
        "",
        " ",
        "a.jpg",
        "a.wav",
        ".",
        "user",
        "gpt",
        "<image>",
        "data:;base64,A",
        "file://[",
    ]

    def value(depth):
        if depth > 2 or rng.random() < 0.5:
            return rng.choice(leaves)
        if rng.random() < 0.5:
            return [value(depth + 1) for _ in range(rng.randrange(3))]
        return fields(depth + 1)

    def fields(depth):
        return {name: value(depth) for name in rng.sample(names.split(), rng.randrange(4))}

    bases = [chat(), {"image": "a.jpg", "caption": "c"}, {"audio": "a.wav", "text": "t"}, {}]
    # The first rows are plain, or an odd key among them would stop the job with a question.
    rows = [{}] * 200 + [rng.choice(bases) | fields(0) for _ in range(3000)]
    samples, rejects = converted(folder, rows, sample_type=sample_type)
    assert samples and rejects


def test_videos_from_a_file_a_folder_and_a_list(folder):
    write_video(folder / "clip.mp4", moving_pictures(20))
    (folder / "frames").mkdir()
    for name, data in {"1.jpg": A, "10.jpg": C, "2.jpg": B, "._1.jpg": b"", "notes.txt": b""}.items():
        (folder / "frames" / name).write_bytes(data)
    rows = [chat(video="clip"), chat(video="frames"), chat(video=["a.jpg", "b.jpg"] * 4, audio="a.wav")]
    (file, from_folder, listed), _ = converted(folder, rows, max_frames=4)
    assert (len(file["videos"][0]), file["json"]["video_timestamps"]) == (4, [[0, 0.5, 1, 1.5]])
    assert (from_folder["videos"], from_folder["json"]["video_timestamps"]) == ([[A, B, C]], [[0, 0.5, 1]])
    assert (listed["videos"], listed["json"]["video_timestamps"]) == ([[A] * 4], [[0, 1, 2, 3]])
    assert listed["wavs"] == [audio_bytes(0)]


def test_parquet_with_embedded_images(folder):
    parts = [
        {"type": "image", "text": None, "image_url": None},
        {"type": "text", "text": "Q", "image_url": None},
    ]
    answer = [{"type": "text", "text": "A", "image_url": None}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
    images = [{"bytes": A, "path": "elsewhere.jpg"}, {"bytes": None, "path": "b.jpg"}]
    rows = [{"messages": messages, "images": [image]} for image in images]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    convert(folder, folder / "out")
    samples = stored_samples(folder / "out")
    assert [sample["jpgs"] for sample in samples] == [[A], [B]]
    assert samples[0]["json"]["conversations"][0]["content"] == [
        {"type": "image"},
        {"type": "text", "text": "Q"},
    ]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "image,caption\na.jpg,007\nb.jpg,\n", None),
        ("a.tsv", "Image_ID\tText\na\t007\nb\t\n", None),
        ("a.jsonl", '{"file_name": "a.jpg", "text": "007"}\n{"file_name": "b.jpg"}', None),
        ("a.json", '[{"id": "a", "caption": ["007"]}, {"id": "b", "caption": null}]', None),
        ("a.csv", "Captions\nimage,Titel\na.jpg,007\nb.jpg,\n", {"caption": "titel"}),
        ("a.csv", "Bild;Titel;caption\na.jpg;007;no\nb.jpg;;no\n", {"image": "Bild", "caption": "Titel"}),
    ],
)
def test_captioned_images(folder, name, text, columns):
    (folder / "lists").mkdir()
    (folder / "lists" / name).write_text(text)
    summary = convert(folder / "lists" / name, folder / "out", media_root=folder, columns=columns)
    assert summary.sample_type == "captioned-image"
    assert [(s["jpg"], s["json"]["caption"]) for s in stored_samples(folder / "out")] == [
        (A, "007"),
        (B, None),
    ]


def test_a_caption_is_never_dropped_unseen(folder):
    rows = [{"image": "a.jpg", "caption": "c"}] * 3 + [
        {"image": "a.jpg", "description": "d"},
        chat(image="a.jpg"),
    ]
    _, rejects = converted(folder, rows)
    for reject, words in zip(rejects, ["--column caption=NAME", "it is a chat"], strict=True):
        assert words in reject["message"]
    assert convert(folder / "rows.jsonl", folder / "bare", columns={"caption": ""}).written == 4


def test_a_folder_of_images_with_the_output_inside_it(folder):
    (folder / "a.wav").unlink()
    (folder / "a.txt").write_text("\ufeffa cat\r\n")
    (folder / "a.json").write_text('{"width": 32}')
    assert convert(folder, folder / "out") == convert(folder, folder / "out")
    assert [(s["jpg"], *s["json"].values()) for s in stored_samples(folder / "out")] == [
        (A, "a", "a cat"),
        (B, "b", None),
        (C, "c", None),
    ]


def test_an_audio_manifest(folder):
    (folder / "b.flac").write_bytes(flac := audio_bytes(1, "FLAC"))
    data = [{"wav": "a.wav", "caption": "rain"}, {"wav": "b.flac", "caption": "wind"}, {"wav": "a.wav"}]
    (folder / "m.json").write_text(json.dumps({"num_data": 3, "data": data}))
    summary = convert(folder / "m.json", folder / "out")
    assert (summary.sample_type, summary.rejected_by_reason) == ("audio-text", {"unknown_dialect": 1})
    stored = [(sample["wav"], sample["json"]["text"]) for sample in stored_samples(folder / "out")]
    assert stored == [(audio_bytes(0), "rain"), (flac, "wind")]


def test_rows_that_share_any_image_stay_on_one_side(tmp_path):
    rng = random.Random(0)
    for number in range(600):
        (tmp_path / f"{number}.jpg").write_bytes(image_bytes(number, size=(8, 8)))
    rows = [
        chat(id=n, images=[f"{rng.randrange(600)}.jpg" for _ in range(rng.randint(1, 2))]) for n in range(400)
    ]
    converted(tmp_path, rows, val=0.4, shard_rows=50)
    train, val = (
        {image for sample in stored_samples(tmp_path / "out", split) for image in sample["jpgs"]}
        for split in ("train", "val")
    )
    assert len(val) > 50 and len(train) > 200 and not train & val


def test_the_split_follows_from_content_and_not_from_order(tmp_path):
    rows = [{"text": f"document {number}"} for number in range(5000)]
    chosen = []
    for name, ordered in {"a": rows, "b": rows[::-1]}.items():
        convert(write_jsonl(tmp_path / f"{name}.jsonl", ordered), tmp_path / name)
        chosen.append({sample["json"]["text"] for sample in stored_samples(tmp_path / name, "val")})
    assert chosen[0] == chosen[1] and 25 < len(chosen[0]) < 80


def test_train_is_never_empty(folder):
    converted(folder, [chat(image="a.jpg"), chat(image="b.jpg"), chat(image="a.jpg")], val=0.999999)
    assert [sample["jpgs"] for sample in stored_samples(folder / "out", "train")] == [[A], [A]]
    assert [sample["jpgs"] for sample in stored_samples(folder / "out", "val")] == [[B]]


def test_when_nothing_converts_the_mended_command_may_reuse_the_folder(folder):
    (folder / "lists").mkdir()
    source = write_jsonl(folder / "lists" / "a.jsonl", [chat(image="a.jpg")])
    with pytest.raises(UserError, match=r"None of the 1 rows(.|\n)*line 1: there is no"):
        convert(source, folder / "out")
    assert not (folder / "out" / ".nv-meta").exists()
    assert convert(source, folder / "out", media_root=folder).written == 1


@pytest.mark.parametrize(
    "options",
    [{"val": 1}, {"fps": 0}, {"max_frames": 0}, {"shard_rows": 0}, {"workers": 0}, {"columns": {"x": "y"}}],
)
def test_a_wrong_setting_is_refused(folder, options):
    with pytest.raises(UserError, match=r"must|can't be mapped"):
        converted(folder, [chat()], **options)


def test_the_command_counts_by_reason_and_fails_past_the_limit(folder):
    source = write_jsonl(folder / "a.jsonl", [chat(), chat(), chat(), chat(image="gone.jpg")])
    result = run_command("convert", source, "-o", folder / "out")
    assert "Read 4 rows: 3 written, 1 rejected." in result.stdout and "1  missing_file" in result.stdout
    assert "a.jsonl, line 4: there is no" in result.stdout
    assert result.returncode == 1 and "25.0% of the rows were rejected" in result.stderr
    assert run_command("convert", source, "-o", folder / "out", "--max-rejects", "0.25").returncode == 0
