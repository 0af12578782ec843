"""What our three factories share: settings, optional parts, and errors that name the sample."""

import dataclasses
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, ClassVar, Optional, Type, TypeVar  # noqa: UP035

import msgspec
from megatron.energon import DefaultDecoderWebdatasetFactory, Sample, SavableDataset
from megatron.energon.epathlib import EPath

from .._energon.names import DEFAULT_DECODER, FieldAccessError, field_access, split_field_access
from .._energon.shard_reader import Parts
from .._energon.stock import decoded_fields, improve_reading
from ..conversation.dialects.pairs import CAPTIONS
from ..conversation.values import from_json
from ..errors import DataError, UserError, place_of
from ..media.file_names import extension_of, natural_order
from .parts import HeaderDecoder, PartDecoder

SampleT = TypeVar("SampleT", bound=Sample)


class MediaWebdataset(DefaultDecoderWebdatasetFactory[SampleT]):
    """A factory that finds its parts by extension, unless dataset.yaml has a `field_map` or `sample_loader`.

    `media_root` is the folder under which path strings in the shards are read, relative to the dataset.
    `swap_red_blue` repairs images that were stored with those channels exchanged.
    """

    #: The extensions of the parts that `find_fields` looks at.
    extensions: ClassVar[Collection[str]]
    #: The fields whose part a sample may lack.
    optional_fields: ClassVar[Collection[str]] = ()
    #: Other factories' names for our fields.
    field_aliases: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        path: EPath,
        *,
        # Energon imports the class that the YAML names only under exactly this annotation.
        sample_type: Optional[Type[Sample]] = None,  # noqa: UP006, UP045
        # Energon converts arguments by their annotations, so these are `Any` to come through as they are.
        decoder: Any = DEFAULT_DECODER,
        field_map: Any = None,
        media_root: Any = None,
        swap_red_blue: bool | None = None,
        **settings: Any,
    ) -> None:
        if sample_type is not None and issubclass(sample_type, self.__sample_type__):
            self.__sample_type__: type[Sample] = sample_type
        self._on_error = decoder.on_error if isinstance(decoder, HeaderDecoder) else None
        other_parts = decoder.decode_other_parts if isinstance(decoder, HeaderDecoder) else decoder
        if field_map is not None:
            if "sample_loader" in settings:
                raise UserError(f"{path}: dataset.yaml has both a field_map and a sample_loader. Keep one.")
            settings["sample_loader"], settings["part_filter"] = self._follow(field_map, path)
            other_parts = other_parts or DEFAULT_DECODER  # a field may reach into a JSON part
        elif "sample_loader" not in settings:
            settings["sample_loader"] = self.find_fields
            settings.setdefault("part_filter", lambda name: extension_of(name) in self.extensions)
            other_parts = None
        if media_root is not None and not str(media_root).startswith(("/", "~")):
            media_root = path / str(media_root)
        self.colours_are_known = swap_red_blue is not None or media_root is not None
        self.media_settings: dict[str, Any] = {
            "media_root": media_root and str(media_root),
            "swap_red_blue": bool(swap_red_blue),
        }
        parts = PartDecoder(decoder, other_parts, **self.media_settings)
        super().__init__(path, decoder=parts, **settings)

    def find_fields(self, parts: Parts) -> Parts:
        """The sample's fields, from its parts. Media are decoded, and the other parts are bytes."""
        raise NotImplementedError

    def settle_fields(self, fields: Parts) -> Parts:
        """Bring the fields, wherever they came from, to the types that the sample promises."""
        return fields

    @cached_property
    def is_interleaved(self) -> bool:
        """Whether each of stock Energon's training workers gets an even cut of the dataset, not one stretch.

        Only datasets that say so are read this way, because it changes what a stored position means.
        """
        recorded = self.path / ".nv-meta/energon_chatml.json"
        return recorded.is_file() and msgspec.json.decode(recorded.read_bytes()).get("interleaved", False)

    def build(self, *args: Any, **settings: Any) -> SavableDataset:
        dataset = super().build(*args, **settings)
        improve_reading(self, dataset, interleave=self.training and self.is_interleaved)
        return dataset

    def load_sample(self, sample: Parts) -> SampleT:
        try:
            fields = decoded_fields(self, sample)
            fields = {self.field_aliases.get(name, name): value for name, value in fields.items()}
            return self.__sample_type__(**self.settle_fields(fields))
        except DataError as error:
            placed = error.at(place_of(sample["__shard__"], sample["__key__"]))
            if self._on_error is not None:
                self._on_error(placed)
            raise placed from None

    def _follow(self, field_map: dict[str, str], path: EPath) -> tuple[Callable[[Parts], Parts], list[str]]:
        """A loader and a part filter for a field map. Unlike Energon's, it has optional fields."""
        accesses = {name: split_field_access(source) for name, source in field_map.items()}
        known = [field.name for field in dataclasses.fields(self.__sample_type__) if field.name[0] != "_"]
        if unknown := accesses.keys() - {*known, *self.field_aliases}:
            raise UserError(
                f"{path}: field_map names {sorted(unknown)}, but the sample's fields are {known}."
            )

        def load(parts: Parts) -> Parts:
            fields = {}
            for name, access in accesses.items():
                try:
                    fields[name] = field_access(parts, access)
                except (FieldAccessError, ValueError, IndexError):
                    if self.field_aliases.get(name, name) not in self.optional_fields:
                        raise missing_part(f"{field_map[name]!r} for its {name}") from None
            return fields

        return load, [option[0] for access in accesses.values() for option in access]


def missing_part(what: str) -> DataError:
    return DataError("missing_part", f"the sample has no {what}. Add it, or correct dataset.yaml.")


def parts_with(parts: Parts, extensions: Collection[str]) -> list[str]:
    """The names of the parts with one of `extensions`, with 2.jpg before 10.jpg."""
    names = [name for name in parts if extension_of(name) in extensions]
    return sorted(names, key=natural_order) if len(names) > 1 else names


def only_item(parts: Parts, extensions: Collection[str], noun: str) -> object:
    """The one image or clip of a sample, stored alone or as a list of one."""
    values = [parts[name] for name in parts_with(parts, extensions)]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if len(items) != 1:
        raise DataError(
            "missing_part" if not items else "media_mismatch",
            f"the sample has {len(items)} {noun}s, but it must have one. Check the factory in dataset.yaml.",
        )
    return items[0]


def decode_utf8(data: bytes | str) -> str:
    try:
        return data if isinstance(data, str) else data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError("damaged_part", f"the text is not UTF-8 ({error}). Save it as UTF-8.") from None


def described(parts: Parts) -> tuple[str | None, object, dict[str, object]]:
    """The text from a .txt part or from the JSON part, and the id and kept columns from the JSON part."""
    metadata: dict[str, Any] = {}
    for name in parts_with(parts, ("json",))[:1]:
        try:
            stored = from_json(decode_utf8(parts[name]), "it")
        except DataError as error:
            raise DataError("damaged_part", f"part {name} is not a JSON object: {error.message}") from None
        if not isinstance(stored, dict):
            raise DataError(
                "damaged_part", f"part {name} is not a JSON object, but {stored!r:.80}. Rewrite it."
            )
        metadata = stored
    texts = [decode_utf8(parts[name]).strip() for name in parts_with(parts, ("txt",))]
    texts += [metadata[name] for name in ("caption", "text") if metadata.get(name) is not None]
    # Other tools use the rarer names for other things too, so these count only if they hold a text.
    texts += [metadata[name] for name in CAPTIONS if isinstance(metadata.get(name), str)]
    caption = texts[0] if texts else None
    if not isinstance(caption, str | None):
        raise DataError("damaged_part", f"the caption is {caption!r:.80}, but it must be one string.")
    meta = metadata.get("meta")
    return caption, metadata.get("id"), meta if isinstance(meta, dict) else {}
