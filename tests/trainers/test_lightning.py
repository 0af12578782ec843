import multiprocessing
import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from shards import noise, sound, write_dataset

from energon_chatml import AudioTextTaskEncoder, EnergonDataModule

KEYS = [f"{number:06}" for number in range(13)]


class Recorder(lightning.LightningModule):
    """Writes down what each rank is given."""

    def __init__(self, log):
        super().__init__()
        self.weight, self.log_path = torch.nn.Parameter(torch.ones(1)), log

    def note(self, stage, batch):
        with open(f"{self.log_path}.{stage}.{self.global_rank}", "a") as file:
            print(*batch.sample_keys, batch["audio_text"]["waveform"].sum().item(), file=file)

    def training_step(self, batch):
        self.note("train", batch)
        return self.weight.square()

    def validation_step(self, batch):
        self.note("val", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def new_trainer(folder, devices, **settings):
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp_fork" if devices > 1 else "auto",
        callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )


def data_module(folder, splits, **settings):
    if not folder.exists():
        write_dataset(
            folder,
            [{"wav": sound(noise(2, seed=n)), "txt": "x"} for n in range(13)],
            "audio_text",
            splits=splits,
        )
    return EnergonDataModule(
        folder, AudioTextTaskEncoder(clip_seconds=1), batch_size=2, shuffle_buffer_size=0, **settings
    )


def noted(log, stage, rank=0):
    return log.with_name(f"{log.name}.{stage}.{rank}").read_text().splitlines()


def keys_of(lines):
    return sorted(key for line in lines for key in line.split()[:-1])


@pytest.mark.parametrize(("num_workers", "step"), [(2, 3), (2, 7), (0, 9)])
def test_a_resumed_trainer_sees_the_same_batches(tmp_path, num_workers, step):
    for log, start in (("whole", None), ("resumed", tmp_path / f"whole/step={step}.ckpt")):
        data = data_module(tmp_path / "data", ("train",), num_workers=num_workers)
        new_trainer(tmp_path / log, 1, max_steps=16).fit(
            Recorder(tmp_path / log), datamodule=data, ckpt_path=start
        )
    assert noted(tmp_path / "resumed", "train") == noted(tmp_path / "whole", "train")[step:]


def test_validation_and_test_passes_are_whole_after_a_sanity_check(tmp_path):
    data, log = data_module(tmp_path / "data", ("train", "val", "test")), tmp_path / "log"
    trainer = new_trainer(tmp_path, 1, max_epochs=1, num_sanity_val_steps=2)
    trainer.fit(Recorder(log), datamodule=data)
    trainer.test(Recorder(log), datamodule=data, verbose=False)
    assert keys_of(noted(log, "val")[2:]) == keys_of(noted(log, "test")) == KEYS


def fit_two_ranks(folder, log, start):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    data = data_module(folder / "data", ("train", "val"), num_workers=0)
    trainer = new_trainer(folder / log, 2, max_steps=6, num_sanity_val_steps=0)
    trainer.fit(Recorder(folder / log), datamodule=data, ckpt_path=start)


def test_two_ranks_get_their_own_data_and_resume_from_one_checkpoint(tmp_path):
    for log, start in (("whole", None), ("resumed", tmp_path / "whole/step=2.ckpt")):
        # In a new process: one that has run autograd can't fork ranks that do.
        process = multiprocessing.get_context("spawn").Process(
            target=fit_two_ranks, args=(tmp_path, log, start)
        )
        process.start()
        process.join()
        assert process.exitcode == 0
    whole = [noted(tmp_path / "whole", "train", rank) for rank in (0, 1)]
    assert not set(keys_of(whole[0])) & set(keys_of(whole[1]))
    assert [noted(tmp_path / "resumed", "train", rank) for rank in (0, 1)] == [lines[2:] for lines in whole]
    validated = [noted(tmp_path / "whole", "val", rank) for rank in (0, 1)]
    assert len(validated[0]) == len(validated[1])
    assert keys_of(validated[0] + validated[1]) == KEYS
