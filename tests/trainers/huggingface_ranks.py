"""What each process does in test_huggingface.py."""

import os
import types

import accelerate
import torch
import transformers
from miniatures import miniature
from tiny_models import tiny_qwen_vl
from training_data import tokenized_chats, write_training_data  # noqa: F401

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.trainers.huggingface import EnergonTrainer


class NotingTrainer(EnergonTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.steps.setdefault(self.state.global_step, []).append(inputs.sample_keys)
        return super().training_step(model, inputs, num_items_in_batch)


def _model(name, processor):
    torch.manual_seed(0)
    return tiny_qwen_vl(processor) if name == "qwen_vl" else miniature(name)


def _weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).numpy()


def train(folder, name, *, resume=None, trainer=(), **arguments):
    os.chdir(folder)
    processor = transformers.AutoProcessor.from_pretrained("processor" if name == "qwen_vl" else "tokenizer")
    defaults = {"output_dir": "unused", "save_strategy": "no", "num_train_epochs": 1, "logging_steps": 1}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "per_device_train_batch_size": 1}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "per_device_eval_batch_size": 2}
    noting = NotingTrainer(
        _model(name, processor),
        transformers.TrainingArguments(**quiet, **defaults | arguments),
        processing_class=processor,
        loader_options={"cache_dir": "cache"},
        **{"train_dataset": "chats", "seq_length": 96, **dict(trainer)},
    )
    noting.steps = {}
    noting.train(resume_from_checkpoint=resume)
    return types.SimpleNamespace(
        steps=noting.steps,
        weights=_weights(noting.model),
        log=noting.state.log_history,
        planned_steps=noting.state.max_steps,
    )


def count_labels(prediction):
    return {"labels": int((prediction.label_ids != -100).sum())}


def train_by_hand(folder, name):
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
            logits, inputs.input_ids[0, -trained - 1 : -1], reduction="sum"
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
    encoder = ChatMLTaskEncoder("tokenizer", seq_length=96, layout="hf")
    loader = build_data_loader(
        "chats", encoder, batch_size=1, pack=True, epochs=1, num_workers=0, cache_dir="cache"
    )
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    accelerator.register_for_checkpointing(loader)
    if load:
        accelerator.load_state("accelerate")
    keys = []
    for step, batch in enumerate(loader, 1):
        inputs = {
            **encoder.to_device(batch, accelerator.device),
            "num_items_in_batch": batch.step_trained_tokens,
        }
        accelerator.backward(model(**inputs).loss * accelerator.num_processes)
        optimizer.step()
        optimizer.zero_grad()
        keys += batch.sample_keys
        if step == save_after:
            accelerator.save_state("accelerate")
            break
    return keys, bool(torch.from_numpy(_weights(model)).isfinite().all())
