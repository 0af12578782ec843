"""`plan`, and looking at one step."""

import json
import os
import re
import subprocess

import pytest
from chat_models import qwen_chat_tokenizer
from click.testing import CliRunner
from local_ray import ENVIRONMENT, local_ray
from planned import write_chats
from shards import noise, sound, write_blend, write_dataset
from source_files import COMMAND

from energon_chatml import AudioTextTaskEncoder, ChatMLTaskEncoder, build_data_loader
from energon_chatml.cli import main


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout if result.exit_code == 0 else result.output


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A blend, the options for it, and the loader that they describe."""
    folder = tmp_path_factory.mktemp("plan")
    write_chats(folder / "web", [*range(1, 100), 500], shard_size=30)
    write_chats(folder / "maths", range(100, 120))
    qwen_chat_tokenizer().save_pretrained(folder / "tokenizer")
    blend = write_blend(folder / "blend.yaml", web=3, maths=1)
    options = [
        blend,
        "--processor",
        folder / "tokenizer",
        "--seq-length",
        256,
        "--global-batch-size",
        8,
        "--seed",
        5,
    ]
    encoder = ChatMLTaskEncoder(folder / "tokenizer", seq_length=256)
    return options, lambda **settings: build_data_loader(
        blend, encoder, batch_size=8, pack=True, seed=5, num_workers=0, **settings
    )


def test_the_plan_is_what_training_gets(job, tmp_path):
    options, new_loader = job
    summary = json.loads(
        run("plan", *options, "--epochs", 2, "--ranks", 4, "--step", 3, "--json", "--cache-dir", tmp_path)[1]
    )
    measured = {path: path.stat().st_mtime_ns for path in tmp_path.glob("[lt]*/*/*")}
    batches = list(new_loader(epochs=2, cache_dir=tmp_path))
    assert measured and measured == {path: path.stat().st_mtime_ns for path in tmp_path.glob("[lt]*/*/*")}
    samples = [sample for batch in batches for sample in batch.samples]
    assert summary["steps"] == len(batches) and 0.9 < summary["busy_share"] < 1
    assert summary["fill"] == sum(sample.tokens for sample in samples) / summary["rows"] / 256
    for dataset, share in zip(summary["datasets"], (0.75, 0.25), strict=True):
        own = [sample for sample in samples if sample.dataset == dataset["dataset"]]
        assert (dataset["samples"], dataset["tokens"]) == (len(own), sum(sample.tokens for sample in own))
        assert dataset["sample_share"] == pytest.approx(share, abs=0.01)
    assert summary["datasets"][0]["skipped"] == {"too_long": 1}
    assert [sample for row in summary["step"] for sample in row] == [
        sample._asdict() for sample in batches[3].samples
    ]


def test_a_step_is_shown_with_each_samples_dataset(job, tmp_path):
    options, new_loader = job
    text, _ = (
        run("plan", *options, "--step", 40)[1],
        run("preview", *options, "--step", 40, "-o", tmp_path / "step.html"),
    )
    page, rows = (tmp_path / "step.html").read_text(), new_loader().plan.step(40)
    assert "1 too_long" in text and page.count("<article") == sum(map(len, rows))
    for sample in (sample for row in rows for sample in row):
        assert (
            f"{sample.dataset}, key {sample.key}: {sample.tokens} tokens" in text
            and f"{sample.dataset}/shard" in page
        )
    assert "numbered from 0 to" in run("plan", *options, "--epochs", 1, "--step", 40)[1]
    run("preview", options[0], "--key", "000003", "-o", tmp_path / "key.html")
    assert all(f"{name}/shard-0.tar" in (tmp_path / "key.html").read_text() for name in ("web", "maths"))


def test_audio_is_planned_through_an_encoder_of_ones_own(tmp_path):
    clips = [{"wav": sound(noise(seconds)), "txt": "Rain"} for seconds in [2] * 9 + [0.5]]
    data = write_dataset(tmp_path / "clips", clips, "audio_text")
    options = ["--encoder", "energon_chatml:AudioTextTaskEncoder", "--global-batch-size", 4, "--step", 1]
    status, text = run("plan", data, *options)
    assert status == 0 and "Steps    3 of 4 rows" in text and "1 too_short" in text and "Busy" not in text
    loader = build_data_loader(data, AudioTextTaskEncoder(), batch_size=4, start_row=4, num_workers=0)
    assert sorted(re.findall(r"key (\d+)", text)) == sorted(next(iter(loader)).sample_keys)


def test_measuring_on_ray(job, tmp_path):
    options, _ = job
    with local_ray() as (address, _):
        command = [*COMMAND, "plan", *map(str, options), "--ray", address, "--cache-dir", tmp_path]
        on_ray = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert on_ray.stdout == run("plan", *options)[1], on_ray.stderr
    assert len(list(tmp_path.glob("lengths-*/*/*"))) == 5
