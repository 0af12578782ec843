"""Encoded images: their size from the header, and their pixels as a viewer shows them."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import DataError, import_extra
from .buffers import recycled

MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses

# Pillow knows more formats, but it opens EPS by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# libjpeg's warnings that mean lost pixels. Pillow would paint them grey and say nothing.
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_JPEG_END = b"\xff\xd9"
# A JPEG that is decoded at a reduced scale stays this much larger than its final size. With less, sharp
# photographs come out under 40 dB against exact decoding.
_REDUCTION_MARGIN = 1.7
_START_OF_SCAN = 0xDA
# The markers of EXIF and XMP, of padding, and of the kinds of frame other than baseline and progressive.
_NOT_PLAIN = frozenset({0xE1, 0xFF, 0xC1, 0xC3, *range(0xC5, 0xD0)})
_PNG_END = b"IEND\xaeB`\x82"


class PixelBudget(NamedTuple):
    """The pixels that a model may give an image or a frame. None leaves the processor's own limit."""

    min_pixels: int | None = None
    max_pixels: int | None = None

    def within(self, least: int, most: int) -> tuple[int, int]:
        """Both limits, given the processor's own. One of those gives way where it contradicts the budget."""
        if self.max_pixels:
            return self.min_pixels or min(least, self.max_pixels), self.max_pixels
        if self.min_pixels and self.min_pixels >= most:
            most = self.min_pixels * 3 // 2  # size rules round up to whole patches, and need room for that
        return self.min_pixels or least, most


@dataclass(frozen=True, slots=True)
class Picture:
    """An image whose upright size is known, and whose pixels are decoded only when asked for."""

    source: bytes | np.ndarray = field(repr=False)  # a file's bytes, or uint8 [H, W, 3]
    width: int
    height: int
    transpose: Image.Transpose | None = None
    is_rgb_jpeg: bool = False
    swap_red_blue: bool = False
    budget: PixelBudget | None = None
    #: Applied to the decoded, upright pixels. It must return uint8 pixels of the same shape.
    edit: Callable[[np.ndarray], np.ndarray] | None = field(default=None, repr=False)

    @classmethod
    def open(cls, source: bytes | np.ndarray, *, swap_red_blue: bool = False) -> "Picture":
        """Read the header alone. The format follows from the content, never from a name."""
        if isinstance(source, np.ndarray):
            return cls(source, source.shape[1], source.shape[0], swap_red_blue=swap_red_blue)
        if size := _plain_jpeg_size(source):
            (width, height), orientation, is_rgb_jpeg = size, 1, True
        else:
            with _opened(source) as image:
                width, height = image.size
                orientation = _orientation(image)
                is_rgb_jpeg = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
        if width * height > MAX_PIXELS:
            raise _too_large(f"{width}×{height} pixels")
        if orientation >= 5:
            width, height = height, width
        transpose = _TRANSPOSE_BY_ORIENTATION.get(orientation)
        return cls(source, width, height, transpose, is_rgb_jpeg, swap_red_blue)

    def pixels(self, *, alpha: bool = False) -> np.ndarray:
        """Upright uint8 [H, W, 3], with transparency composited on white; [H, W, 4] with `alpha`."""
        if isinstance(self.source, np.ndarray):
            pixels = self.source.copy()
        elif self.is_rgb_jpeg:
            pixels = self._decode_jpeg(self.source, "RGBA" if alpha else "RGB")
        else:
            pixels = _decode_with_pillow(self.source, alpha)
        pixels = self._as_shown(pixels)
        if self.edit:
            pixels = np.require(self.edit(pixels), requirements=("C", "W"))
        if alpha and pixels.shape[2] == 3:
            pixels = np.array(Image.fromarray(pixels).convert("RGBA"))
        return pixels

    def reduced_pixels(self, height: int, width: int) -> np.ndarray:
        """Like `pixels`, but a JPEG that will be shrunk to this size may come at 1/2, 1/4 or 1/8 scale.

        The scale must divide both sides, since a partial last pixel would shift all the others in the resize.
        """
        most = min(self.height / height, self.width / width) / _REDUCTION_MARGIN
        divisor = next((n for n in (8, 4, 2) if n <= most and not (self.height % n or self.width % n)), 1)
        if divisor == 1 or self.edit or not self.is_rgb_jpeg or isinstance(self.source, np.ndarray):
            return self.pixels()
        return self._as_shown(self._decode_jpeg(self.source, "RGB", divisor))

    def _as_shown(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose is not None:
            pixels = np.array(Image.fromarray(pixels).transpose(self.transpose))
        if self.swap_red_blue:
            pixels[..., 0], pixels[..., 2] = pixels[..., 2].copy(), pixels[..., 0].copy()
        return pixels

    def _decode_jpeg(self, data: bytes, mode: str, divisor: int = 1) -> np.ndarray:
        try:
            buffer = recycled((self.width * self.height * len(mode),), np.uint8)
            sides = simplejpeg.decode_jpeg_header(data)[:2] if divisor > 1 else (0, 0)
            height, width = (side // divisor for side in sides)
            return simplejpeg.decode_jpeg(
                data, mode, min_height=height, min_width=width, buffer=buffer, strict=True
            )
        except (ValueError, KeyError) as error:
            if _LOST_PIXELS.search(str(error)):
                raise _damaged(error) from None
        # Harmless oddities, such as stray bytes between segments or an unusual subsampling.
        with _opened(data) as image:
            return np.array(image.convert(mode))

    def check_decodes(self) -> None:
        """Raise if `pixels` would. A JPEG's damage shows at an eighth of its size too, in half the time."""
        if self.is_rgb_jpeg and isinstance(self.source, bytes):
            self._decode_jpeg(self.source, "RGB", 8)
        else:
            self.pixels()

    def check_whole(self) -> None:
        """Raise if the file was cut short. Decodes only where the file's end doesn't settle it."""
        if isinstance(self.source, bytes) and not _ends_properly(self.source):
            self.pixels()


def rgb_on_white(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these, not scale them
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def encode_jpeg(pixels: np.ndarray, *, quality: int) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=quality, colorsubsampling="420")


def _damaged(cause: object) -> DataError:
    return DataError("damaged_image", f"the image is cut short or damaged ({cause}). Replace or remove it.")


def _too_large(size: str) -> DataError:
    return DataError("too_large", f"the image has {size}; the limit is {MAX_PIXELS:,} pixels. Scale it down.")


def _formats_for(data: bytes) -> tuple[str, ...]:
    """HEIC needs a plugin. It turns the picture upright by itself, and resets the EXIF orientation."""
    brands = data[8 : min(int.from_bytes(data[:4], "big"), 64)] if data[4:8] == b"ftyp" else b""
    if not any(brand in brands for brand in _HEIF_BRANDS):
        return _FORMATS
    import_extra("pillow_heif", package="pillow-heif", extra="heic").register_heif_opener()
    return ("HEIF",)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    formats = _formats_for(data)  # outside the `try`, since a missing plugin is no fault of the image
    try:
        yield Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        raise DataError(
            "damaged_image",
            f"{len(data):,} bytes that start with {data[:12]!r} are not an image in a known format "
            f"({', '.join(_FORMATS)}). Replace or remove it.",
        ) from None
    except Image.DecompressionBombError as error:
        raise _too_large(f"too many pixels ({str(error).partition(' exceeds')[0]})") from None
    except Exception as error:  # Pillow's plugins raise a dozen types on damaged files
        raise _damaged(error) from error


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The width and height of a grey or colour JPEG without EXIF or XMP, several times as fast as Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    # Each segment is 0xFF, a marker and its own length.
    position = 2
    try:
        while (marker := data[position + 1]) != _START_OF_SCAN:
            if data[position] != 0xFF or marker in _NOT_PLAIN:
                return None
            position += 2 + (data[position + 2] << 8 | data[position + 3])
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (IndexError, KeyError, ValueError):
        return None
    return (width, height) if colours in ("YCbCr", "Gray") else None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF" or not ("exif" in image.info or "xmp" in image.info):
        return 1  # Pillow turns TIFFs by itself
    try:
        # The base class's method, because the PNG plugin's own decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose metadata is broken, and so do we
        return 1
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1


def _ends_properly(data: bytes) -> bool:
    if data.startswith(b"RIFF"):
        return len(data) >= int.from_bytes(data[4:8], "little") + 8
    return data.endswith(_JPEG_END if data.startswith(b"\xff\xd8") else _PNG_END)


def _decode_with_pillow(data: bytes, alpha: bool) -> np.ndarray:
    with _opened(data) as image:
        if alpha and image.has_transparency_data:
            return np.array(image.convert("RGBA"))
        return rgb_on_white(image)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float32))
    # 32-bit integers and floats don't say what white is.
    whites = {"F": (1, 255), "I": (255, 65535)}.get(image.mode, (65535,))
    white = whites[0] if values.max() <= whites[0] else whites[-1]
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
