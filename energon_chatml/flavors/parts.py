"""Decoding the parts of a sample: media by our own readers, the rest by Energon's decoder."""

from collections.abc import Callable
from typing import NoReturn

from megatron.energon import SampleDecoder
from webdataset.autodecode import DecodingError

from .._energon.shard_reader import Parts
from ..errors import DataError, place_of
from ..media import nested
from ..media.audio import Recording
from ..media.images import Picture
from ..media.pickles import load_lists
from ..media.specs import ImageSpec

IMAGE_PARTS = (*nested.IMAGE_LISTS, *nested.IMAGE_FILES)
VIDEO_PARTS = (*nested.VIDEO_LISTS, *nested.VIDEO_FILES)
AUDIO_PARTS = (*nested.AUDIO_LISTS, *nested.AUDIO_FILES)
_PICKLES = ("pkl", "pickle", "pyd")


def _reraise(error: DataError) -> NoReturn:
    raise error from None


class PartDecoder:
    """Wraps the decoder that Energon hands to a factory, following its `image_decode` spec.

    With `decoder=None`, media stay bytes. `other_parts` decodes what is neither media nor pickled.
    """

    def __init__(
        self,
        decoder: SampleDecoder | None,
        other_parts: Callable[[Parts], Parts] | None,
        *,
        media_root: str | None = None,
        swap_red_blue: bool = False,
    ) -> None:
        self._other_parts = other_parts
        self._config = {} if decoder is None else dict(decoder.config())
        reader_type = nested.EncodedReader if decoder is None else nested.NestedReader
        self._reader = reader_type(media_root=media_root, swap_red_blue=swap_red_blue)
        self._image: Callable[[Picture], object] = _unchanged
        self._audio: Callable[[bytes], object] = _unchanged if decoder is None else Recording.open
        if decoder is not None and not isinstance(decoder, HeaderDecoder):
            self._image = ImageSpec(str(self._config.get("image_decode", "torchrgb")))
            self._audio = lambda data: Recording.open(data).clip()

    def __call__(self, sample: Parts) -> Parts:
        decoded = {}
        for name, data in sample.items():
            try:
                decoded[name] = data if name.startswith("__") else self._decode(name, data)
            except DataError as error:
                raise error.at(f"part {name}") from None
        return decoded

    def config(self) -> dict[str, object]:
        return self._config

    def _decode(self, name: str, data: bytes) -> object:
        extension = nested.extension_of(name)
        if (
            media := nested.decode_media(self._reader, extension, data, self._image, self._audio)
        ) is not None:
            return media
        if extension in _PICKLES:
            return load_lists(data)
        # webdataset would unpickle a .pth, and whatever a .gz holds.
        if self._other_parts is None or extension in ("pth", "gz"):
            return data
        try:
            return self._other_parts({name: data})[name]
        except DecodingError as error:
            raise DataError("damaged_part", f"it can't be decoded ({error.__cause__}). Rewrite it.") from None


class HeaderDecoder(SampleDecoder):
    """The decoder of our task encoders: media become `Picture`s and `Recording`s, read up to their headers.

    `on_error` hears of each sample that can't be loaded, and raises what Energon should see.
    """

    def __init__(self, on_error: Callable[[DataError], NoReturn] = _reraise) -> None:
        super().__init__()
        self.on_error = on_error

    def __call__(self, sample: Parts) -> Parts:
        """Only Energon's own factories call this. Ours build a `PartDecoder` with their settings."""
        try:
            return PartDecoder(self, self.decode_other_parts)(sample)
        except DataError as error:
            self.on_error(error.at(place_of(sample.get("__shard__", "auxiliary data"), sample["__key__"])))

    def decode_other_parts(self, sample: Parts) -> Parts:
        return super().__call__(sample)

    def config(self) -> dict[str, object]:
        return _AgreesWithAnyConfig(image_decode="headers")


class _AgreesWithAnyConfig(dict[str, object]):
    """Megatron's trainers pass image_decode="pil", and Energon raises unless the encoder's config equals it.

    Our encoders make the same batches whatever the spec.
    """

    def __eq__(self, other: object) -> bool:
        return True


def _unchanged(value: object) -> object:
    return value
