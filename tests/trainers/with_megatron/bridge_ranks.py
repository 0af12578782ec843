"""What each rank does in test_bridge.py: Megatron-Bridge's own ConfigContainer, `pretrain()` and steps."""

import whole_bridge  # noqa: F401

# isort: split
import functools
import os
import types

import no_gpu
import torch
from megatron.bridge.models import GPTModelProvider
from megatron.bridge.models.gpt_provider import local_layer_spec
from megatron.bridge.models.qwen_vl import qwen3_vl_step
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import _get_packed_seq_padding_mask
from megatron.bridge.training import config, gpt_step, initialize, setup, train, vlm_step
from megatron.bridge.training import eval as evaluation
from megatron.bridge.training import pretrain as pretraining
from megatron.bridge.training.callbacks import CallbackManager
from megatron.core.models.gpt import GPTModel
from tiny_gpt import SEQ_LENGTH, SIZES, VOCABULARY, Record, losses_alone  # noqa: F401
from torch.distributed import distributed_c10d
from training_data import write_training_data  # noqa: F401
from transformers import AutoTokenizer

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.trainers.bridge import ChatMLDatasetConfig

STEPS = {"gpt_step": gpt_step, "vlm_step": vlm_step, "qwen3_vl_step": qwen3_vl_step}


def pretrain(folder, step, *, is_wrapped=False, late=(), **sections):
    """Each of `sections` is a dict of changes to that part of the ConfigContainer.

    `late` changes the model's settings once it is built, for those that would need a GPU.
    """
    os.chdir(folder)
    _stand_in_for_the_gpu()
    record, inputs = Record(), _note_model_inputs()
    record.note_losses(train, "train_step", record.step_losses)
    record.note_losses(evaluation, "evaluate", record.evaluation_losses)
    forward_step = record.watching(
        STEPS[step].forward_step, is_fresh="load" not in sections.get("checkpoint", ())
    )
    if is_wrapped:
        forward_step.__module__ = __name__
    container = _container()
    for section, changes in sections.items():
        for name, value in changes.items():
            assert hasattr(getattr(container, section), name), name
            setattr(getattr(container, section), name, value)
    callbacks = CallbackManager()
    callbacks.register("on_data_init_start", lambda context: vars(context.state.cfg.model).update(late))
    try:
        pretraining.pretrain(container, forward_step, callbacks)
    except SystemExit as stop:  # exit_interval
        assert not stop.code
    return types.SimpleNamespace(**vars(record), inputs=inputs)


def step_on_a_megatron_batch(folder, step):
    os.chdir(folder)
    no_gpu.install()
    encoder = ChatMLTaskEncoder("processor", seq_length=SEQ_LENGTH)
    loader = build_data_loader("pictures", encoder, batch_size=1, pack=True, num_workers=1, cache_dir="cache")
    STEPS[step].get_batch_from_iterator(iter(loader), is_first_pp_stage=True, is_last_pp_stage=True)


def _container():
    no_fusion = ("apply_rope_fusion", "masked_softmax_fusion", "gradient_accumulation_fusion")
    no_fusion += (
        "persist_layer_norm",
        "bias_activation_fusion",
        "bias_dropout_fusion",
        "cross_entropy_loss_fusion",
    )
    model = GPTModelProvider(
        **SIZES,
        **dict.fromkeys(no_fusion, False),
        vocab_size=VOCABULARY,
        seq_length=SEQ_LENGTH,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=False,
        transformer_layer_spec=local_layer_spec,
        transformer_impl="local",
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        attention_dropout=0,
        hidden_dropout=0,
        calculate_per_token_loss=True,
    )
    return config.ConfigContainer(
        model=model,
        dataset=ChatMLDatasetConfig(path="chats", num_workers=0, loader_options={"cache_dir": "cache"}),
        train=config.TrainingConfig(train_iters=3, global_batch_size=4, micro_batch_size=1),
        validation=config.ValidationConfig(eval_iters=0, eval_interval=1000),
        optimizer=config.OptimizerConfig(lr=0.0, min_lr=0.0, clip_grad=0.0, use_distributed_optimizer=False),
        scheduler=config.SchedulerConfig(lr_decay_style="constant", start_weight_decay=0, end_weight_decay=0),
        tokenizer=config.TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model="tokenizer"),
        checkpoint=config.CheckpointConfig(save_rng=False, load_rng=False),
        logger=config.LoggerConfig(log_interval=1000),
        dist=config.DistributedInitConfig(distributed_backend="gloo"),
    )


def _stand_in_for_the_gpu():
    no_gpu.install()
    torch.cuda.device_count = lambda: 1
    new_group = distributed_c10d.new_group  # Bridge's decentralized groups ask for NCCL by name
    torch.distributed.new_group = distributed_c10d.new_group = lambda ranks, **_: new_group(ranks)
    setup.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
    setup.set_jit_fusion_options = initialize.compile_helpers = lambda *_, **__: None
    initialize._bind_cuda_context_on_autograd_worker = lambda: None


def _note_model_inputs():
    """Bridge's vision models need Transformer Engine, so GPTModel takes their arguments and notes them."""
    tokenizer, notes, forward = AutoTokenizer.from_pretrained("tokenizer"), [], GPTModel.forward
    image_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")

    def noting(self, input_ids, *, pixel_values=None, image_grid_thw=None, mm_token_type_ids=None, **others):
        if input_ids is not None:
            padding = others.get("padding_mask")
            if padding is None:  # as Qwen3-VL's routers get it
                padding = _get_packed_seq_padding_mask(
                    others["packed_seq_params"], total_tokens=input_ids.numel(), device="cpu"
                )
            is_pad = input_ids == tokenizer.pad_token_id
            note = {
                "text": tokenizer.decode(input_ids[0]),
                "image tokens": int((input_ids == image_id).sum()),
                "patches": 0 if pixel_values is None else len(pixel_values),
                "padding": int(is_pad.sum()),
                "routed padding": int(is_pad.sum() if padding is None else (is_pad & ~padding).sum()),
                "unrouted tokens": 0
                if padding is None
                else int((~is_pad & padding & (input_ids != 0)).sum()),
            }
            notes.append(note)
        return forward(self, input_ids, **others)

    GPTModel.forward = noting
    return notes
