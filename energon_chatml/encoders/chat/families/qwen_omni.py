"""Qwen2.5-Omni and Qwen3-Omni: Qwen2-VL's pixels, with audio, and videos interleaved with their sound."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ....conversation import Box
from ....media.audio import Recording
from ....media.images import Picture
from ...pretrained import model_config
from ..example import MediaItem, Video
from ..templates.template import ChatTemplate
from . import processors
from .audio import AudioFeatures, FullLengthWhisperFeatures, windows
from .base import FamilyOptions, scaled_coordinates
from .mrope import Block, GridBlock
from .qwen_vl import Qwen
from .tuned import MediaTokens

if TYPE_CHECKING:
    from transformers import ProcessorMixin


class QwenOmni(Qwen):
    """An audio token takes one position on the time axis, so sound and frames share one clock."""

    step_seconds_name = "video_second_per_grid"
    takes_soundtracks = True
    audio: AudioFeatures
    default_positions_per_second: float

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        # The processor orders the tokens by its rate, and the model gives them positions by its own.
        self._order_rate = getattr(processor, "position_id_per_seconds", self.default_positions_per_second)
        thinker = (model_config(processor.tokenizer.name_or_path) or {}).get("thinker_config", {})
        self._position_rate = options.tokens_per_second or thinker.get(
            "position_id_per_seconds", self._order_rate
        )

    def audio_counts(self, frames: int) -> tuple[int, list[int]]:
        """The tokens for so many frames of features, and the windows that the audio encoder attends over."""
        raise NotImplementedError

    def feature_frames(self, lengths: list[int]) -> list[int]:
        """The frames of features for each of a sample's clips."""
        return [-(-length // self.processor.feature_extractor.hop_length) for length in lengths]

    def interleave(self, video_times: np.ndarray, audio_times: np.ndarray, rate: float) -> np.ndarray:
        """The order of a video's tokens and its soundtrack's, as indexes into the two together."""
        raise NotImplementedError

    def soundtrack_block(self, frames: GridBlock, audio_tokens: int) -> Block:
        raise NotImplementedError

    def tokens(self, media: list[MediaItem]) -> list[MediaTokens]:
        lengths = [self.audio.length(clip) for clip in self.recordings(media)]
        counts = map(self.audio_counts, self.feature_frames(lengths))
        tokens = []
        for item in media:
            if isinstance(item, Recording):
                count, patches = next(counts)
                tokens.append(MediaTokens(self.processor.audio_token, [count], patches))
            elif isinstance(item, Video) and item.soundtrack:
                tokens.append(self._tokens_with_sound(item, *next(counts)))
            else:
                tokens += super().tokens([item])
        return tokens

    def step_times(self, video: Video, steps: int) -> np.ndarray:
        seconds = np.arange(steps, dtype=np.float32) * np.float32(self.step_seconds(video))
        return (seconds * np.float32(self._position_rate)).astype(self.position_dtype)

    def length_settings(self) -> dict[str, object]:
        return {**super().length_settings(), "position_id_per_seconds": self._order_rate}

    def probe_call(self, item: MediaItem) -> tuple[str, dict[str, object]]:
        if not isinstance(item, Video):
            return super().probe_call(item)
        processor = self.processor
        arguments: dict[str, object] = {"fps": 1 / item.frame_seconds}
        if item.soundtrack:
            arguments["audio"] = [processors.content_of(processor, item.soundtrack)]
            if hasattr(processor, "load_audio_from_video"):
                arguments.update(load_audio_from_video=True, audio_from_video_indices=[0])
            else:  # the name in earlier releases
                arguments.update(use_audio_in_video=True)
        return processor.vision_bos_token + processor.video_token + processor.vision_eos_token, arguments

    def _tokens_with_sound(self, video: Video, audio_tokens: int, audio_patches: list[int]) -> MediaTokens:
        processor, silent = self.processor, self.video_tokens(video)
        steps, rows, columns = self.token_grid(video)
        times = np.arange(steps).repeat(rows * columns) * self.step_seconds(video) * self._order_rate
        is_audio = self.interleave(times, np.arange(audio_tokens), self._order_rate) >= len(times)
        starts = [0, *(np.flatnonzero(np.diff(is_audio)) + 1).tolist()]
        text = "".join(
            processor.audio_token if is_audio[start] else processor.video_token for start in starts
        )
        return MediaTokens(
            processor.audio_bos_token + text + processor.audio_eos_token,
            [end - start for start, end in itertools.pairwise([*starts, len(is_audio)])],
            [*silent.patches, *audio_patches],
            [self.soundtrack_block(GridBlock(rows, columns, self.step_times(video, steps)), audio_tokens)],
        )


class Qwen25Omni(QwenOmni):
    """Frames and sound alternate in chunks of two seconds."""

    processor_names = ("Qwen2_5OmniProcessor",)
    default_positions_per_second = 25

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._chunk_seconds = getattr(processor, "seconds_per_chunk", 2.0)
        self.audio = FullLengthWhisperFeatures(
            processor,
            "feature_attention_mask",
            longest=processor.feature_extractor.n_samples,
            padding="max_length",
            return_attention_mask=True,
        )

    def audio_counts(self, frames: int) -> tuple[int, list[int]]:
        convolved = (frames + 1) // 2
        return convolved // 2, windows(convolved, 100)

    def interleave(self, video_times: np.ndarray, audio_times: np.ndarray, rate: float) -> np.ndarray:
        chunks = [
            _chunk_numbers(times, int(rate * self._chunk_seconds)) for times in (video_times, audio_times)
        ]
        return np.concatenate(chunks).argsort(kind="stable")

    def soundtrack_block(self, frames: GridBlock, audio_tokens: int) -> Block:
        return _MarkedBlock(_InterleavedBlock(self, frames, audio_tokens, self._position_rate))

    def box_coordinates(self, box: Box, picture: Picture) -> list[int]:
        return scaled_coordinates(box, picture, self.resized_size(picture))


class Qwen3Omni(QwenOmni):
    """Frames and sound are merged token by token, and positions in time are fractions."""

    processor_names = ("Qwen3OmniMoeProcessor",)
    default_positions_per_second = 13
    position_dtype = np.float32

    def __init__(self, processor: "ProcessorMixin", template: ChatTemplate, options: FamilyOptions) -> None:
        super().__init__(processor, template, options)
        self._window = 2 * getattr(processor, "n_window", 50)
        self.audio = AudioFeatures(
            processor, "feature_attention_mask", padding=True, truncation=False, return_attention_mask=True
        )

    def feature_frames(self, lengths: list[int]) -> list[int]:
        """The extractor drops a last, partial frame. Shorter clips keep theirs, because they are padded."""
        most = max(lengths, default=0) // self.processor.feature_extractor.hop_length
        return [min(frames, most) for frames in super().feature_frames(lengths)]

    def audio_counts(self, frames: int) -> tuple[int, list[int]]:
        whole, rest = divmod(frames, self._window)
        tokens = 13 * whole + math.ceil(rest / 8)  # a whole window of 100 frames is halved three times
        return tokens, windows(tokens, 8 * 13)

    def interleave(self, video_times: np.ndarray, audio_times: np.ndarray, rate: float) -> np.ndarray:
        return np.concatenate([video_times, audio_times]).argsort(kind="stable")

    def soundtrack_block(self, frames: GridBlock, audio_tokens: int) -> Block:
        return _InterleavedBlock(self, frames, audio_tokens, self._position_rate)


@dataclass(frozen=True)
class _InterleavedBlock:
    family: QwenOmni
    frames: GridBlock
    audio_tokens: int
    rate: float
    lead = 0

    def positions(self, start: float) -> np.ndarray:
        video = self.frames.positions(start)
        audio = np.tile(np.arange(self.audio_tokens, dtype=np.float32) + np.float32(start), (3, 1))
        order = self.family.interleave(video[0] - video[0, 0], audio[0] - audio[0, 0], self.rate)
        return np.concatenate([video, audio], axis=1)[:, order]


@dataclass(frozen=True)
class _MarkedBlock:
    """In Qwen2.5-Omni, the two tokens that open a video with sound share a position, as do the last two."""

    inner: Block
    lead = 2

    def positions(self, start: float) -> np.ndarray:
        inner = self.inner.positions(start + 1)
        return np.hstack([np.full((3, 2), start), inner, np.full((3, 2), inner[:, -1].max() + 1)])


def _chunk_numbers(times: np.ndarray, chunk: int) -> np.ndarray:
    """The chunk of each token. As in the model, the number rises by one at most from a token to the next."""
    counting = np.arange(len(times))
    return np.minimum.accumulate(times // chunk - counting) + counting
