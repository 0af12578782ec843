"""Writing decoded media into a batch's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ....media.buffers import recycled
from ...pixels import PixelSettings
from ...transport import allocate, outbound


@dataclass(frozen=True, kw_only=True)
class PatchTensor:
    """A tensor of pixels with one row for each patch or tile.

    As uint8 it is [patches, frames, area, 3], which is the frames' own order of bytes. As floats it is the
    processor's [patches, 3, depth, area], with its last three axes reshaped to `row_shape`.
    """

    name: str
    settings: PixelSettings
    #: A patch's height and width.
    size: tuple[int, int]
    row_shape: tuple[int, ...]
    #: The patches of each square of this side are adjacent, because they merge into one token.
    merge: int = 1
    #: The frames that share a patch.
    frames: int = 1
    #: The frames in a patch of floats. An image is repeated to fill them.
    depth: int = 1

    def collate(self, frames: list[np.ndarray], *, as_uint8: bool) -> torch.Tensor:
        area = self.size[0] * self.size[1]
        total = sum(frame.size for frame in frames) // (3 * area * self.frames)
        if as_uint8:
            out = allocate((total, self.frames, area, 3), np.uint8)
        else:
            out = allocate((total, 3, self.depth, area), np.float32)
        start = 0
        written: dict[tuple[int, ...], np.ndarray] = {}
        for first in range(0, len(frames), self.frames):
            rows = out[start : start + frames[first].size // (3 * area)]
            group = frames[first : first + self.frames]
            # The two answers of a preference pair share their decoded media.
            if (earlier := written.setdefault(tuple(map(id, group)), rows)) is rows:
                self._write(group, rows)
            else:
                rows[...] = earlier
            start += len(rows)
        return outbound(out if as_uint8 else out.reshape(total, *self.row_shape))

    def finish(self, tensors: dict[str, torch.Tensor]) -> None:
        if (patches := tensors.get(self.name)) is not None and patches.dtype == torch.uint8:
            out = patches.new_empty((len(patches), 3, self.depth, patches.shape[2]), dtype=torch.float32)
            self.settings.normalize(patches, out)
            tensors[self.name] = out.view(len(out), *self.row_shape)

    def _write(self, frames: list[np.ndarray], rows: np.ndarray) -> None:
        as_uint8 = rows.dtype == np.uint8
        patches = rows if as_uint8 else recycled((len(rows), self.frames, rows.shape[-1], 3), np.uint8)
        for offset, frame in enumerate(frames):
            cut_patches(frame, patches[:, offset], self.size, self.merge)
        if not as_uint8:
            self.settings.normalize(torch.from_numpy(patches), torch.from_numpy(rows))


def cut_patches(frame: np.ndarray, patches: np.ndarray, size: tuple[int, int], merge: int = 1) -> None:
    """Copy a uint8 frame [H, W, 3] into `patches`, which has one contiguous row of bytes for each."""
    height, width = size
    rows, columns = frame.shape[0] // (height * merge), frame.shape[1] // (width * merge)
    line = np.dtype((np.void, 3 * width))  # copying a patch's whole line at once is several times faster
    source = frame.reshape(-1).view(line).reshape(rows, merge, height, columns, merge)
    target = patches.reshape(len(patches), -1).view(line).reshape(rows, columns, merge, merge, height)
    target[...] = source.transpose(0, 3, 1, 4, 2)


def concatenate_padded(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Join along the first axis, and pad the others with zeros, as processors do in a batch."""
    shape = (sum(map(len, tensors)), *np.max([tensor.shape for tensor in tensors], axis=0)[1:].tolist())
    out = allocate(shape, tensors[0].numpy().dtype.type)
    start = 0
    for tensor in tensors:
        rows = out[start : start + len(tensor)]
        if rows.shape != tensor.shape:
            rows[...] = 0
        rows[tuple(map(slice, tensor.shape))] = tensor.numpy()
        start += len(tensor)
    return outbound(out)


def integers(values: Sequence[object], *row_shape: int) -> torch.Tensor:
    """An int64 tensor that keeps its other axes when it has no rows."""
    return outbound(np.array(values, np.int64).reshape(len(values), *row_shape))
