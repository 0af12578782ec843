"""What we assume of Energon's insides, and our encoders under its own loaders. CI runs this on 7 and on 8."""

import io
import itertools
import os
import shutil
import tarfile
from collections import Counter

import numpy as np
import pytest
from chat_models import qwen_processor
from megatron import energon
from megatron.energon.epathlib import EPath
from planned import text_encoder, write_chats, write_recipe
from resuming import same
from shards import chat, energon_config, jpeg, write_blend, write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml._energon.names import IS_ENERGON_8, restore_key
from energon_chatml._energon.stock import InterleavedReader
from energon_chatml.encoders import packing
from energon_chatml.report.datasets import open_split

only_in_8 = pytest.mark.skipif(not IS_ENERGON_8, reason="Energon 7 doesn't have this")


def stock_dataset(path, encoder, num_workers=0, **settings):
    defaults = {"batch_size": 1, "shuffle_buffer_size": 20, "max_samples_per_sequence": None}
    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=num_workers)
    return energon.get_train_dataset(path, worker_config=config, task_encoder=encoder, **defaults | settings)


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("added_bytes", [0, 100_000])  # large samples are read part by part
def test_our_tar_reader_equals_energons(tmp_path, tar_format, added_bytes):
    keys = ["plain", "in/a.folder/key", "ключ", "folder/" * 16 + "long", "excluded", "last"]
    write_dataset(tmp_path, [{"json": []}] * len(keys))
    offsets = []
    with tarfile.open(tmp_path / "shard-0.tar", "w", format=tar_format) as tar:
        for size, key in zip((0, 511, 512, 513, 1, 5000), keys, strict=True):
            offsets.append(tar.offset)
            for part in ("json", "unwanted", "left.jpg"):
                member = tarfile.TarInfo(f"{key}.{part}")
                member.size, member.mtime = size + added_bytes, 1.5
                tar.addfile(member, io.BytesIO(os.urandom(member.size)))
        np.array([*offsets, tar.offset], np.uint64).tofile(tmp_path / "shard-0.tar.idx")
    split = tmp_path / ".nv-meta/split.yaml"
    split.write_text(split.read_text().replace("exclude: []", "exclude: [shard-0.tar/excluded]"))
    [dataset] = open_split(tmp_path, "train")
    sampler = energon.BaseWebdatasetFactory.build(dataset.factory).dataset
    stock = [sampler.restore_sample(restore_key(index)).data for index in range(6)]
    ours = [dataset.parts(index) for index in range(6)]
    assert ours == (stock if IS_ENERGON_8 else [parts for (parts,) in stock])
    assert ours[4] is None and ours[5]["__key__"] == "last"


def test_a_members_settings_reach_the_dataset_and_its_samples(tmp_path):
    write_chats(tmp_path / "data", [1])
    recipe = write_recipe(
        tmp_path / "blend.yaml", blend=[{"path": "data", "weight": 2, "subflavors": {"source": "web"}}]
    )
    [dataset] = open_split(recipe, "train")
    [item] = text_encoder().items_of(dataset.load(dataset.parts(0)))
    assert item.origin[:4] == ("data", "shard-0.tar", "000000", {"source": "web"}) and dataset.tags == {
        "source": "web"
    }


def test_stock_energon_is_fair_on_a_converted_dataset(short_then_long, tmp_path):
    def times_seen(path):
        dataset = stock_dataset(path, text_encoder(2048), num_workers=2, packing_buffer_size=100)
        keys = [
            key for batch in itertools.islice(energon.get_loader(dataset), 310) for key in batch.sample_keys
        ]
        return sum(int(key) < 600 for key in keys) / 600, sum(int(key) >= 600 for key in keys) / 600

    short, long = times_seen(short_then_long)
    assert short == pytest.approx(long, rel=0.1) and long > 1.8
    older = shutil.copytree(short_then_long, tmp_path / "older")
    (older / ".nv-meta/energon_chatml.json").write_text('{"format": 1, "type": "chat"}')
    short, long = times_seen(older)
    assert short > 4 * long  # its order is as it was, which is what its stored checkpoints mean


@pytest.mark.parametrize("used", [range(0), range(1), range(3, 50), range(7, 70_000)])
def test_interleaving_keeps_each_sample_of_a_subset(used):
    class Numbers:
        def __getitem__(self, index):
            return {"index": index}

    reader = InterleavedReader(Numbers(), used)
    assert sorted(reader[index]["index"] for index in used) == list(used)


def test_stock_energon_packs_images_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_MAX_BUFFERED_MEDIA_BYTES", 3500)  # about half of the images
    samples = [
        chat("?", " word" * number, images=[jpeg(150, 120, number)] * (number % 2)) for number in range(1, 40)
    ]
    write_dataset(tmp_path, samples)
    (tmp_path / ".nv-meta/energon_chatml.json").write_text('{"interleaved": true}')
    encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=192)
    first, second = (
        energon.get_savable_loader(stock_dataset(tmp_path, encoder, packing_buffer_size=12)) for _ in range(2)
    )
    batches = iter(first)
    assert sum(len(batch["image_grid_thw"]) for batch in itertools.islice(batches, 5)) > 0
    second.restore_state_rank(first.save_state_rank())
    assert same(list(itertools.islice(second, 12)), list(itertools.islice(batches, 12)))


@only_in_8
def test_a_recipe_that_weighs_tokens(tmp_path):
    write_chats(tmp_path / "short", [1] * 20)
    write_chats(tmp_path / "long", [200] * 20, first_key=100)
    members = [{"path": "short", "weight": 1}, {"path": "long", "weight": 1}]
    recipe = write_recipe(tmp_path / "blend.yaml", blend=members, blend_weight_unit="tokens")
    planned = build_data_loader(recipe, text_encoder(), batch_size=1, num_workers=0)
    for loader in (planned, energon.get_loader(stock_dataset(recipe, text_encoder()))):
        tokens = Counter()
        for batch in itertools.islice(loader, 400):
            tokens[batch.sample_keys[0] < "000100"] += int(batch["cu_seqlens"][0, 1])
        assert tokens[True] / tokens.total() == pytest.approx(0.5, abs=0.05)


@only_in_8
def test_a_filter_index(tmp_path):
    data = write_chats(tmp_path / "data", range(1, 31), shard_size=10)
    (data / ".nv-meta/energon_chatml.json").write_text('{"interleaved": true}')
    recipe = write_recipe(tmp_path / "blend.yaml", path="data", filter="chosen")
    for kept in ([2, 3, 11, 25, 29], [0, 4, 12, 13, 14]):
        for earlier in data.glob(".nv-meta/*chosen*"):
            earlier.unlink()
        energon.build_filter_index_from_global_indexes(data, "chosen", kept)
        planned = build_data_loader(recipe, text_encoder(), batch_size=2, epochs=1, num_workers=0)
        stock = energon.get_loader(stock_dataset(recipe, text_encoder(), repeat=False))
        for loader in (planned, stock):
            assert sorted(int(key) for batch in loader for key in batch.sample_keys) == kept


@pytest.mark.skipif(IS_ENERGON_8, reason="Energon 8 has no joins")
def test_a_joined_dataset_resumes_in_another_folder(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("joined")
    for name, part, config in (
        ("images", {"jpg": jpeg()}, energon_config("ImageSample", image="jpg")),
        ("captions", {"txt": "A caption"}, energon_config("TextSample", text="txt")),
    ):
        write_dataset(tmp_path / name, [part] * 5, config)
        energon.BaseWebdatasetFactory.prepare_dataset(
            tmp_path / name, ["shard-0.tar"], split_parts_ratio=[("train", 1)], workers=1
        )
    joiner = {"__module__": __name__, "__function__": "captioned"}
    recipe = write_recipe(
        tmp_path / "join.yaml", join=[{"path": "images"}, {"path": "captions"}], joiner=joiner
    )
    energon.prepare_metadataset(EPath(recipe))
    encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=192)
    loader = build_data_loader(recipe, encoder, batch_size=5, epochs=1)
    state, [batch] = loader.save_state_rank(), loader
    assert len(batch["image_grid_thw"]) == len(set(batch.sample_keys)) == 5

    copied = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "copy") / "join.yaml"
    energon.prepare_metadataset(EPath(copied))
    resumed = build_data_loader(copied, encoder, batch_size=5, epochs=1)
    resumed.restore_state_rank(state)
    assert same(list(resumed), [batch])


def captioned(image, text):
    return energon.CaptioningSample.derive_from(image, image=image.image, caption=text.text)


def test_energons_own_samples_blend_in_under_a_megatron_trainers_settings(tmp_path):
    folder, photo, encoder = tmp_path, jpeg(), ChatMLTaskEncoder(qwen_processor(), seq_length=192)
    write_dataset(
        folder / "captions",
        [{"jpg": photo, "txt": "A caption"}],
        energon_config("CaptioningSample", image="jpg", caption="txt"),
    )
    vqa = energon_config("VQASample", image="jpg", context="json[q]", answers="json[a]")
    write_dataset(
        folder / "vqa", [{"jpg": photo, "json": {"q": "<image>\nWhat?", "a": ["An answer", "Other"]}}], vqa
    )
    write_dataset(folder / "text", [{"txt": "A document"}], energon_config("TextSample", text="txt"))
    with pytest.warns(Warning, match="deprecated"):
        dataset = energon.get_train_dataset(
            write_blend(folder / "stock.yaml", captions=1, vqa=1, text=1),
            worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=0),
            task_encoder=encoder,
            batch_size=1,
            shuffle_buffer_size=None,
            max_samples_per_sequence=None,
            image_decode="pil",
        )
    seen = {
        (
            encoder.tokenizer.decode(batch["labels"][batch["loss_mask"] == 1]),
            len(batch["image_grid_thw"]),
        )
        for batch in itertools.islice(energon.get_loader(dataset), 20)
    }
    assert seen == {("A caption<|im_end|>", 1), ("An answer<|im_end|>", 1), (" document<|im_end|>", 0)}
