"""One row as the parts of one sample."""

import pickle
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from ..conversation import Media, has_dialect, parse_row
from ..conversation.values import as_list, as_text, first_of, malformed
from ..errors import DataError
from .columns import CAPTIONS, IDS, SampleType, media_reference
from .media_files import MediaFiles

MAX_PART_BYTES = 4 << 30
_PICKLE_PROTOCOL = 4


class Sample(NamedTuple):
    parts: dict[str, bytes]
    #: A hash of each image, video and clip, or of the text if there are none. These decide the split.
    fingerprints: list[int]


def make_sample(sample_type: SampleType, row: Any, files: MediaFiles) -> Sample:
    if sample_type == "chat":
        return _chat(row, files)
    if not isinstance(row, dict):
        raise malformed("the row", row, "it must be a JSON object")
    if has_dialect(row):
        raise _unmatched(row, f"it is a chat, in a dataset of the type {sample_type}. Convert chats apart")
    if sample_type == "captioned-image":
        caption = _caption(row, "image")
        image = files.image(_only_reference(row, "image"))
        description = {"id": first_of(row, *IDS), "caption": caption}
        return Sample({"json": msgspec.json.encode(description), "jpg": image}, [xxh3_64_intdigest(image)])
    if (text := _caption(row, "audio")) is None:
        raise _unmatched(row, "an audio clip needs a caption. Add one")
    audio = files.audio(_only_reference(row, "audio"))
    description = {"id": first_of(row, *IDS), "text": text}
    return Sample({"json": msgspec.json.encode(description), "wav": audio}, [xxh3_64_intdigest(audio)])


def _chat(row: Any, files: MediaFiles) -> Sample:
    conversation, references = parse_row(row)
    images = [files.image(reference) for reference in references[Media.IMAGE]]
    videos = [files.video(reference) for reference in references[Media.VIDEO]]
    audios = [files.audio(reference) for reference in references[Media.AUDIO]]
    conversation.video_timestamps = [video.timestamps_seconds for video in videos]
    parts = {"json": conversation.to_json()}
    for name, items in (("jpgs", images), ("videos", [video.frames for video in videos]), ("wavs", audios)):
        if items:
            parts[name] = pickle.dumps(items, _PICKLE_PROTOCOL)
            if len(parts[name]) > MAX_PART_BYTES:
                raise DataError(
                    "too_large", f"the row's {name} pass {MAX_PART_BYTES:,} bytes. Split the row."
                )
    contents = [*images, *(b"".join(video.frames) for video in videos), *audios] or [parts["json"]]
    return Sample(parts, [xxh3_64_intdigest(content) for content in contents])


def _only_reference(row: dict[str, Any], kind: str) -> Any:
    references = as_list(media_reference(row, kind))
    if len(references) != 1:
        raise _unmatched(
            row, f"it names {len(references)} {kind} files and needs one. Try --column {kind}=NAME"
        )
    return references[0]


def _caption(row: dict[str, Any], kind: str) -> str | None:
    if row.keys().isdisjoint(CAPTIONS):
        used = (kind, f"{kind}s", *IDS)
        if any(isinstance(value, str | list) for name, value in row.items() if name not in used):
            raise _unmatched(
                row, "none is known as a caption. Give --column caption=NAME, or --column caption= for none"
            )
    captions = next(filter(None, (as_list(row.get(name)) for name in CAPTIONS)), [])
    if len(captions) > 1:
        raise malformed("the caption", captions, "a sample has just one. Give each caption a row of its own")
    return as_text(captions[0], "the caption") or None if captions else None


def _unmatched(row: dict[str, Any], why: str) -> DataError:
    return DataError("unknown_dialect", f"the row has the keys {list(row)!r:.400}, but {why}.")
