"""The demo, and the training examples in tools/."""

import finetune_qwen_vl
import numpy as np
import pytest
import torch
import train_audio
import train_clip
import train_flat
from click.testing import CliRunner
from shards import YAMLS, chat, jpeg, sound, write_dataset

from energon_chatml.cli import main


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    result = CliRunner().invoke(main, ["demo", "-o", str(folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder, result.output


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_learns(losses):
    assert np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])


def test_the_demo_shows_each_step_and_keeps_to_its_own_folder(demo):
    folder, output = demo
    for shown in (
        "0 rejected",
        "a video of 8 frames",
        "the first is 'A red circle bounces",
        "cu_seqlens",
        "trains on: ",
    ):
        assert shown in output
    assert "already holds files" in CliRunner().invoke(main, ["demo", "-o", str(folder)]).output


def test_finetuning_qwen_vl(demo):
    assert_learns(finetune_qwen_vl.main(demo[0] / "shapes", demo[0] / "processor"))


def test_training_clip(demo, tmp_path):
    captions = ["red circle", "blue square", "green triangle", "yellow hexagon"] * 2
    samples = [{"jpg": jpeg(seed=n), "txt": f"{n} {text}<"} for n, text in enumerate(captions)]
    assert_learns(
        train_clip.main(write_dataset(tmp_path, samples, "captioned_image"), "google-bert/bert-base-uncased")
    )


def test_training_on_audio_under_lightning(tmp_path):
    samples = [{"wav": sound(0.5 * np.sin(np.arange(32000) / n)), "txt": "A hum"} for n in range(5, 13)]
    assert_learns(train_audio.main(write_dataset(tmp_path, samples, "audio_text")))


def test_training_on_a_flat_blend(demo, tmp_path):
    write_dataset(tmp_path / "chats", [chat("What do you see?", "I see a red circle.")] * 4)
    write_dataset(tmp_path / "documents", [{"json": {"text": "A blue square. " * 60}}] * 4)
    (tmp_path / "blend.yaml").write_text((YAMLS / "blend.yaml").read_text())
    assert_learns(train_flat.main(tmp_path / "blend.yaml", demo[0] / "processor"))
