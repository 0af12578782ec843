"""The output of `convert` and `prepare`, as Energon and Megatron-Bridge see it."""

import contextlib
import io
import json
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import webdataset
import yaml
from converted import WORKER, iterate, load
from megatron.energon import BaseWebdatasetFactory, load_dataset
from megatron.energon.epathlib import EPath
from source_files import (
    audio_bytes,
    chat,
    image_bytes,
    moving_pictures,
    run_command,
    write_jsonl,
    write_video,
)

from energon_chatml._energon.names import IS_ENERGON_8
from energon_chatml.convert import convert, prepare
from energon_chatml.errors import UserError


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    for number in range(30):
        (folder / f"{number}.jpg").write_bytes(image_bytes(number, size=(56, 28)))
    write_video(folder / "v.mp4", moving_pictures(20))
    rows = [chat(f"<image>Picture {number}?", id=number, image=f"{number}.jpg") for number in range(30)]
    rows += [chat(id="text"), chat("<video><video>?", id="video", videos=["v.mp4", "v.mp4"])]
    convert(write_jsonl(folder / "rows.jsonl", rows), folder / "out", val=0.3, shard_rows=8)
    return folder / "out"


def database(dataset):
    with contextlib.closing(sqlite3.connect(dataset / ".nv-meta" / "index.sqlite")) as index:

        def described(table):
            """Not the SQL text: Energon 7.3 says twice that keys are unique, and 7.4 once."""
            columns = [row[1:3] for row in index.execute(f"PRAGMA table_info({table})")]
            indexes = {
                (is_unique, *(row[2] for row in index.execute(f"PRAGMA index_info({name})")))
                for _, name, is_unique, *_ in index.execute(f"PRAGMA index_list({table})").fetchall()
            }
            return columns, indexes, sorted(index.execute(f"SELECT * FROM {table}"))

        tables = index.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {table: described(table) for (table,) in tables}


def test_the_index_is_what_energon_makes_of_the_same_tars(dataset, tmp_path):
    info = json.loads((dataset / ".nv-meta" / ".info.json").read_text())
    names = [path.name for path in sorted(dataset.glob("*.tar"))]
    for name in names:
        shutil.copy(dataset / name, tmp_path)
    BaseWebdatasetFactory.prepare_dataset(tmp_path, names, split_parts_ratio=[("train", 1)], workers=1)
    assert list(json.loads((tmp_path / ".nv-meta" / ".info.json").read_text()).items()) == list(info.items())
    assert list(info["shard_counts"]) == names
    assert database(dataset) == database(tmp_path)
    for name in names:
        assert (dataset / f"{name}.idx").read_bytes() == (tmp_path / f"{name}.idx").read_bytes()


def test_the_tars_are_what_tarfile_writes(dataset):
    ours = (dataset / "train-000000.tar").read_bytes()
    with (
        tarfile.open(fileobj=io.BytesIO(ours)) as tar,
        tarfile.open(fileobj=(plain := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as copy,
    ):
        for member in tar:
            fresh = tarfile.TarInfo(member.name)
            fresh.size = member.size
            copy.addfile(fresh, tar.extractfile(member))
    assert plain.getvalue().rstrip(b"\0") == ours.rstrip(b"\0") and ours.endswith(bytes(1024))


def test_energon_loads_every_sample_once(dataset):
    samples = {
        json.loads(s.conversation)["id"]: s for split in ("train", "val") for s in load(dataset, split)
    }
    assert samples.keys() == {*range(30), "text", "video"}
    assert [image.shape for image in samples[7].imgs] == [(3, 28, 56)]
    assert [len(frames) for frames in samples["video"].videos] == [4, 4]


def test_energon_info(dataset):
    output = subprocess.check_output([Path(sys.executable).with_name("energon"), "info", dataset], text=True)
    assert "32 samples" in output and "ChatMLSample" in output


def metadataset(folder, splits):
    recipe = {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@pytest.mark.skipif(IS_ENERGON_8, reason="Energon 8 has no joins")
def test_two_conversions_join_by_row(tmp_path):
    for name, shard_rows in {"en": 4, "de": 13}.items():
        source = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name} {n}"} for n in range(20)])
        convert(source, tmp_path / name, val=0, shard_rows=shard_rows)
    joiner = {"__module__": __name__, "__function__": "join_texts"}
    recipe = metadataset(tmp_path, {"train": {"join": [{"path": "en"}, {"path": "de"}], "joiner": joiner}})
    load_dataset(EPath(recipe)).prepare()
    found = load_dataset(recipe).get_datasets(training=False, split_part="train", worker_config=WORKER)
    pairs = [sample.conversation for sample in iterate(found.datasets[0].dataset)]
    assert pairs == [(f"en {n}", f"de {n}") for n in range(20)]


def join_texts(first, second):
    first.conversation = tuple(json.loads(sample.conversation)["text"] for sample in (first, second))
    return first


BRIDGE_SCRIPT = """
import json, sys
import transformers
from bridge import import_bridge, qwen_vl_task_encoder_class
from megatron.energon import WorkerConfig, get_loader, get_val_dataset
from qwen import qwen_tokenizer
from importlib.metadata import distribution

import_bridge("data.energon.base_energon_datamodule")  # puts Bridge's guard on what a YAML may name
tokenizer = qwen_tokenizer()
processor = transformers.Qwen2_5_VLProcessor(
    transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor(),
    chat_template=distribution("trl").locate_file("trl/chat_templates/qwen2_5_vl.jinja").read_text(),
)
refuse = lambda error, *_: print("refused:", error)
worker = WorkerConfig(rank=0, world_size=1, num_workers=0, global_error_handler=refuse)
for split in ("train", "val", "test"):
    batches = get_val_dataset(
        sys.argv[1], split_part=split, batch_size=1, worker_config=worker,
        task_encoder=qwen_vl_task_encoder_class()(tokenizer, processor, min_pixels=784),
    )
    for batch in get_loader(batches):
        trained = batch["labels"][batch["loss_mask"] > 0]
        print(json.dumps([tokenizer.decode(batch["input_ids"][0]), tokenizer.decode(trained)]))
"""


@pytest.mark.skipif(IS_ENERGON_8, reason="Bridge 0.8's own encoder can't be imported on Energon 8")
def test_bridges_own_encoder_reads_the_shards_and_trains_no_bad_answer(dataset, tmp_path):
    spans = [{"text": "Bad.", "train": False}, {"text": "Hello"}]
    masked = {"from": "gpt", "value": "Bad.", "train": False}
    good = [chat(label=True), chat(rejected_response="Bad.")]
    bad = [chat(answer="Bad.", label=False), chat(answer=spans), chat(answer="Bad.", loss_scale=0.1)]
    bad.append({"conversations": [chat()["conversations"][0], masked, *chat()["conversations"]]})
    convert(write_jsonl(tmp_path / "judged.jsonl", good + bad), tmp_path / "judged", val=0)
    splits = {split: {"path": str(dataset), "dataset_config": "bridge.yaml"} for split in ("train", "val")}
    splits["test"] = {"path": "judged", "dataset_config": "bridge.yaml", "split_part": "train"}
    # In a process of its own, because importing Bridge changes Energon for good.
    command = [sys.executable, "-c", BRIDGE_SCRIPT, metadataset(tmp_path, splits)]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    batches = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("[")]
    assert result.stdout.count("refused:") == len(bad) and not any("Bad." in text for text, _ in batches)
    assert len(batches) == 32 + len(good) and all(
        trained.startswith("Hello<|im_end|>") for _, trained in batches
    )
    assert sum("<|image_pad|><|vision_end|>Picture" in text for text, _ in batches) == 30
    assert sum(text.count("<|vision_start|><|video_pad|>") for text, _ in batches) == 2


def write_tars(folder, names, parts):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        with webdataset.TarWriter(str(folder / name), encoder=False) as writer:
            for index in range(2):
                writer.write({"__key__": f"{name[:-4]}-{number}-{index}".replace("/", "-"), **parts})


CHAT = json.dumps(chat("<image>Hi")).encode()
PICTURED = {"jpg": image_bytes(0), "txt": b"a cat"}


@pytest.mark.parametrize(
    ("parts", "sample_class"),
    [
        ({"json": CHAT, "jpgs": pickle.dumps([image_bytes(0)])}, "ChatMLSample"),
        ({"conversation.json": CHAT, "image.png": image_bytes(0, "PNG")}, "ChatMLSample"),
        ({**PICTURED, "json": b'{"width": 32}'}, "CaptionedImageSample"),
        ({"flac": audio_bytes(0, "FLAC"), "json": b'{"text": "rain"}'}, "AudioTextSample"),
    ],
)
def test_prepare_chooses_the_factory_and_leaves_no_split_empty(tmp_path, parts, sample_class):
    write_tars(tmp_path, ["a.tar", "b.tar", "sub/c.tar"], parts)
    assert prepare(tmp_path).samples_by_split == {"train": 4, "val": 2, "test": 0}
    assert [type(sample).__name__ for sample in load(tmp_path, "val")] == [sample_class] * 2


def test_prepare_keeps_what_the_user_wrote(tmp_path):
    write_tars(tmp_path, ["train-0.tar", "validation-0.tar", "latest.tar"], PICTURED)
    assert prepare(tmp_path).samples_by_split == {"train": 4, "val": 2, "test": 0}
    (tmp_path / ".nv-meta" / "dataset.yaml").write_text("# mine")
    (tmp_path / ".nv-meta" / "split.yaml").write_text(
        "split_parts: {train: [latest.tar], dev: ['train-{0..1}.tar']}"
    )
    summary = prepare(tmp_path)
    assert (summary.sample_type, summary.samples_by_split) == (None, {"train": 4, "dev": 2})
    assert (tmp_path / ".nv-meta" / "dataset.yaml").read_text() == "# mine"
    assert prepare(tmp_path, overwrite=True).sample_type == "captioned-image"
    assert len(load(tmp_path)) == 4


def test_the_prepare_command_puts_a_lone_shard_in_train(tmp_path):
    write_tars(tmp_path, ["a.tar"], PICTURED)
    result = run_command("prepare", tmp_path)
    assert result.stdout.startswith("Indexed 1 shard: 2 train, 0 val"), result.stderr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data, first: data[:3000], "b.tar is cut short"),
        (lambda data, first: data[:2000] + bytes(512), "b.tar is cut short"),
        (lambda data, first: b"", "b.tar is cut short"),
        (lambda data, first: bytes(10240), "b.tar holds no sample"),
        (lambda data, first: first, 'two samples have the key "a-0-0"'),
    ],
)
def test_prepare_names_a_bad_shard(tmp_path, spoil, message):
    write_tars(tmp_path, ["a.tar", "b.tar"], PICTURED)
    (tmp_path / "b.tar").write_bytes(
        spoil((tmp_path / "b.tar").read_bytes(), (tmp_path / "a.tar").read_bytes())
    )
    with pytest.raises(UserError, match=message):
        prepare(tmp_path)
    assert not (tmp_path / ".nv-meta" / "dataset.yaml").exists()


def test_prepare_lists_parts_that_it_does_not_know(tmp_path):
    write_tars(tmp_path, ["a.tar"], {"npz": b""})
    with pytest.raises(UserError, match=r"\['npz'\], which match no sample type"):
        prepare(tmp_path)
