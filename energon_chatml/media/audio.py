"""Encoded audio: its length from the header, and any window of it as a waveform."""

import io
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import av
import numpy as np
import soundfile
import soxr

from ..errors import DataError
from .containers import damaged, open_container

if TYPE_CHECKING:
    import torch

MAX_SAMPLES = 2**31  # over all channels: six hours of 48 kHz stereo
_RESAMPLER_MARGIN_SECONDS = 0.02


class AudioClip(NamedTuple):
    waveform: "torch.Tensor"  # float32 [channels, samples] in [-1, 1]
    sampling_rate: int


@dataclass(frozen=True, slots=True)
class Recording:
    """A clip whose length is known, and whose samples are decoded only when asked for."""

    source: bytes | np.ndarray = field(repr=False)  # a file's bytes, or float32 [samples, channels]
    sampling_rate: int
    length: int

    @classmethod
    def open(cls, data: bytes) -> "Recording":
        """libsndfile seeks to the sample in WAV, FLAC, MP3 and Ogg. Other formats are decoded whole."""
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                recording, channels = cls(data, file.samplerate, file.frames), file.channels
        except soundfile.SoundFileError:
            return cls._decode_with_pyav(data)
        if recording.length * channels > MAX_SAMPLES:
            # libsndfile gives the largest int64 for a stream that doesn't state its length.
            if recording.length == 2**63 - 1:
                return cls._decode_with_pyav(data)
            raise _too_long()
        if not recording.length:
            raise damaged("audio", "it has no samples")
        if _is_cut(data):
            raise damaged("audio", "it ends before its stated end")
        return recording

    @classmethod
    def _decode_with_pyav(cls, data: bytes) -> "Recording":
        blocks, total = [], 0
        with open_container(data, "audio") as container:
            to_float = av.AudioResampler(format="fltp")
            for frame in container.decode(audio=0):
                for converted in to_float.resample(frame):
                    blocks.append(converted.to_ndarray().T)
                    total += blocks[-1].size
                if total > MAX_SAMPLES:
                    raise _too_long()
        if not blocks:
            raise damaged("audio", "it has no samples")
        samples = np.concatenate(blocks)
        return cls(samples, frame.sample_rate, len(samples))

    @property
    def seconds(self) -> float:
        return self.length / self.sampling_rate

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """float32 [samples, channels], at the file's own rate."""
        stop = self.length if stop is None else min(stop, self.length)
        if isinstance(self.source, np.ndarray):
            return self.source[start:stop]
        try:
            with soundfile.SoundFile(io.BytesIO(self.source)) as file:
                if start:
                    file.seek(start)
                if file.subtype == "PCM_16":  # libsndfile would convert 8 KB at a time, five times slower
                    samples = file.read(stop - start, dtype="int16", always_2d=True).astype(np.float32)
                    samples *= 1 / 32768
                else:
                    samples = file.read(stop - start, dtype="float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise damaged("audio", error) from None
        # An MP3 without an index only estimates its length.
        if len(samples) < stop - start - self.sampling_rate // 4:
            raise damaged("audio", f"it ends before its stated {self.seconds:.1f} s")
        return samples

    def clip(self) -> AudioClip:
        import torch

        return AudioClip(torch.from_numpy(np.ascontiguousarray(self.read().T)), self.sampling_rate)

    def mono(self, sampling_rate: int, *, start: int = 0, length: int | None = None) -> np.ndarray:
        """The mean of the channels at `sampling_rate`, in which `start` and `length` are counted too.

        Only that window is decoded, with a margin, so that the resampler's filter sees real neighbours.
        """
        ratio = self.sampling_rate / sampling_rate
        # Starting where both rates have a sample keeps the window in phase with the whole clip.
        period = sampling_rate // math.gcd(sampling_rate, self.sampling_rate)
        margin = math.ceil(_RESAMPLER_MARGIN_SECONDS * sampling_rate)
        first = max(start - margin, 0) // period * period
        stop = None if length is None else math.ceil((start + length + margin) * ratio)
        samples = self.read(round(first * ratio), stop)
        channels = samples.shape[1]
        mono = samples[:, 0] if channels == 1 else sum(samples.T[1:], samples[:, 0]) / np.float32(channels)
        if sampling_rate != self.sampling_rate:
            mono = soxr.resample(mono, self.sampling_rate, sampling_rate)
        return mono[start - first :][:length]

    def check_whole(self) -> None:
        """Raise if the file was cut short, by decoding its last second."""
        self.read(max(self.length - self.sampling_rate, 0))


def as_recording(audio: object, sampling_rate: int | None = None) -> Recording:
    """The way back, from bytes or from what a decoder made of them."""
    if isinstance(audio, Recording):
        return audio
    if isinstance(audio, bytes):
        return Recording.open(audio)
    waveform, rate = audio if isinstance(audio, tuple) else (audio, sampling_rate)
    if rate is None:
        raise DataError("damaged_audio", "the waveform has no sampling rate. Store the audio file instead.")
    samples = np.atleast_2d(np.asarray(waveform, np.float32)).T
    return Recording(samples, rate, len(samples))


def _too_long() -> DataError:
    return DataError("too_large", f"the audio has more than {MAX_SAMPLES:,} samples. Cut it into clips.")


def _is_cut(data: bytes) -> bool:
    """libsndfile takes a cut WAV or Ogg file for a shorter one."""
    if data.startswith(b"RIFF"):
        stated = int.from_bytes(data[4:8], "little")
        return len(data) + 64 < stated < 0x7FFF0000  # writers that stream put a huge number here
    if data.startswith(b"OggS"):
        last_page = data[data.rfind(b"OggS\0") :]
        if len(last_page) < 27:
            return True
        segments = last_page[27 : 27 + last_page[26]]
        return len(last_page) < 27 + last_page[26] + sum(segments)
    return False
