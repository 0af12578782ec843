"""A row's media as stored: images and audio as the user's own bytes, checked, and videos as frames."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..media.images import Picture
from ..media.nested import map_items
from ..media.video import SampledVideo, sample_video
from ..sources.folders import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES, natural_order
from .references import locate, read, regular_file_size, unreadable


class MediaFiles:
    """Reads references that start from `root`."""

    def __init__(self, root: str, *, fps: float, max_frames: int) -> None:
        self.root, self.fps, self.max_frames = root, fps, max_frames
        self._last_video: tuple[bytes | str, SampledVideo] | None = None

    def image(self, reference: Any) -> bytes:
        location = locate(reference, self.root, IMAGE_SUFFIXES)
        with _naming(location):
            data = read(location)
            Picture.open(data).check_whole()
        return data

    def audio(self, reference: Any) -> bytes:
        from ..media.audio import Recording  # most datasets have none, and its libraries load slowly

        location = locate(reference, self.root, AUDIO_SUFFIXES)
        with _naming(location):
            data = read(location)
            Recording.open(data).check_whole()
        return data

    def video(self, reference: Any) -> SampledVideo:
        if isinstance(reference, list):
            return self._frames(reference)
        location = locate(reference, self.root, VIDEO_SUFFIXES)
        # Questions about one video tend to come in a row.
        if self._last_video is None or self._last_video[0] != location:
            with _naming(location):
                self._last_video = location, self._sample(location)
        return self._last_video[1]

    def _sample(self, location: bytes | str) -> SampledVideo:
        if isinstance(location, bytes):
            return sample_video(location, fps=self.fps, max_frames=self.max_frames)
        if os.path.isdir(location):
            names = [name for name in os.listdir(location) if name.lower().endswith(IMAGE_SUFFIXES)]
            visible = sorted((name for name in names if name[0] != "."), key=natural_order)
            return self._frames([os.path.join(location, name) for name in visible])
        regular_file_size(location)
        return sample_video(Path(location), fps=self.fps, max_frames=self.max_frames)

    def _frames(self, references: list[Any]) -> SampledVideo:
        """Frames that someone has extracted already, which we take to be 1/fps apart."""
        if not references:
            raise DataError("damaged_video", "the video has no frames. Add them, or remove the row.")
        count = min(len(references), self.max_frames)
        chosen = [place * len(references) // count for place in range(count)]
        frames = map_items(self.image, [references[index] for index in chosen], "frame")
        return SampledVideo(frames, [round(index / self.fps, 6) for index in chosen])


@contextlib.contextmanager
def _naming(location: bytes | str) -> Iterator[None]:
    name = location if isinstance(location, str) else "the embedded file"
    try:
        yield
    except DataError as error:
        raise error.at(name) from None
    except OSError as error:
        raise unreadable(error.strerror).at(name) from None
