"""Audio features, which the processor's own extractor computes."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ....errors import DataError
from ....media.audio import Recording
from ....media.nested import map_items
from ...transport import allocate, outbound
from . import processors
from .tensors import concatenate_padded

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_SHORTEST_SECONDS = 0.05  # less than this gives no token, or too few frames to normalise


class AudioFeatures:
    """Extracts the clips of one sample together, as the processor does, and pads the samples of a batch.

    Args:
        mask_name: The model's name for the mask of frames.
        longest: The samples after which the processor would silently cut a clip short.
        arguments: What the processor passes to its extractor.
    """

    def __init__(
        self, processor: "ProcessorMixin", mask_name: str, longest: int | None = None, **arguments: object
    ) -> None:
        self._processor, self._mask_name, self._longest = processor, mask_name, longest
        self._extractor = processor.feature_extractor
        self._rate = processors.sampling_rate_of(processor)
        self._arguments = {"sampling_rate": self._rate, "return_tensors": "pt", **arguments}
        silence = self._extract([np.zeros(self._rate, np.float32)])
        self._empty = {name: tensor[:0].clone() for name, tensor in silence.items()}

    def length(self, recording: Recording) -> int:
        """The clip's number of samples at the model's rate."""
        length = processors.waveform_length(self._processor, recording)
        if recording.seconds < _SHORTEST_SECONDS:
            raise DataError(
                "audio_too_short",
                f"the clip lasts {recording.seconds:.3f} s, and the model needs {_SHORTEST_SECONDS} s. "
                "Remove it.",
            )
        if self._longest and length > self._longest:
            raise clip_too_long(recording, self._longest / self._rate)
        return length

    def extract(self, clips: list[Recording]) -> dict[str, torch.Tensor]:
        return self._extract(
            map_items(lambda clip: processors.waveform_of(self._processor, clip), clips, "clip")
        )

    def collate(self, samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {
            name: concatenate_padded([sample[name] for sample in samples] or [empty])
            for name, empty in self._empty.items()
        }

    def _extract(self, waveforms: list[np.ndarray], **arguments: object) -> dict[str, torch.Tensor]:
        output = dict(self._extractor(waveforms, **self._arguments, **arguments))
        features = output.pop("input_features")
        [mask] = output.values()
        return {"input_features": features, self._mask_name: mask}


class FullLengthWhisperFeatures(AudioFeatures):
    """Whisper's features, padded to the extractor's full length, which is five minutes in Qwen2.5-Omni.

    Every frame of the padding has the same values, so only the first few are computed.
    """

    def collate(self, samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        frames = self._extractor.nb_max_frames
        clips = [clip for sample in samples for clip in zip(*sample.values(), strict=True)]
        features = allocate((len(clips), self._extractor.feature_size, frames), np.float32)
        masks = np.zeros((len(clips), frames), np.int32)
        for row, (values, mask) in enumerate(clips):
            features[row, :, : len(mask)] = values.numpy()
            features[row, :, len(mask) :] = values.numpy()[:, -1:]
            masks[row, : len(mask)] = mask.numpy()
        return {"input_features": outbound(features), self._mask_name: outbound(masks)}

    def _extract(self, waveforms: list[np.ndarray], **arguments: object) -> dict[str, torch.Tensor]:
        hop = self._extractor.hop_length
        length = (max(map(len, waveforms)) + 2 * self._extractor.n_fft) // hop * hop
        return super()._extract(waveforms, max_length=min(length, self._extractor.n_samples))


def clip_too_long(recording: Recording, most_seconds: float) -> DataError:
    return DataError(
        "audio_too_long",
        f"the clip lasts {recording.seconds:.1f} s, and the model hears {most_seconds:g} s at most. "
        "Cut it into clips.",
    )


def windows(frames: int, size: int) -> list[int]:
    """The groups that an audio encoder attends over, for its cost."""
    return [min(size, frames - start) for start in range(0, frames, size)]
