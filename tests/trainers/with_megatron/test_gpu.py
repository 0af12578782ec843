"""What only a GPU can show. `make gpu` runs this on one; in CI the same code runs on the CPU."""

import itertools

import pytest
import torch
from forked_ranks import forked_ranks
from shards import chat, jpeg, write_dataset
from training_data import write_training_data

from energon_chatml import ChatMLTaskEncoder, build_data_loader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_training_data(folder := tmp_path_factory.mktemp("gpu"))
    # Each batch is large enough to travel in a shared buffer, and there are more batches than buffers.
    write_dataset(folder / "large", [chat("<image>", "red", images=[jpeg(224, 224, n)]) for n in range(160)])
    return folder


@pytest.mark.skipif(DEVICE == "cpu", reason="test_megatron_lm.py runs this on the CPU")
def test_a_real_megatron_step_gives_packed_tokens_their_losses_alone(folder):
    with forked_ranks("megatron_lm_ranks", on_gpu=True) as run:
        (notes,) = run("packed_against_alone", folder)
    tolerance = 0.15  # bfloat16's rounding; a leak moves a loss by over 1
    assert len(notes) == 6 and all(device == DEVICE and deviation < tolerance for device, deviation in notes)


def pixels_of(batch):
    return batch["visual_inputs"].pixel_values if "visual_inputs" in batch else batch["pixel_values"]


@pytest.mark.parametrize("layout", ["megatron", "bridge", "hf"])
def test_batches_reach_the_device_whole_while_their_buffers_are_reused(folder, layout):
    def loader(encoder, num_workers):
        return build_data_loader(folder / "large", encoder, batch_size=2, num_workers=num_workers, epochs=1)

    floats = ChatMLTaskEncoder(folder / "processor", seq_length=128, layout=layout)
    compact, moved = floats.replace(pixels="uint8"), []
    for batch in loader(compact, num_workers=2):
        assert pixels_of(batch).is_pinned() == (DEVICE == "cuda")
        moved.append(compact.to_device(batch, DEVICE))  # nothing waits for these copies
    for batch, expected in itertools.zip_longest(moved, loader(floats, num_workers=0)):
        assert batch.sample_keys == expected.sample_keys and batch["labels"].device.type == DEVICE
        assert torch.equal(batch["labels"].cpu(), expected["labels"])
        torch.testing.assert_close(pixels_of(batch).cpu(), pixels_of(expected), atol=1e-5, rtol=0)
