"""The task encoder for audio clips with text."""

import random
from dataclasses import dataclass

import numpy as np
from megatron.energon import Sample

from .._energon.names import Tags
from ..errors import DataError
from ..flavors import AudioTextSample
from ..media.audio import Recording, as_recording
from .base import BaseEncoder, require_positive
from .batches import Batch
from .items import Item, Origin
from .transport import allocate, outbound


@dataclass(kw_only=True, slots=True)
class _Clip(Item):
    recording: Recording
    text: str


@dataclass(kw_only=True, slots=True)
class _Crop(Item):
    """It lets go of the recording's file, which can be many times larger."""

    waveform: np.ndarray
    text: str


class AudioTextTaskEncoder(BaseEncoder[_Clip, _Crop]):
    """Makes batches of `{"audio_text": {"text": [...], "waveform": [B, 1, N], "lengths": [B]}}`.

    Clips are averaged to mono and resampled. A longer one is cropped to `clip_seconds`, at a seeded random
    start in training and at its beginning in evaluation. A shorter one is padded with zeros on the right,
    and one under `min_seconds`, by default 1, is skipped and counted.
    """

    def __init__(
        self, *, sampling_rate: int = 32000, clip_seconds: float = 5, min_seconds: float | None = None
    ) -> None:
        super().__init__()
        require_positive(sampling_rate=sampling_rate, clip_seconds=clip_seconds)
        self._sampling_rate, self._min_seconds = sampling_rate, 1 if min_seconds is None else min_seconds
        if min_seconds is not None:
            self.wanted_drops = frozenset({"too_short"})
        self._length = round(sampling_rate * clip_seconds)

    def length_settings(self, tags: Tags) -> dict[str, object]:
        return {"min_seconds": self._min_seconds}

    def encode(self, sample: Sample, origin: Origin) -> list[_Clip]:
        if not isinstance(sample, AudioTextSample):
            raise DataError("wrong_sample_type", f"a {type(sample).__name__} is not an audio clip with text.")
        recording = as_recording(sample.waveform, sample.sampling_rate)
        if recording.seconds < self._min_seconds:
            raise DataError(
                "too_short",
                f"the clip lasts {recording.seconds:.2f} s, under min_seconds, {self._min_seconds}.",
            )
        return [_Clip(recording=recording, text=sample.text)]

    def decode(self, item: _Clip, seed: int | None) -> _Crop:
        start, spare = 0, int(item.recording.seconds * self._sampling_rate) - self._length
        if seed is not None and spare > 0:
            start = random.Random(seed).randint(0, spare)
        waveform = item.recording.mono(self._sampling_rate, start=start, length=self._length)
        return _Crop(waveform=waveform, text=item.text)

    def collate(self, rows: list[list[_Crop]], *, packed: bool) -> Batch:
        items = [item for row in rows for item in row]
        waveforms = allocate((len(items), 1, self._length), np.float32)
        for row, item in zip(waveforms[:, 0], items, strict=True):
            row[: len(item.waveform)] = item.waveform
            row[len(item.waveform) :] = 0
        lengths = np.array([len(item.waveform) for item in items], np.int64)
        texts = [item.text for item in items]
        batch = Batch(
            audio_text={"text": texts, "waveform": outbound(waveforms), "lengths": outbound(lengths)}
        )
        batch.sample_keys = [item.__key__ for item in items]
        return batch
