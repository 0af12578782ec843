import json
import os
import pickle
import random

import pytest
import torch
from chat_models import qwen_processor
from click.testing import CliRunner
from shards import chat, energon_config, jpeg, noise, sound, write_blend, write_dataset, write_tar

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.cli import main

PHOTO, WAV = jpeg(200, 150), sound(noise(2))
GOOD = chat("<image><video><audio>", "All", images=[PHOTO], videos=[[jpeg()] * 3], audios=[WAV])


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in arguments else result.output


def test_one_planted_fault_of_each_kind_and_nothing_else(tmp_path):
    middle = len(PHOTO) * 2 // 3
    faults = {
        "damaged_image": chat("a", "b", images=[PHOTO[:middle] + PHOTO[-2:]]),  # only decoding shows it
        "damaged_video": {**chat("a", "b"), "mp4": b"not a video"},
        "damaged_audio": chat("a", "b", audios=[WAV[:9000]]),
        "damaged_part": {**chat("a", "b"), "jpgs": pickle.dumps([PHOTO])[:-9]},
        "unsafe_pickle": {**chat("a", "b"), "jpgs": pickle.dumps([os.getcwd])},
        "needs_media_root": chat("a", "b", images=["a.jpg"]),
        "media_mismatch": chat("<image><image>", "b", images=[PHOTO]),
        "malformed_row": {"json": "{"},
        "missing_part": {"jpgs": pickle.dumps([PHOTO])},
        "nothing_to_train": chat("Unanswered"),
    }
    write_dataset(tmp_path, [*faults.values(), *[GOOD] * 60], shard_size=10, splits=("train",))
    os.truncate(tmp_path / "shard-1.tar", (tmp_path / "shard-1.tar").stat().st_size * 55 // 100)
    write_tar(tmp_path / "shard-2.tar", [GOOD] * 11)
    write_tar(tmp_path / "shard-3.tar", [GOOD] * 5)
    (tmp_path / "shard-4.tar").unlink()
    (tmp_path / "shard-5.tar.idx").unlink()
    write_tar(tmp_path / "new.tar", [GOOD])

    status, report = check(tmp_path, "--json")
    assert status == 1
    assert sorted(
        (problem["reason"], problem["shard"] or "", problem["key"] or "") for problem in report["problems"]
    ) == sorted(
        [
            *((reason, "shard-0.tar", f"{number:06}") for number, reason in enumerate(faults)),
            ("cut_shard", "shard-1.tar", ""),
            *(("stale_index", name, "") for name in ("shard-2.tar", "shard-3.tar", "shard-5.tar", "new.tar")),
            ("missing_shard", "shard-4.tar", ""),
            ("empty_split", "", ""),
        ]
    )
    assert report["samples"] == {"train": 25}
    assert "shard-0.tar, key 000000: damaged_image: " in check(tmp_path)[1]


def test_every_sample_type_in_a_metadataset(tmp_path):
    write_dataset(
        tmp_path / "chats", [GOOD] * 3, {"__module__": "elsewhere", "__class__": "ChatMLWebdataset"}
    )
    write_dataset(tmp_path / "pairs", [{"jpg": jpeg(50, 40), "txt": "a"}, {"jpg": PHOTO}], "captioned_image")
    write_dataset(tmp_path / "clips", [{"wav": WAV, "txt": "a"}], "audio_text")
    write_dataset(tmp_path / "images", [{"jpg": PHOTO}], energon_config("ImageSample", image="jpg"))
    blend = write_blend(tmp_path / "blend.yaml", chats=1, pairs=1, clips=1, images=1)
    status, report = check(blend, "--json", "--split", "train")
    assert (status, report["samples"]) == (0, {"train": 7})
    assert {kind: media["count"] for kind, media in report["media"].items()} == {
        "image": 6,
        "video": 3,
        "audio": 4,
    }
    assert report["media"]["image"]["width"] == {"min": 50, "mean": 175, "max": 200, "total": 1050}
    assert check(blend, "--json", "--limit", "4")[1]["samples"] == {"train": 4, "val": 4}
    assert "No problems found." in check(blend)[1]


def test_data_cant_steer_the_terminal(tmp_path):
    write_dataset(tmp_path, [{"\x1b[2J.jpg": b"junk", "json": []}])
    status, output = check(tmp_path)
    assert status == 1 and "\\x1b[2J" in output and "\x1b" not in output


@pytest.mark.parametrize("workers", [1, 2])
def test_the_dry_run_equals_a_real_pass(tmp_path, workers):
    rng, processor = random.Random(0), qwen_processor()
    processor.save_pretrained(tmp_path / "processor")
    samples = [
        chat(
            "Look",
            "word " * rng.randrange(300),
            "More",
            "word " * rng.randrange(99),
            images=[jpeg(rng.randrange(60, 250), 90)] * (n % 3),
        )
        for n in range(120)
    ]
    samples += [{"json": {"text": "A document. " * 200}}, chat("a", "b", images=[PHOTO[:-300]])]
    path = write_dataset(tmp_path / "data", samples)
    options = [
        "--processor",
        tmp_path / "processor",
        "--seq-length",
        256,
        "--pad-multiple",
        4,
        "--workers",
        workers,
    ]
    status, report = check(path, *options, "--json")
    run = report["dry_run"]
    assert (
        status == 1 and "23 of 122 samples can't be used (23 too_long)" in report["problems"][-1]["message"]
    )

    encoder = ChatMLTaskEncoder(processor, seq_length=256, pad_multiple=4)
    batches = list(
        build_data_loader(
            path, encoder, batch_size=1, pack=True, one_pass=True, num_workers=workers, max_unusable=1
        )
    )
    tokens = torch.cat([batch["tokens"] for batch in batches])
    assert run["packs"] == len(batches)
    assert run["text_tokens"] + run["media_tokens"] == (tokens != processor.tokenizer.pad_token_id).sum()
    assert run["media_tokens"] == ((tokens >= 151652) & (tokens <= 151656)).sum()
    assert run["trained_tokens"] == sum(batch["loss_mask"].sum() for batch in batches)
    assert run["changed"] | run["skipped"] == encoder.counts
    assert encoder.counts.keys() == {"truncated", "too_long", "damaged_image"}
    assert sum(one["count"] for one in run["histogram"]) == sum(len(batch.sample_keys) for batch in batches)
    assert "in an epoch" in check(path, *options, "--limit", 5)[1]


def test_a_metadatasets_subsets_and_empty_members(tmp_path):
    write_dataset(tmp_path / "big", [chat("Hi", "Ho")] * 100, shard_size=30)
    write_dataset(tmp_path / "small", [chat("Hi", "Ho")], splits=("train",))
    splits = {
        "train": {"path": "big", "subset": {"range": ["0%", "90%"]}},
        "val": {"blend": [{"path": "big"}, {"path": "small"}]},
    }
    blend = tmp_path / "blend.yaml"
    blend.write_text(
        json.dumps({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits})
    )
    _, report = check(blend, "--json")
    assert report["samples"] == {"train": 90}
    assert [
        f"lists {tmp_path / 'small'} under 'val'" in problem["message"] for problem in report["problems"]
    ] == [True]
    assert (
        len(build_data_loader(blend, ChatMLTaskEncoder(qwen_processor(), seq_length=99), batch_size=2)) == 45
    )
    blend.write_text("splits: [")
    assert "Check its YAML" in check(blend)[1]


def test_a_dry_run_that_trains_nothing_is_a_problem(tmp_path):
    write_dataset(tmp_path, [chat("Hi", "Ho")] * 3)
    status, output = check(tmp_path, "--processor", "openai-community/gpt2", "--seq-length", 99)
    assert status == 1 and "the tokenizer has no chat template" in output
