"""Train a small denoiser under Lightning on audio with text: python tools/examples/train_audio.py DATASET"""

import sys

import lightning
import torch

from energon_chatml import AudioTextTaskEncoder, EnergonDataModule
from energon_chatml.encoders.batches import Batch


class Denoiser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.filter = torch.nn.Conv1d(1, 1, kernel_size=9, padding="same")
        self.losses: list[float] = []

    def loss(self, batch: Batch) -> torch.Tensor:
        clean = batch["audio_text"]["waveform"]
        errors = self.filter(clean + 0.05 * torch.randn_like(clean)) - clean
        return errors.square().sum() / max(errors.numel(), 1)  # a validation filler has no rows

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self.loss(batch), batch_size=len(batch["audio_text"]["text"]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def main(dataset: str, steps: int = 20) -> list[float]:
    data = EnergonDataModule(dataset, AudioTextTaskEncoder(sampling_rate=16000, clip_seconds=1), batch_size=4)
    model = Denoiser()
    trainer = lightning.Trainer(
        max_steps=steps,
        val_check_interval=10,
        check_val_every_n_epoch=None,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, datamodule=data)
    return model.losses


if __name__ == "__main__":
    main(*sys.argv[1:])
