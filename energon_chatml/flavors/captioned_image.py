"""Images with a caption each, or alone."""

from dataclasses import dataclass, field
from typing import Any

from megatron.energon import Sample

from .factory import MediaWebdataset, Parts, described, only_item
from .parts import IMAGE_PARTS


@dataclass(kw_only=True, slots=True)
class CaptionedImageSample(Sample):
    #: In the type of the decoder's spec: by default a float [3, H, W] tensor in [0, 1].
    image: Any
    #: None in an image-only corpus.
    caption: str | None = None
    #: The source row's own id, or else the sample's key.
    id: Any = None
    #: The columns that `convert --keep` stored.
    meta: dict[str, Any] = field(default_factory=dict)


class CaptionedImageWebdataset(MediaWebdataset[CaptionedImageSample]):
    """Reads one image a sample, with its caption from a .txt part or from "caption" in a .json part."""

    __sample_type__ = CaptionedImageSample
    extensions = frozenset(("json", "txt", *IMAGE_PARTS))
    optional_fields = ("caption", "id", "meta")

    def find_fields(self, parts: Parts) -> Parts:
        caption, row_id, meta = described(parts)
        return {
            "image": only_item(parts, IMAGE_PARTS, "image"),
            "caption": caption,
            "id": row_id,
            "meta": meta,
        }

    def settle_fields(self, fields: Parts) -> Parts:
        if fields.get("id") is None:
            fields["id"] = fields["__key__"]
        return fields
