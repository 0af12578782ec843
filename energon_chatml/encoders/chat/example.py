"""Any sample type that we know, as an `Example`: a conversation with its media."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from megatron.energon import CaptioningSample, Sample, TextSample, VQASample

from ...conversation import Conversation, Media, Turn, parse_stored
from ...conversation.placement import place_media
from ...conversation.values import as_list, as_text
from ...errors import DataError
from ...flavors import AudioTextSample, CaptionedImageSample
from ...media.audio import Recording, as_recording
from ...media.images import Picture
from ...media.specs import as_picture


@dataclass(frozen=True, slots=True)
class Video:
    frames: list[Picture]
    timestamps_seconds: list[float]
    #: The video's own sound, over the same span of time as the frames.
    soundtrack: Recording | None = None

    @property
    def frame_seconds(self) -> float:
        """The mean time between the frames. A single frame counts as half a second."""
        times = self.timestamps_seconds
        return (times[-1] - times[0]) / (len(times) - 1) if times[-1] > times[0] else 0.5


MediaItem = Picture | Video | Recording


@dataclass(slots=True)
class Example:
    """One sample, whatever its type or dialect, before it is tokenized."""

    conversation: Conversation
    #: In the order in which they appear in the conversation, still encoded.
    media: list[MediaItem] = field(default_factory=list)
    #: The columns that `convert --keep` stored.
    meta: dict[str, Any] = field(default_factory=dict)
    #: The name of the dataset's folder.
    dataset: str = ""


def read_sample(sample: Sample) -> tuple[Conversation, list[MediaItem]]:
    """The conversation, and its media in the order in which they appear in it."""
    if hasattr(sample, "conversation"):  # ours, or another project's ChatMLSample
        return _read_chat(sample)
    conversation, media = _read_other_type(sample)
    conversation.meta = dict(getattr(sample, "meta", None) or {})
    return conversation, media


def _read_other_type(sample: Sample) -> tuple[Conversation, list[MediaItem]]:
    if isinstance(sample, TextSample):
        return Conversation(text=as_text(sample.text, "the text")), []
    if isinstance(sample, CaptioningSample | CaptionedImageSample):
        return _exchange("Describe this image.", sample.caption, Media.IMAGE), [as_picture(sample.image)]
    if isinstance(sample, VQASample):
        return _exchange(sample.context, _best_answer(sample), Media.IMAGE), [as_picture(sample.image)]
    if isinstance(sample, AudioTextSample):
        recording = as_recording(sample.waveform, sample.sampling_rate)
        return _exchange("Describe this audio.", sample.text, Media.AUDIO), [recording]
    raise DataError(
        "wrong_sample_type",
        f"a {type(sample).__name__} is not a conversation. Take its dataset out of the blend.",
    )


def encoded_bytes(media: list[MediaItem]) -> int:
    return sum(len(source) if isinstance(source, bytes) else source.nbytes for source in sources_of(media))


def sources_of(media: list[MediaItem]) -> Iterator[bytes | np.ndarray]:
    """The file, or the array, of each image, frame and clip."""
    for item in media:
        if isinstance(item, Video):
            yield from (frame.source for frame in item.frames)
            if item.soundtrack:
                yield item.soundtrack.source
        else:
            yield item.source


def _read_chat(sample: Sample) -> tuple[Conversation, list[MediaItem]]:
    images, videos = as_list(getattr(sample, "imgs", None)), as_list(getattr(sample, "videos", None))
    audios = as_list(getattr(sample, "audios", None))
    counts = {Media.IMAGE: len(images), Media.VIDEO: len(videos), Media.AUDIO: len(audios)}
    conversation = parse_stored(sample.conversation, counts)
    if not (videos or audios):
        return conversation, list(map(as_picture, images))

    def video(index: int) -> Video:
        frames, clip = [as_picture(frame) for frame in videos[index]], conversation.soundtracks.get(index)
        soundtrack = None if clip is None else as_recording(audios[clip])
        return Video(frames, conversation.timestamps(index, len(frames)), soundtrack)

    queues: dict[Media, Iterator[MediaItem]] = {
        Media.IMAGE: map(as_picture, images),
        Media.VIDEO: map(video, range(len(videos))),
        Media.AUDIO: map(as_recording, audios),
    }
    return conversation, [next(queues[kind]) for kind in conversation.media]


def _exchange(prompt: object, answer: object, kind: Media) -> Conversation:
    turns = [Turn("user", [as_text(prompt, "the question")])]
    if answer is not None:
        turns.append(Turn("assistant", [as_text(answer, "the answer")]))
    place_media(turns, {kind: 1})
    return Conversation(turns)


def _best_answer(sample: VQASample) -> object:
    answers = as_list(sample.answers)
    weights = [1] * len(answers) if sample.answer_weights is None else list(sample.answer_weights)
    return answers[weights.index(max(weights))] if answers else None
