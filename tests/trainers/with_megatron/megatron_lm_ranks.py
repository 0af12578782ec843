"""What each rank does in test_megatron_lm.py: Megatron-LM's own argument parser and `pretrain()`.

With MEGATRON_LM set to a checkout, the script is that checkout's `pretrain_gpt.py`, changed as our docs say.
The megatron-core wheel has no script, so otherwise it is the short one here.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import shlex
import sys
import types
from pathlib import Path

if CHECKOUT := os.environ.get("MEGATRON_LM"):
    sys.path.insert(0, CHECKOUT)

import megatron.training
import no_gpu
import torch
from megatron.core import mpu, utils
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.training import argument_utils, arguments, get_args, global_vars, initialize, training
from tiny_gpt import SEQ_LENGTH, SIZES, VOCABULARY, Record, losses_alone  # noqa: F401
from training_data import tokenized_chats, write_training_data  # noqa: F401

from energon_chatml.trainers import megatron_lm
from energon_chatml.trainers.megatron_settings import Settings

_FLAGS = (
    f"""
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer --data-cache-path cache --num-workers 0
    --seq-length {SEQ_LENGTH} --max-position-embeddings {SEQ_LENGTH} --micro-batch-size 1
    --position-embedding-type rope --untie-embeddings-and-output-weights --attention-dropout 0
    --hidden-dropout 0 --train-iters 3 --lr 0 --lr-decay-style constant --clip-grad 0 --eval-iters 0
    --eval-interval 1000 --transformer-impl local --use-cpu-initialization --no-rope-fusion
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm --no-bias-gelu-fusion
    --no-bias-dropout-fusion --no-one-logger --no-save-rng --no-load-rng
""".split()
    + [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
)
_FIELDS = ("tokens", "labels", "loss_mask", "position_ids", "cu_seqlens", "cu_seqlens_padded", "max_seqlen")


def pretrain(folder, flags, *, with_our_arguments=True):
    _prepare(folder, flags)
    record = Record()
    record.note_losses(training, "train_step", record.step_losses)
    record.note_losses(training, "evaluate", record.evaluation_losses)

    def watched_pretrain(config, provider, model_type, forward_step, **options):
        forward_step = record.watching(forward_step, is_fresh="--load" not in flags)
        try:
            training.pretrain(config, provider, model_type, forward_step, **options)
        except SystemExit as stop:  # --exit-interval
            assert not stop.code

    megatron.training.pretrain = watched_pretrain
    (_checkouts_script if CHECKOUT else _own_script)(
        megatron_lm.add_arguments if with_our_arguments else None
    )
    return types.SimpleNamespace(**vars(record))


def packed_against_alone(folder):
    """On the GPU if there is one. For each micro-batch: its device, and its tokens' largest deviation."""
    flags, notes = (
        "--data-path chats --global-batch-size 2 --lr 1e-3 --num-workers 2 --init-method-std 0.2",
        [],
    )
    if torch.cuda.is_available() and importlib.util.find_spec("transformer_engine"):
        flags += " --transformer-impl transformer_engine --bf16"
    else:  # Megatron's own attention takes no packs
        DotProductAttention.forward = no_gpu.attention

    def forward_step(iterator, model):
        batch = get_batch(iter([given := next(iterator)]))
        losses, loss_function = _forward_step(iter([given]), model)
        tokens, labels, bounds = batch["tokens"], batch["labels"], batch["cu_seqlens"][0].tolist()
        with torch.no_grad():
            cuts = map(slice, bounds, bounds[1:])
            alone = torch.cat([model(tokens[:, cut], None, None, labels=labels[:, cut]) for cut in cuts], 1)
            notes.append((losses.device.type, ((losses - alone) * batch["loss_mask"]).abs().max().item()))
        return losses, loss_function

    _prepare(folder, flags)
    megatron.training.pretrain = lambda *arguments: training.pretrain(*arguments[:3], forward_step)
    _own_script(megatron_lm.add_arguments)
    return notes


def _prepare(folder, flags):
    os.chdir(folder)
    divisor = VOCABULARY // (2 if "--tensor-model-parallel-size" in flags else 1)
    sys.argv = ["pretrain_gpt.py", *_FLAGS, f"--make-vocab-size-divisible-by={divisor}", *shlex.split(flags)]
    initialize._compile_dependencies = lambda *_, **__: None  # it builds helpers for Megatron's own datasets
    if not torch.cuda.is_available():
        _stand_in_for_the_gpu()


def _stand_in_for_the_gpu():
    no_gpu.install()
    sys.argv += ["--distributed-backend", "gloo"]
    initialize_megatron = training.initialize_megatron

    def initialize_on_cpu(**options):
        args = get_args()
        mpu.initialize_model_parallel(  # without a GPU, Megatron would make no groups
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
        )
        return initialize_megatron(allow_no_cuda=True, **options)

    training.initialize_megatron = initialize_on_cpu
    for name in ("set_jit_fusion_options", "warmup_training_kernels", "report_memory"):
        setattr(training, name, lambda *_, **__: None)


def _checkouts_script(add_arguments):
    script = Path(CHECKOUT, "pretrain_gpt.py").read_text()
    for old, new in {
        "add_modelopt_args if has_nvidia_modelopt else None": "add_arguments",
        "        train_valid_test_datasets_provider,\n": "        datasets_provider,\n",
    }.items():
        assert script.count(old) == 1, f"pretrain_gpt.py has changed around {old!r}"
        script = script.replace(old, new)
    names = {"add_arguments": add_arguments, "datasets_provider": megatron_lm.datasets_provider}
    exec(compile(script, "pretrain_gpt.py", "exec"), {"__name__": "__main__", **names})


def _own_script(add_arguments):
    args = arguments.parse_and_validate_args(extra_args_provider=add_arguments)
    model, data = argument_utils.gpt_config_from_args(args), argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    megatron.training.pretrain(
        config, megatron_lm.datasets_provider, ModelType.encoder_or_decoder, _forward_step
    )


def get_batch(iterator):
    """Megatron's own functions broadcast, flatten and split the batch."""
    args, tensor_rank = get_args(), mpu.get_tensor_model_parallel_rank()
    given = next(iterator) if tensor_rank == 0 else {}
    batch = utils.get_batch_on_this_tp_rank(
        {name: given[name].cuda(non_blocking=True) if name in given else None for name in _FIELDS},
        has_cu_seqlens=args.sft or args.dataloader_inter_document_masking,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=mpu.get_tensor_model_parallel_group(),
        cp_size=args.context_parallel_size,
        tp_rank=tensor_rank,
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        mtp_on_this_rank=False,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )
    batch = utils.flatten_batch_for_packed_sequences(batch)
    return utils.get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group())


def _forward_step(iterator, model):
    from megatron.training.losses import language_model_loss  # older checkouts lack it

    batch = get_batch(iterator)
    bounds, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"])
    packs = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=longest, max_seqlen_kv=longest)
    losses = model(
        batch["tokens"], batch["position_ids"], None, labels=batch["labels"], packed_seq_params=packs
    )
    return losses, functools.partial(language_model_loss, batch["loss_mask"])


def context_parallel_shares(folder, flags):
    """For each batch: its keys, and the position and label of each trained token in this rank's share.

    No model is built, because Megatron has context-parallel attention only in Transformer Engine.
    """
    shares = []

    def split_batches(provider, script):
        for batch in itertools.islice(provider(None)[0], 6):
            share = script["get_batch"](iter([batch]))
            share = dict(zip(script["BATCH_KEYS"], share, strict=True)) if CHECKOUT else share
            trained = share["loss_mask"] > 0
            pairs = torch.stack([share["position_ids"][trained], share["labels"][trained]], 1).tolist()
            shares.append((batch.sample_keys, pairs))

    _without_model(folder, flags, split_batches)
    return shares


def first_row(folder, flags, *, release=None, **changes):
    """Its text. `changes` are made once Megatron has checked its flags, since some of them need a GPU."""
    texts = []

    def read(provider, script):
        megatron.core.__version__ = release or megatron.core.__version__
        settings = Settings()
        assert not changes or any(hasattr(settings.args, name) for name in changes)
        settings.change(**changes)
        batches = provider(None)[0]
        texts.append(batches.loader.plan.blend.encoder.tokenizer.decode(next(batches)["tokens"][0]))

    _without_model(folder, flags, read)
    return texts[0]


def _without_model(folder, flags, use):
    """Calls `use(provider, the script's names)` at the point where `pretrain()` would build the model."""

    def pretrain_without_model(config, provider, model_type, forward_step, **options):
        training.setup_model_and_optimizer = lambda *_, **__: sys.exit(
            use(provider, forward_step.__globals__)
        )
        with contextlib.suppress(SystemExit):
            training.pretrain(config, provider, model_type, forward_step, **options)

    _prepare(folder, flags)
    megatron.training.pretrain = pretrain_without_model
    (_checkouts_script if CHECKOUT else _own_script)(megatron_lm.add_arguments)
