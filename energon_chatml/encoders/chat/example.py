"""Any sample type that we know, as an `Example`: a conversation with its media."""

from dataclasses import dataclass, field
from typing import Any

from megatron.energon import CaptioningSample, TextSample, VQASample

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

    @property
    def frame_seconds(self) -> float:
        """The time between frames, as achieved rather than as asked for."""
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


def read_sample(sample: Any) -> tuple[Conversation, list[MediaItem]]:
    """The conversation, and its media in the order in which they appear in it."""
    if hasattr(sample, "conversation"):  # ours, or another project's ChatMLSample
        return _read_chat(sample)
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
    sources = (part.source for item in media for part in (item.frames if isinstance(item, Video) else [item]))
    return sum(len(source) if isinstance(source, bytes) else source.nbytes for source in sources)


def _read_chat(sample: Any) -> tuple[Conversation, list[MediaItem]]:
    images, videos, audios = (as_list(getattr(sample, name, None)) for name in ("imgs", "videos", "audios"))
    counts = {Media.IMAGE: len(images), Media.VIDEO: len(videos), Media.AUDIO: len(audios)}
    conversation = parse_stored(sample.conversation, counts)
    if not (images or videos or audios):
        return conversation, []
    queues: dict[Media, Any] = {
        Media.IMAGE: map(as_picture, images),
        Media.VIDEO: (
            Video([as_picture(frame) for frame in frames], conversation.timestamps(index, len(frames)))
            for index, frames in enumerate(videos)
        ),
        Media.AUDIO: map(as_recording, audios),
    }
    return conversation, [next(queues[kind]) for kind in conversation.media]


def _exchange(prompt: Any, answer: Any, kind: Media) -> Conversation:
    turns = [Turn("user", [as_text(prompt, "the question")])]
    if answer is not None:
        turns.append(Turn("assistant", [as_text(answer, "the answer")]))
    place_media(turns, {kind: 1})
    return Conversation(turns)


def _best_answer(sample: VQASample) -> Any:
    answers = as_list(sample.answers)
    weights = [1] * len(answers) if sample.answer_weights is None else list(sample.answer_weights)
    return answers[weights.index(max(weights))] if answers else None
