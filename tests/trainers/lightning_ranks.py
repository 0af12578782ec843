"""What each process does in test_lightning.py."""

import collections
import functools
import os

import lightning
import torch
import training_data
from lightning.pytorch.callbacks import ModelCheckpoint
from shards import noise, sound, write_dataset

from energon_chatml import AudioTextTaskEncoder, ChatMLTaskEncoder, EnergonDataModule, build_data_loader


class Recorder(lightning.LightningModule):
    """Notes each batch's epoch, keys and random crops, by stage."""

    def __init__(self):
        super().__init__()
        self.weight, self.notes = torch.nn.Parameter(torch.ones(1)), collections.defaultdict(list)

    def note(self, stage, batch):
        crops = batch["audio_text"]["waveform"].sum().item() if "audio_text" in batch else None
        self.notes[stage].append((self.current_epoch, batch.sample_keys, crops))

    def training_step(self, batch):
        self.note("train", batch)
        return self.weight.square()

    def validation_step(self, batch):
        self.note("sanity" if self.trainer.sanity_checking else "val", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def write_training_data(folder):
    training_data.write_training_data(folder)
    clips = [{"wav": sound(noise(2, seed=n)), "txt": "x"} for n in range(13)]
    write_dataset(folder / "clips", clips, "audio_text", splits=("train", "val", "test"))


def fit(folder, dataset, *, save=None, resume=None, test=False, seq_length=96, loader=(), **options):
    """`clips` is unpacked audio, and any other dataset is packed chats."""
    os.chdir(folder)
    os.environ["MASTER_PORT"] = "0"  # the process group exists, and Lightning needn't look for a port
    if dataset == "clips":
        encoder, settings = AudioTextTaskEncoder(clip_seconds=1), {"batch_size": 2}
    else:
        encoder, settings = (
            ChatMLTaskEncoder("tokenizer", seq_length=seq_length),
            {"batch_size": 1, "pack": True},
        )
    data = EnergonDataModule(dataset, encoder, **{"num_workers": 0, **settings, **dict(loader)})
    checkpoints = [
        ModelCheckpoint(save, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(save, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    ranks = torch.distributed.get_world_size()
    trainer = lightning.Trainer(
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
    trainer.fit(model := Recorder(), datamodule=data, ckpt_path=resume)
    if test:
        trainer.test(model, datamodule=data, verbose=False)
    return model.notes


def fit_from_each(folder, dataset, checkpoints, **options):
    return [fit(folder, dataset, resume=checkpoint, **options) for checkpoint in checkpoints]


def uneven_seq_length(folder, epochs, **settings):
    """One at which an epoch of `chats` is longer than the one before it, and another is shorter."""
    for seq_length in range(80, 200):
        encoder = ChatMLTaskEncoder(folder / "tokenizer", seq_length=seq_length)
        build = functools.partial(
            build_data_loader, folder / "chats", encoder, batch_size=1, pack=True, **settings
        )
        lengths = [len(build(epochs=1, first_epoch=epoch, num_workers=0)) for epoch in range(epochs)]
        if sorted(lengths) not in (lengths, lengths[::-1]):
            return seq_length
    raise AssertionError("Every epoch packs alike.")
