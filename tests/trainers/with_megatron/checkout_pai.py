"""Pai-Megatron-Patch's own `get_batch`, from the checkout in $PAI. `make checkouts` runs this.

Its scripts import Transformer Engine and an older Megatron, so their functions are compiled one by one.
"""

import __future__

import ast
import functools
import os
import runpy
import types
from pathlib import Path

import no_gpu
import pytest
import torch
from chat_models import qwen_processor
from forked_ranks import forked_ranks
from megatron import energon
from megatron.core import mpu
from shards import chat, jpeg, write_dataset

from energon_chatml import ChatMLTaskEncoder

PAI = Path(os.environ["PAI"])
FRAMES = [jpeg(seed=n) for n in range(4)]
CHATS = [
    chat("<image>What?", "A cat", "Sure?", "Yes", images=[jpeg()]),
    chat("<video>And <image>?", "It runs", videos=[FRAMES], images=[jpeg(90, 60)], second_per_grid_ts=[0.5]),
    chat("Hi", "Hello"),
]


def functions_of(path, wanted, **names):
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if getattr(node, "name", None) in wanted]
    exec(compile(ast.Module(nodes, []), path, "exec", __future__.annotations.compiler_flag), names)
    return names


def compare(folder, example, generation):
    """Each tensor-parallel rank's result of `get_batch`, beside our `megatron` layout of the same samples."""
    no_gpu.install()
    mpu.initialize_model_parallel(tensor_model_parallel_size=2)
    processor = qwen_processor(generation)
    encoder = ChatMLTaskEncoder(processor, seq_length=512, layout="pai")
    script = functions_of(
        PAI / f"examples/{example}/pretrain_qwen.py",
        ("get_batch", "get_ltor_masks_and_position_ids"),
        torch=torch,
        broadcast_data=runpy.run_path(PAI / "megatron_patch/tensor_parallel.py")["broadcast_data"],
        get_tensor_model_parallel_rank=mpu.get_tensor_model_parallel_rank,
        get_tokenizer=lambda: processor.tokenizer,
        get_args=lambda: types.SimpleNamespace(reset_position_ids=False),
    )
    config = types.SimpleNamespace(
        spatial_merge_size=2,
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        vision_start_token_id=processor.tokenizer.convert_tokens_to_ids("<|vision_start|>"),
    )
    rope = functions_of(PAI / f"megatron_patch/model/{example}/model.py", ("get_rope_index",), torch=torch)
    model = types.SimpleNamespace(config=config)
    model.get_rope_index = functools.partial(rope["get_rope_index"], model)

    def batches(encoder):  # as Pai's script builds them; the second has only text, and an empty row
        workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
        options = {"batch_size": 2, "task_encoder": encoder, "worker_config": workers, "image_decode": "pil"}
        return list(energon.get_loader(energon.get_val_datasets(folder, **options)[0][0]))

    answers = []
    for batch, expected in zip(batches(encoder), batches(encoder.replace(layout="megatron")), strict=True):
        tokens, labels, mask, _, positions, images, videos, *_ = script["get_batch"](model, iter([batch]))
        is_token = expected["tokens"] != processor.tokenizer.pad_token_id
        assert torch.equal(tokens[is_token], expected["tokens"][is_token])
        assert torch.equal(mask, expected["loss_mask"])
        assert torch.equal(positions[:, is_token], expected["position_ids"][:, is_token])
        assert torch.equal(images, expected["pixel_values"])
        assert torch.equal(videos, expected["pixel_values_videos"])
        answers += processor.tokenizer.decode(labels[mask == 1]).split("<|im_end|>")[:-1]
    return answers


@pytest.mark.parametrize(("example", "generation"), [("qwen2_5_vl", "2.5"), ("qwen3_vl", "3")])
def test_get_batch_gives_our_masks_positions_and_pixels(tmp_path, example, generation):
    write_dataset(tmp_path, CHATS, "chatml_pai")
    with forked_ranks("checkout_pai") as run:
        assert (
            run("compare", tmp_path, example, generation, ranks=2)
            == [["A cat", "Yes", "It runs", "Hello"]] * 2
        )
