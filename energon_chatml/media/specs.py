"""Pictures in the types that webdataset's image specs name, such as "torchrgb" or "pil"."""

import re
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..errors import DataError, UserError
from .buffers import recycled
from .images import Picture, rgb_on_white

if TYPE_CHECKING:
    import torch

_SPEC = re.compile(r"(?P<library>torch|pil|)(?P<mode>rgba|rgb|l|)(?P<bits>8?)")
_PIXELS_IN_CACHE = 1 << 16


class ImageSpec:
    """Turns a picture into the type that `name` asks for, with webdataset's shapes and values."""

    def __init__(self, name: str) -> None:
        match = _SPEC.fullmatch(name.lower())
        if not match or not (match["mode"] or name.lower() in ("torch", "pil")):
            raise UserError(
                f"{name!r} is not an image spec. Use one such as torchrgb, torchrgb8, rgb8 or pil."
            )
        self._library = match["library"]
        self._mode = match["mode"] or "rgb"
        self._as_float = not match["bits"]

    def __call__(self, picture: Picture) -> "np.ndarray | torch.Tensor | Image.Image":
        # A JPEG has no transparency to composite, and a fourth channel makes each step below faster.
        is_padded = picture.is_rgb_jpeg and (self._library or self._mode == "l")
        pixels = picture.pixels(alpha=self._mode == "rgba" or bool(is_padded))
        if self._mode == "l":
            grey = Image.fromarray(pixels).convert("L")
            if self._library == "pil":
                return grey
            pixels = np.array(grey)
        if self._library == "pil":
            layout = "RGBX" if is_padded and self._mode == "rgb" else self._mode.upper()
            return Image.frombytes(self._mode.upper(), pixels.shape[1::-1], pixels.data, "raw", layout)
        if self._library == "torch" and self._mode != "l":
            pixels = _planes(pixels, len(self._mode), self._as_float)
        elif self._as_float:
            pixels = np.divide(pixels, np.float32(255), out=recycled(pixels.shape, np.float32))
        if self._library == "torch":
            import torch

            return torch.from_numpy(pixels)
        return pixels


def _planes(pixels: np.ndarray, channels: int, as_float: bool) -> np.ndarray:
    """[channels, H, W] from uint8 [H, W, C], in pieces that stay in the cache between the steps."""
    height, width, stride = pixels.shape
    flat, count = pixels.reshape(-1), height * width
    planes = recycled((channels, count), np.float32 if as_float else np.uint8)
    # numpy has no vector code to take every fourth byte, but it has for narrowing 32 bits to their low 8.
    sources = [
        flat[channel:][: 4 * count - 4].view("<u4") if stride == 4 else flat[channel:-stride:stride]
        for channel in range(channels)
    ]
    planes[:, -1] = flat[-stride:][:channels] / np.float32(255) if as_float else flat[-stride:][:channels]
    for start in range(0, count - 1, _PIXELS_IN_CACHE):
        for source, plane in zip(sources, planes, strict=True):
            piece = source[start : start + _PIXELS_IN_CACHE]
            target = plane[start : start + len(piece)]
            target[:] = piece.astype(np.uint8)
            if as_float:
                target /= 255
    return planes.reshape(channels, height, width)


def as_picture(image: object) -> Picture:
    """The way back, from bytes or from anything that a decoder may have made of them."""
    if isinstance(image, Picture):
        return image
    if isinstance(image, bytes):
        return Picture.open(image)
    if isinstance(image, Image.Image):
        return Picture.open(rgb_on_white(image))
    pixels = np.asarray(image)
    return Picture.open(array_to_rgb(pixels, white=1))


def array_to_rgb(array: np.ndarray, *, white: float) -> np.ndarray:
    """uint8 [H, W, 3] from grey, HWC or CHW pixels. `white` is the brightest value of a float array."""
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_image = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if not is_image or not (array.dtype == np.uint8 or array.dtype.kind == "f"):
        raise DataError(
            "damaged_image",
            f"a {array.dtype} array of shape {array.shape} is not an image. "
            "Store uint8 or float pixels as [H, W], [H, W, C] or [C, H, W].",
        )
    if array.dtype.kind == "f":
        array = np.rint(np.nan_to_num(array.astype(np.float32)).clip(0, white) * (255 / white)).astype(
            np.uint8
        )
    return array if array.shape[2:] == (3,) else rgb_on_white(Image.fromarray(array))
