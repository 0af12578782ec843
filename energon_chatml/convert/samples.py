"""A draft and its media files as the parts of one sample."""

import pickle
from collections.abc import Mapping, Sequence

import msgspec
from xxhash import xxh3_64_intdigest

from ..conversation import Conversation, Media
from ..conversation.media_uses import NO_MEDIA
from ..conversation.stored import as_stored
from ..errors import DataError
from ..media.images import Picture
from .columns import SampleType
from .drafts import Draft
from .media_files import MediaFiles

MAX_PART_BYTES = 4 << 30
_PICKLE_PROTOCOL = 4
_CONTENT_FIELDS = ("conversations", "turns", "document", "text", "caption")


class Sample(msgspec.Struct):
    parts: dict[str, bytes]
    #: A hash of each image, video and clip, and last one of the whole content. These decide the split.
    fingerprints: list[int]


def make_sample(sample_type: SampleType, draft: Draft, files: MediaFiles) -> Sample:
    conversation = draft.conversation
    if sample_type == "chat":
        return _chat(draft, files)
    if sample_type == "captioned-image":
        part, text_name, media = "jpg", "caption", files.image(draft.uses[Media.IMAGE][0])[0]
    else:
        part, text_name, media = "wav", "text", files.audio(draft.uses[Media.AUDIO][0])
    stored = {"id": conversation.id, text_name: conversation.text}
    if conversation.meta:
        stored = {"format": 2, **stored, "meta": conversation.meta}
    return Sample({"json": _encode(stored), part: media}, fingerprints_of(stored, [media]))


def fingerprints_of(stored: Mapping[str, object], media: Sequence[bytes]) -> list[int]:
    """`stored` is the JSON part, and `media` the images, each video's joined frames, and the clips.

    The id, the label and the kept columns are no part of the content.
    """
    fingerprints = list(map(xxh3_64_intdigest, media))
    for name in _CONTENT_FIELDS:
        if (content := stored.get(name)) is not None:
            break
    fingerprints.append(xxh3_64_intdigest(_encode((content, fingerprints))))
    return fingerprints


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeError) as error:  # only a transform can put such a value in a row
        raise DataError("malformed_row", f"a value can't be stored as JSON ({error}). Convert it.") from None


def _chat(draft: Draft, files: MediaFiles) -> Sample:
    conversation, uses = draft.conversation, draft.uses
    if uses is NO_MEDIA:
        stored = as_stored(conversation)
        return Sample({"json": _encode(stored)}, fingerprints_of(stored, ()))
    images = []
    for number, use in enumerate(uses[Media.IMAGE]):
        image, original = files.image(use)
        images.append(image)
        if original is not None:
            _scale_boxes(conversation, number, original, Picture.open(image))
    videos = [files.video(use) for use in uses[Media.VIDEO]]
    audios = [files.audio(use) for use in uses[Media.AUDIO]]
    for number, use in enumerate(uses[Media.VIDEO]):
        conversation.video_timestamps.append(videos[number].timestamps_seconds)
        if use.with_soundtrack:
            conversation.soundtracks[number] = len(audios)
            audios.append(files.soundtrack(use))
    stored = as_stored(conversation)
    parts = {"json": _encode(stored)}
    for name, items in (("jpgs", images), ("videos", [video.frames for video in videos]), ("wavs", audios)):
        if items:
            parts[name] = pickle.dumps(items, _PICKLE_PROTOCOL)
            if len(parts[name]) > MAX_PART_BYTES:
                raise DataError(
                    "too_large", f"the row's {name} pass {MAX_PART_BYTES:,} bytes. Split the row."
                )
    media = [*images, *(b"".join(video.frames) for video in videos), *audios]
    return Sample(parts, fingerprints_of(stored, media))


def _scale_boxes(conversation: Conversation, image: int, original: Picture, resized: Picture) -> None:
    factors = (resized.width / original.width, resized.height / original.height) * 2
    for turn in conversation.turns + conversation.rejected:
        for box in turn.boxes:
            if box.image == image and box.unit == "pixels":
                box.coordinates = [
                    value * factor for value, factor in zip(box.coordinates, factors, strict=False)
                ]
