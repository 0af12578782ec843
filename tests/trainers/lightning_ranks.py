"""What each process does in test_lightning.py."""

import collections
import functools
import os

import lightning
import torch
import training_data
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from miniatures import miniature
from shards import noise, sound, write_dataset

from energon_chatml import AudioTextTaskEncoder, ChatMLTaskEncoder, EnergonDataModule, build_data_loader
from energon_chatml.trainers.packing_trial import tried_on


class Recorder(lightning.LightningModule):
    """Notes each batch's epoch, keys and random crops, by stage."""

    def __init__(self, asks_for_steps=False, stop_at=None):
        super().__init__()
        self.asks_for_steps, self.stop_at, self.lr = asks_for_steps, stop_at, 0.1
        self.weight, self.notes = torch.nn.Parameter(torch.ones(1)), collections.defaultdict(list)

    def note(self, stage, batch):
        crops = batch["audio_text"]["waveform"].sum().item() if "audio_text" in batch else None
        self.notes[stage].append((self.current_epoch, batch.sample_keys, crops))

    def training_step(self, batch):
        self.note("train", batch)
        self.trainer.should_stop = self.global_step + 1 == self.stop_at  # as `max_time` does
        return self.weight.square()

    def validation_step(self, batch):
        self.note("sanity" if self.trainer.sanity_checking else "val", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def configure_optimizers(self):
        if self.asks_for_steps:  # as a schedule does. Lightning then builds the loader before it resumes.
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Tuned(lightning.LightningModule):
    """The module of docs/lightning.md."""

    def __init__(self):
        super().__init__()
        self.model = miniature("llama").train()

    def training_step(self, batch):
        trainer, tokens = self.trainer, int((batch["labels"] != -100).sum())
        share = tokens / trainer.datamodule.step_trained_tokens
        return self.model(**batch).loss * share * trainer.world_size * trainer.accumulate_grad_batches

    def validation_step(self, batch):
        tokens = int((batch["labels"] != -100).sum())
        self.log("val_loss", self.model(**batch).loss, batch_size=tokens, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def write_training_data(folder):
    training_data.write_training_data(folder)
    clips = [{"wav": sound(noise(2, seed=n)), "txt": "x"} for n in range(13)]
    write_dataset(folder / "clips", clips, "audio_text", splits=("train", "val", "test"))


@functools.cache
def _chat_encoder(folder, seq_length):
    return ChatMLTaskEncoder(folder / "tokenizer", seq_length=seq_length)


def _data(folder, dataset, seq_length=96, loader=()):
    """`clips` is unpacked audio, and any other dataset is packed chats."""
    os.chdir(folder)
    if dataset == "clips":
        encoder, settings = AudioTextTaskEncoder(clip_seconds=1), {"batch_size": 2}
    else:
        encoder, settings = _chat_encoder(folder, seq_length), {"batch_size": 1, "pack": True}
    return EnergonDataModule(dataset, encoder, **{"num_workers": 0, **settings, **dict(loader)})


def _trainer(save=None, **options):
    os.environ["MASTER_PORT"] = "0"  # the process group exists, and Lightning needn't look for a port
    checkpoints = [
        ModelCheckpoint(save, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(save, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    ranks = torch.distributed.get_world_size()
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        callbacks=checkpoints if save else [],
        enable_checkpointing=bool(save),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(folder, dataset, *, resume=None, test=False, seq_length=96, loader=(), module=(), **options):
    data, trainer = _data(folder, dataset, seq_length, loader), _trainer(**options)
    trainer.fit(model := Recorder(**dict(module)), datamodule=data, ckpt_path=resume)
    if test:
        trainer.test(model, datamodule=data, verbose=False)
    return model.notes


def fit_from_each(folder, dataset, checkpoints, **options):
    return [fit(folder, dataset, resume=checkpoint, **options) for checkpoint in checkpoints]


def fit_after_other_use(folder):
    """One data module serves a search for the learning rate, and then two trainers."""
    data, first, second = _data(folder, "chats"), _trainer(max_epochs=1), _trainer(max_epochs=1)
    Tuner(first).lr_find(model := Recorder(), datamodule=data, num_training=3, update_attr=False)
    model.notes.clear()
    first.fit(model, datamodule=data)
    second.fit(other := Recorder(), datamodule=data)
    return model.notes, other.notes


def one_step_and_by_hand(folder):
    """The weights after one step on all of `with_val`, and the validation loss then."""
    os.chdir(folder)
    module, model = Tuned(), miniature("llama")
    encoder = tried_on(model, ChatMLTaskEncoder("tokenizer", seq_length=96, layout="hf"))
    options = {"pack": True, "num_workers": 0, "group": torch.distributed.group.WORLD}
    trainer = _trainer(max_epochs=1, accumulate_grad_batches=6, num_sanity_val_steps=0, precision="64-true")
    trainer.fit(module, datamodule=EnergonDataModule("with_val", encoder, batch_size=1, **options))

    chats = list(map(training_data.tokenized_chats(folder).get, training_data.keys_of("with_val")))

    def mean_loss():
        logits = [model(torch.tensor([ids])).logits[0, -trained - 1 : -1] for ids, trained in chats]
        labels = [label for ids, trained in chats for label in ids[-trained:]]
        return torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(labels))

    mean_loss().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    weights = [
        torch.nn.utils.parameters_to_vector(one.parameters()).detach().numpy() for one in (module, model)
    ]
    return weights, [trainer.callback_metrics["val_loss"].item(), mean_loss().item()]


def uneven_seq_length(folder, epochs, **settings):
    """One at which an epoch of `chats` is longer than the one before it, and another is shorter."""
    for seq_length in range(80, 200):
        encoder = _chat_encoder(folder, 96).replace(seq_length=seq_length)
        build = functools.partial(
            build_data_loader, folder / "chats", encoder, batch_size=1, pack=True, **settings
        )
        lengths = [len(build(epochs=1, first_epoch=epoch, num_workers=0)) for epoch in range(epochs)]
        if sorted(lengths) not in (lengths, lengths[::-1]):
            return seq_length
    raise AssertionError("Every epoch packs alike.")
