"""Where `EnergonTrainer` is in its data, and how that gets into a checkpoint and out of it."""

import os
from collections.abc import Iterator

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..encoders.batches import Batch
from ..errors import UserError
from .epochs import Epochs, Position

_STATE_KEY = "EnergonData"


class Progress(TrainerCallback):
    """The training loader. As a callback, it ends the epochs and puts its position in `TrainerState`."""

    epochs: Epochs

    def start(self, epochs: Epochs) -> None:
        self.close()
        self.epochs, self._is_finished = epochs, False

    def close(self) -> None:
        if hasattr(self, "epochs"):
            self.epochs.close()

    def __iter__(self) -> Iterator[Batch]:
        if self._is_finished:
            return iter(())
        if not self.epochs.steps_left:
            self.epochs.begin(self.epochs.epoch + 1)
        return iter(self.epochs)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._is_finished = state.global_step >= state.max_steps
        self._write_position(state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.epochs.advance()
        self._write_position(state)
        control.should_epoch_stop |= not self.epochs.steps_left

    def _write_position(self, state: TrainerState) -> None:
        state.epoch = self.epochs.epochs_done
        state.stateful_callbacks[_STATE_KEY] = vars(self.epochs.position)


def saved_position(checkpoint: str | bool | None, *, restarts_data: bool) -> tuple[Position, int]:
    """Where the checkpoint is in the data, and how many steps it has taken."""
    if not isinstance(checkpoint, str | os.PathLike):
        return Position(), 0
    state = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
    if restarts_data:
        return Position(), state.global_step
    if _STATE_KEY not in state.stateful_callbacks:
        raise UserError(
            f"{checkpoint} wasn't saved by EnergonTrainer, so its place in the data is unknown. "
            "Set ignore_data_skip=True to start the data from its beginning."
        )
    return Position(**state.stateful_callbacks[_STATE_KEY]), state.global_step
