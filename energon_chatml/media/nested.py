"""Nested parts: the pickled lists of images, videos and audio clips in a shard."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from ..errors import DataError
from ..storage import StorageError, as_path
from .file_names import EXTENSIONS, extension_of
from .images import Picture
from .pickles import MAX_ITEMS, load_lists
from .specs import ImageSpec, array_to_rgb
from .video import sample_video

IMAGE_LISTS = ("jpgs",)
VIDEO_LISTS = ("videos", "mp4s")
AUDIO_LISTS = ("wavs", "mp3s", "flacs", "audios")
IMAGE_FILES, VIDEO_FILES, AUDIO_FILES = EXTENSIONS["image"], EXTENSIONS["video"], EXTENSIONS["audio"]
MAX_PIXELS_IN_PART = 2**32  # 2,000 full-HD frames

T = TypeVar("T")
Result = TypeVar("Result")


def map_items(function: Callable[[T], Result], items: Sequence[T], noun: str) -> list[Result]:
    """`map`, but an error says which item it is about."""
    results: list[Result] = []
    for item in items:
        try:
            results.append(function(item))
        except DataError as error:
            raise error.at(f"{noun} {len(results) + 1} of {len(items)}") from None
    return results


class Frames(list[Any]):
    """A video's frames, with their times where the video was sampled while loading."""

    timestamps_seconds: list[float] | None = None


class NestedReader:
    """Opens the lists that any known writer stores, reading headers alone."""

    def __init__(self, *, media_root: str | Path | None = None, swap_red_blue: bool = False) -> None:
        root = None if media_root is None else as_path(media_root)
        self.media_root = root.resolve() if isinstance(root, Path) else root
        self.swap_red_blue = swap_red_blue

    def images(self, data: bytes) -> list[Picture]:
        pictures = self._pictures(_as_list(load_lists(data)), "image")
        self._limit_pixels([pictures])
        return pictures

    def videos(self, data: bytes) -> list[Frames]:
        items = _as_list(load_lists(data))
        if items and _is_frame(items[0]):  # one video, stored without the outer list
            items = [items]
        videos = map_items(self.video, items, "video")
        self._limit_pixels(videos)
        return videos

    def video(self, item: object) -> Frames:
        """One video from its list of frames, or from a video file."""
        if not isinstance(item, bytes | str):
            if not (frames := self._pictures(_as_list(item), "frame")):
                raise DataError("damaged_video", "the video has no frames. Replace or remove it.")
            return Frames(frames)
        sampled = sample_video(self.file(item))
        video = Frames(self.picture(frame, swap_red_blue=False) for frame in sampled.frames)
        video.timestamps_seconds = sampled.timestamps_seconds
        return video

    def picture(self, source: bytes | np.ndarray, *, swap_red_blue: bool) -> Any:
        return Picture.open(source, swap_red_blue=swap_red_blue)

    def files(self, data: bytes) -> list[bytes]:
        return map_items(self.file, _as_list(load_lists(data)), "clip")

    def file(self, item: object) -> bytes:
        """A file's bytes, stored in the shard or named by a path under `media_root`."""
        if isinstance(item, bytes):
            return item
        if not isinstance(item, str):
            raise DataError(
                "damaged_part", f"this is a {type(item).__name__}, but it must be a file's bytes."
            )
        if self.media_root is None:
            raise DataError(
                "needs_media_root",
                f"the shard holds the path {item!r:.200} in place of the file. "
                "Set `media_root` in dataset.yaml to the folder that holds the files.",
            )
        try:
            path = self.media_root / item
            path = path.resolve() if isinstance(path, Path) else path
            if f"{path}/".startswith(f"{self.media_root}".rstrip("/") + "/"):
                return path.read_bytes()
        except StorageError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise DataError(
                "missing_file", f"{item!r:.200} can't be read ({error}). Check `media_root`."
            ) from None
        raise DataError(
            "outside_media_root",
            f"{item!r:.200} leads outside media_root {self.media_root}. Move the file there.",
        )

    def _pictures(self, items: list[object], noun: str) -> list[Picture]:
        # Float pixels run to 1 or to 255. One dark frame can't tell which, but a whole list can.
        floats = (item for item in items if isinstance(item, np.ndarray) and item.dtype.kind == "f")
        white = 255 if any((array > 1.5).any() for array in floats) else 1

        def open_item(item: object) -> Picture:
            source = array_to_rgb(item, white=white) if isinstance(item, np.ndarray) else self.file(item)
            return self.picture(source, swap_red_blue=self.swap_red_blue)

        return map_items(open_item, items, noun)

    def _limit_pixels(self, groups: Sequence[Sequence[Picture]]) -> None:
        pixels = sum(picture.width * picture.height for pictures in groups for picture in pictures)
        if pixels > MAX_PIXELS_IN_PART:
            raise DataError(
                "too_large",
                f"the part has {pixels:,} pixels; the limit is {MAX_PIXELS_IN_PART:,}. Split the sample.",
            )


class EncodedReader(NestedReader):
    """Gives each image as its file's bytes, unread. Arrays and swapped colours become lossless PNGs."""

    def picture(self, source: bytes | np.ndarray, *, swap_red_blue: bool) -> bytes:
        if isinstance(source, bytes) and not swap_red_blue:
            return source
        file = io.BytesIO()
        pixels = Picture.open(source, swap_red_blue=swap_red_blue).pixels()
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _limit_pixels(self, groups: Sequence[Sequence[Picture]]) -> None:
        pass


def decode_media(
    reader: NestedReader,
    extension: str,
    data: bytes,
    image: Callable[[Picture], object],
    audio: Callable[[bytes], object] = bytes,
) -> Any:
    """A part's media, with `image` applied to each picture and `audio` to each clip. None if it has none."""

    def frames(video: Frames) -> Frames:
        video[:] = map_items(image, video, "frame")
        return video

    if extension in IMAGE_LISTS:
        return map_items(image, reader.images(data), "image")
    if extension in IMAGE_FILES:
        return image(reader.picture(data, swap_red_blue=reader.swap_red_blue))
    if extension in VIDEO_LISTS:
        return map_items(frames, reader.videos(data), "video")
    if extension in VIDEO_FILES:
        return frames(reader.video(data))
    if extension in AUDIO_LISTS:
        return map_items(audio, reader.files(data), "clip")
    return audio(data) if extension in AUDIO_FILES else None


class NestedImagesHandler:
    """A webdataset handler for `.jpgs` (a list of images) and `.videos` or `.mp4s` (lists of frames).

    `imagespec` is one of webdataset's, such as "torchrgb" or "pil". Other parts are left to other handlers.
    """

    def __init__(
        self, imagespec: str, *, media_root: str | Path | None = None, swap_red_blue: bool = False
    ) -> None:
        self._spec = ImageSpec(imagespec)
        self._reader = NestedReader(media_root=media_root, swap_red_blue=swap_red_blue)

    def __call__(self, key: str, data: bytes) -> list[Any] | None:
        if (extension := extension_of(key)) not in IMAGE_LISTS + VIDEO_LISTS:
            return None
        try:
            items = decode_media(self._reader, extension, data, self._spec)
        except DataError as error:
            raise error.at(f"part {key}") from None
        return [list(item) if isinstance(item, Frames) else item for item in items]


def _as_list(value: object) -> list[object]:
    if isinstance(value, list) or (
        isinstance(value, np.ndarray) and value.ndim >= 4 and len(value) <= MAX_ITEMS
    ):
        return list(value)
    raise DataError("damaged_part", f"the pickle holds a {type(value).__name__} where a list belongs.")


def _is_frame(item: object) -> bool:
    if isinstance(item, str):
        return extension_of(item) in IMAGE_FILES
    if isinstance(item, bytes):
        return item.startswith((b"\xff\xd8", b"\x89PNG"))
    return isinstance(item, np.ndarray) and item.ndim < 4
