"""Bicubic resizing in floats, with torch's results and in about half its time on a CPU.

Resizing along one axis is a product with a matrix of weights, in which each output has only a few inputs.
So a block of outputs is a small dense product, which BLAS does much faster than torch's own loop.
"""

import functools

import numpy as np
import torch

from ....media.buffers import recycled
from ...pixels import Normalization

_OUTPUTS_IN_BLOCK = 32


def normalized_and_resized(
    pixels: torch.Tensor, normalization: Normalization, size: tuple[int, int]
) -> torch.Tensor:
    """Float32 [3, height, width] from uint8 [H, W, 3], on any device. The two steps commute."""
    shape, (height, width) = (3, *pixels.shape[:2]), size
    planes = _floats(*shape) if pixels.is_cpu else pixels.new_empty(shape, dtype=torch.float32)
    normalization.normalize(pixels.view(1, 1, -1, 3), planes.view(1, 3, 1, -1))
    if not pixels.is_cpu:
        return torch.nn.functional.interpolate(planes[None], size, mode="bicubic", antialias=True)[0]
    if planes.shape[1] != height:
        source, planes = planes, _floats(3, height, planes.shape[2])
        for outputs, inputs, weights in _blocks(source.shape[1], height):
            for channel in range(3):
                torch.mm(weights, source[channel, inputs], out=planes[channel, outputs])
    if planes.shape[2] != width:
        source, planes = planes.flatten(0, 1), _floats(3, height, width)
        for outputs, inputs, weights in _blocks(source.shape[1], width):
            torch.mm(source[:, inputs], weights.T, out=planes.flatten(0, 1)[:, outputs])
    return planes


def _floats(*shape: int) -> torch.Tensor:
    return torch.from_numpy(recycled(shape, np.float32))


@functools.lru_cache(maxsize=256)
def _blocks(old: int, new: int) -> list[tuple[slice, slice, torch.Tensor]]:
    """For each block of outputs: its range, the range of its inputs, and the weights [outputs, inputs]."""
    # torch holds the scale and the centres in float32, and that rounding shows in its results.
    scale = float(np.float32(old) / np.float32(new))
    count = -(-new // _OUTPUTS_IN_BLOCK)
    outputs = np.arange(count * _OUTPUTS_IN_BLOCK).clip(max=new - 1).reshape(count, -1, 1)
    centres = (scale * (outputs + 0.5)).astype(np.float32)
    stretch = max(scale, 1.0)  # shrinking widens the filter, against aliasing
    span = min(int(_OUTPUTS_IN_BLOCK * scale + 4 * stretch) + 2, old)
    starts = (centres[:, :1] - 2 * stretch).astype(int).clip(0, old - span)
    weights = _cubic(np.abs((starts + np.arange(span) + 0.5).astype(np.float32) - centres) / stretch)
    weights /= weights.sum(axis=-1, keepdims=True)
    return [
        (
            slice(first, first + _OUTPUTS_IN_BLOCK),
            slice(start, start + span),
            torch.from_numpy(block[: new - first]),
        )
        for first, start, block in zip(
            range(0, new, _OUTPUTS_IN_BLOCK), starts.ravel().tolist(), weights, strict=True
        )
    ]


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys' filter with a = -0.5, at distances from the centre."""
    near, far = (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, far * (x < 2))
