"""Audio clips with a text each."""

from dataclasses import dataclass, field
from typing import Any

from megatron.energon import Sample

from ..media.audio import AudioClip, as_recording
from .factory import MediaWebdataset, Parts, described, missing_part, only_item
from .parts import AUDIO_PARTS


@dataclass(kw_only=True, slots=True)
class AudioTextSample(Sample):
    #: A float32 [channels, samples] tensor in [-1, 1]; the file's bytes with `decoder=None`.
    waveform: Any
    sampling_rate: int
    text: str
    #: The columns that `convert --keep` stored.
    meta: dict[str, Any] = field(default_factory=dict)


class AudioTextWebdataset(MediaWebdataset[AudioTextSample]):
    """Reads one clip a sample, with its text from a .txt part or from "text" or "caption" in a .json part."""

    __sample_type__ = AudioTextSample
    extensions = frozenset(("json", "txt", *AUDIO_PARTS))
    optional_fields = ("meta",)

    def find_fields(self, parts: Parts) -> Parts:
        text, _, meta = described(parts)
        if text is None:
            raise missing_part('.txt part, and no "text" or "caption" in a .json part')
        return {"waveform": only_item(parts, AUDIO_PARTS, "audio clip"), "text": text, "meta": meta}

    def settle_fields(self, fields: Parts) -> Parts:
        audio = fields["waveform"]
        if isinstance(audio, AudioClip):
            fields["waveform"], fields["sampling_rate"] = audio
        elif "sampling_rate" not in fields:
            fields["sampling_rate"] = as_recording(audio).sampling_rate
        return fields
