"""Encoded images: their size from the header, and their pixels as a viewer shows them."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import DataError
from .buffers import recycled

MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses

# Pillow knows more formats, but it opens EPS by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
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
_PNG_END = b"IEND\xaeB`\x82"


@dataclass(frozen=True, slots=True)
class Picture:
    """An image whose upright size is known, and whose pixels are decoded only when asked for."""

    source: bytes | np.ndarray = field(repr=False)  # a file's bytes, or uint8 [H, W, 3]
    width: int
    height: int
    transpose: Image.Transpose | None = None
    is_rgb_jpeg: bool = False
    swap_red_blue: bool = False

    @classmethod
    def open(cls, source: bytes | np.ndarray, *, swap_red_blue: bool = False) -> "Picture":
        """Read the header alone. The format follows from the content, never from a name."""
        if isinstance(source, np.ndarray):
            return cls(source, source.shape[1], source.shape[0], swap_red_blue=swap_red_blue)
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
        if self.transpose is not None:
            pixels = np.array(Image.fromarray(pixels).transpose(self.transpose))
        if self.swap_red_blue:
            pixels[..., 0], pixels[..., 2] = pixels[..., 2].copy(), pixels[..., 0].copy()
        if alpha and pixels.shape[2] == 3:
            pixels = np.array(Image.fromarray(pixels).convert("RGBA"))
        return pixels

    def _decode_jpeg(self, data: bytes, mode: str) -> np.ndarray:
        try:
            buffer = recycled((self.width * self.height * len(mode),), np.uint8)
            return simplejpeg.decode_jpeg(data, mode, buffer=buffer, strict=True)
        except (ValueError, KeyError) as error:
            if _LOST_PIXELS.search(str(error)):
                raise _damaged(error) from None
        # Harmless oddities, such as stray bytes between segments or an unusual subsampling.
        with _opened(data) as image:
            return np.array(image.convert(mode))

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


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=_FORMATS)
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
