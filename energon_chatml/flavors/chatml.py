"""Conversations with images, videos and audio."""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

from megatron.energon import Sample

from .._energon.names import FatalSampleError
from ..conversation.values import fields_of, from_json
from ..errors import UserError
from ..media.file_names import in_listed_order
from ..media.nested import Frames
from .factory import MediaWebdataset, Parts, decode_utf8, missing_part, parts_with
from .parts import AUDIO_PARTS, IMAGE_PARTS, VIDEO_PARTS


@dataclass(kw_only=True, slots=True)
class ChatMLSample(Sample):
    #: The stored JSON, as a string.
    conversation: str
    #: Images in the type of the decoder's spec: by default float [3, H, W] tensors in [0, 1].
    imgs: list[Any] = field(default_factory=list)
    #: For each video, its frames, in the same type as the images.
    videos: list[list[Any]] = field(default_factory=list)
    #: For each clip, its `waveform` and `sampling_rate`.
    audios: list[Any] = field(default_factory=list)


class UnknownColoursError(UserError, FatalSampleError):
    """Stock Energon would skip each sample for any other kind of error, and go on."""


class ChatMLWebdataset(MediaWebdataset[ChatMLSample]):
    """Reads our ChatML shards, and those of Pai-Megatron-Patch, Megatron-Bridge and FlagScale."""

    __sample_type__ = ChatMLSample
    extensions = frozenset(("json", *IMAGE_PARTS, *VIDEO_PARTS, *AUDIO_PARTS))
    optional_fields = ("imgs", "videos", "audios", "tools")
    field_aliases: ClassVar = {"audio": "audios", "tools": "tools"}

    def find_fields(self, parts: Parts) -> Parts:
        conversation = parts.get("conversation.json") or parts.get("json")
        if conversation is None:
            raise missing_part("json or conversation.json part")
        fields: Parts = {"conversation": conversation}
        for name, extensions in (("imgs", IMAGE_PARTS), ("videos", VIDEO_PARTS), ("audios", AUDIO_PARTS)):
            fields[name] = []
            found = parts_with(parts, extensions)
            if len(found) > 1:
                found = in_listed_order(found, _listed_files(conversation, name))
            for part in found:
                fields[name] += _as_list(parts[part])
        return fields

    def settle_fields(self, fields: Parts) -> Parts:
        for name in ("imgs", "videos", "audios"):
            fields[name] = _as_list(fields.get(name))
        extras = {}
        if tools := fields.pop("tools", None):
            extras["tools"] = tools
        if videos := fields["videos"]:
            timestamps = [getattr(video, "timestamps_seconds", None) or [] for video in videos]
            if any(timestamps):  # a video file was sampled just now
                extras["video_timestamps"] = timestamps
            fields["videos"] = [list(video) for video in videos]
        fields["conversation"] = _as_json(fields.get("conversation"), extras)
        has_pais_marks = (fields["imgs"] or videos) and '"second_per_grid_ts"' in fields["conversation"]
        if has_pais_marks and not self.colours_are_known:
            raise UnknownColoursError(
                f"{self.path}: these shards look like those of Pai-Megatron-Patch's converter, which stores "
                "images with red and blue swapped. Add `swap_red_blue: true` to .nv-meta/dataset.yaml, and "
                "look at them with `energon-chatml preview`. If faces are blue there, make it `false`."
            )
        return fields


def _listed_files(conversation: bytes | str, field_name: str) -> object:
    """What the sample's JSON lists under "images" or "image", or under the like for other media."""
    row = from_json(decode_utf8(conversation), "the conversation")
    fields = fields_of(row, "the conversation") if isinstance(row, dict) else {}
    key = "images" if field_name == "imgs" else field_name
    return fields.get(key) or fields.get(key.removesuffix("s"))


def _as_list(media: object) -> list[object]:
    """A nested part is a list already. `Frames` are one video."""
    if isinstance(media, list) and not isinstance(media, Frames):
        return media
    return [] if media is None else [media]


def _as_json(conversation: object, extras: Parts) -> str:
    if conversation is None:
        raise missing_part("conversation")
    if isinstance(conversation, bytes | str):
        conversation = decode_utf8(conversation)
        if not extras:
            return conversation
        conversation = from_json(conversation, "the conversation")
    if extras:
        wrapped = conversation if isinstance(conversation, dict) else {"conversations": conversation}
        conversation = {**wrapped, **extras}
    return json.dumps(conversation, ensure_ascii=False)
