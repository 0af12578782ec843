"""Pictures in the types that webdataset's image specs name, such as "torchrgb" or "pil"."""

import re
from typing import Any

import numpy as np
from PIL import Image

from ..errors import DataError, UserError
from .images import Picture, rgb_on_white

_SPEC = re.compile(r"(?P<library>torch|pil|)(?P<mode>rgba|rgb|l|)(?P<bits>8?)")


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

    def __call__(self, picture: Picture) -> Any:
        pixels = picture.pixels(alpha=self._mode == "rgba")
        if self._mode == "l":
            grey = Image.fromarray(pixels).convert("L")
            if self._library == "pil":
                return grey
            pixels = np.array(grey)
        if self._library == "pil":
            return Image.fromarray(pixels)
        if self._library == "torch" and pixels.ndim == 3:
            pixels = pixels.transpose(2, 0, 1)
        if self._as_float:
            # One pass transposes, converts and scales; numpy also asks for huge pages, which torch doesn't.
            pixels = np.divide(pixels, np.float32(255), out=np.empty(pixels.shape, np.float32))
        if self._library == "torch":
            import torch

            return torch.from_numpy(np.ascontiguousarray(pixels))
        return pixels


def as_picture(image: Any) -> Picture:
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
