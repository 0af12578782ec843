"""What each process does in test_huggingface.py."""

import os
import types

import accelerate
import torch
import transformers
from miniatures import miniature
from tiny_models import tiny_qwen_vl
from torch.distributed.tensor import DTensor
from training_data import tokenized_chats, write_training_data  # noqa: F401

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.trainers.huggingface import EnergonTrainer, tried_on


class NotingTrainer(EnergonTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.steps.setdefault(self.state.global_step, []).append(inputs.sample_keys)
        return super().training_step(model, inputs, num_items_in_batch)


def _model(name, processor):
    torch.manual_seed(0)
    return tiny_qwen_vl(processor) if name == "qwen_vl" else miniature(name)


def _weights(model):
    whole = [part.full_tensor() if isinstance(part, DTensor) else part for part in model.parameters()]
    return torch.cat([parameter.detach().flatten() for parameter in whole]).numpy()


def _sharded(model):
    """The same model under FSDP2. On a CPU, accelerate shards nothing, but transformers' loading does."""
    model.save_pretrained("to_shard")
    torch.distributed.barrier()
    config = transformers.distributed.DistributedConfig(fsdp_size=torch.distributed.get_world_size())
    sharded = type(model).from_pretrained("to_shard", distributed_config=config)
    assert all(isinstance(parameter, DTensor) for parameter in sharded.parameters())
    return sharded


class Preemption(transformers.TrainerCallback):
    """Asks for a just-in-time checkpoint during the optimizer's step, as a SIGTERM would."""

    def __init__(self, trainer, step):
        self.manager = next(
            one.jit_manager for one in trainer.callback_handler.callbacks if "JIT" in str(one)
        )
        self.step = step

    def on_optimizer_step(self, args, state, control, **_):
        self.manager.is_checkpoint_requested = state.global_step + 1 == self.step


def _trainer(folder, name, *, is_sharded=False, trainer=(), **arguments):
    os.chdir(folder)
    processor = transformers.AutoProcessor.from_pretrained("processor" if name == "qwen_vl" else "tokenizer")
    defaults = {"output_dir": "unused", "save_strategy": "no", "num_train_epochs": 1, "logging_steps": 1}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "per_device_train_batch_size": 1}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "per_device_eval_batch_size": 2}
    model = None if "model_init" in trainer else _model(name, processor)
    noting = NotingTrainer(
        _sharded(model) if is_sharded else model,
        transformers.TrainingArguments(**quiet, **defaults | arguments),
        processing_class=processor,
        **{
            "train_dataset": "chats",
            "seq_length": 96,
            "loader_options": {"cache_dir": "cache"},
            **dict(trainer),
        },
    )
    noting.steps = {}
    return noting


def train(folder, name, *, resume=None, preempted_at=None, **options):
    noting = _trainer(folder, name, enable_jit_checkpoint=bool(preempted_at), **options)
    if preempted_at:
        noting.add_callback(Preemption(noting, preempted_at))
    noting.train(resume_from_checkpoint=resume)
    return types.SimpleNamespace(
        steps=noting.steps,
        weights=_weights(noting.model),
        log=noting.state.log_history,
        planned_steps=noting.state.max_steps,
    )


def saved_arguments(folder, checkpoint):
    return torch.load(folder / checkpoint / "training_args.bin", weights_only=False).to_dict()


def train_two_models(folder, *names):
    """As a search for hyperparameters does."""
    models = iter([names[0], *names])  # the constructor builds one too
    noting = _trainer(folder, None, trainer={"model_init": lambda: miniature(next(models))}, max_steps=1)
    for _ in names:
        noting.train()


def count_labels(prediction):
    assert prediction.inputs.shape == prediction.label_ids.shape
    return {"labels": int((prediction.label_ids != -100).sum())}


class CountLabelsByBatch:
    count = 0

    def __call__(self, prediction, compute_result):
        self.count += int((prediction.label_ids != -100).sum())
        if not compute_result:
            return None
        count, self.count = self.count, 0
        return {"labels": count}


def train_by_hand(folder, name, label_smoothing=0.0):
    """One SGD step on all of `pictures`, from the processor's own tensors, a sample at a time."""
    from shards import jpeg, opened
    from training_data import PICTURES

    processor = transformers.AutoProcessor.from_pretrained(folder / "processor")
    model, total, count = _model(name, processor), 0, 0
    before = _weights(model)
    for n, (question, answer) in enumerate(PICTURES):
        image = [{"type": "image", "image": opened(jpeg(56 + 28 * (n % 2), 56, seed=n))}] if n % 3 else []
        turns = [
            {"role": "user", "content": [*image, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        inputs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
        trained = len(processor.tokenizer(answer + "<|im_end|>").input_ids)
        logits = model(**inputs).logits[0, -trained - 2 : -2]
        total += torch.nn.functional.cross_entropy(
            logits, inputs.input_ids[0, -trained - 1 : -1], reduction="sum", label_smoothing=label_smoothing
        )
        count += trained
    (total / count).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return types.SimpleNamespace(before=before, weights=_weights(model), loss=total.item() / count)


def mean_loss_by_hand(folder, name, keys):
    model, chats, losses = miniature(name), tokenized_chats(folder), []
    for ids, trained in map(chats.get, keys):
        logits = model(input_ids=torch.tensor([ids])).logits[0, -trained - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[-trained:]), reduction="none")
    return torch.stack(losses).mean().item(), len(losses)


def accelerate_loop(folder, *, save_after=None, load=False):
    os.chdir(folder)
    accelerator, model = accelerate.Accelerator(cpu=True), miniature("llama")
    encoder = tried_on(model, ChatMLTaskEncoder("tokenizer", seq_length=96, layout="hf"))
    loader = build_data_loader(
        "chats", encoder, batch_size=1, pack=True, epochs=1, num_workers=0, cache_dir="cache"
    )
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    accelerator.register_for_checkpointing(loader)
    if load:
        accelerator.load_state("accelerate")
    keys = []
    for step, batch in enumerate(loader, 1):
        share = int((batch["labels"] != -100).sum()) / batch.step_trained_tokens
        loss = model(**encoder.to_device(batch, accelerator.device)).loss
        accelerator.backward(loss * share * accelerator.num_processes)
        optimizer.step()
        optimizer.zero_grad()
        keys += batch.sample_keys
        if step == save_after:
            accelerator.save_state("accelerate")
            break
    return keys, bool(torch.from_numpy(_weights(model)).isfinite().all())
