"""A row's media as stored: images and audio as the user's own bytes, checked, and videos as frames."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import TYPE_CHECKING

from ..conversation.reading import MediaUse
from ..conversation.values import malformed
from ..errors import DataError
from ..media.file_names import MediaKind, kind_of, natural_order
from ..media.images import Picture
from ..media.nested import map_items
from ..media.video import SampledVideo, sample_video
from ..storage import ReadablePath, StorageError
from .edits import cut_audio, frame_sampling, resize, span_of
from .media_root import MediaRoot
from .references import Location, locate, read, regular_file_size, unreadable, unwrap

if TYPE_CHECKING:
    from ..media.audio import Recording


class MediaFiles:
    """Reads references that start from `root`. Each path that it finds is added to any `found`."""

    def __init__(
        self, root: MediaRoot, pool: Executor, *, fps: float, max_frames: int, found: set[str] | None = None
    ) -> None:
        self.root, self.fps, self.max_frames, self.found = root, fps, max_frames, found
        self._pool = pool
        self._fetches = weakref.WeakValueDictionary[tuple[str, MediaKind], Future[Location]]()
        # Questions about one video, and segments of one recording, tend to come in a row.
        self._last_video: tuple[MediaUse, SampledVideo] | None = None
        self._last_audio: tuple[Location, bytes, Recording] | None = None

    def fetch_ahead(self, references: Iterable[object], kind: MediaKind) -> list[Future[Location]]:
        """Start the requests for those that are in a bucket. They serve for as long as the list is kept."""
        fetches = []
        for name in map(unwrap, references):
            if isinstance(name, str) and self.root.is_remote(name):
                fetch = self._fetches.get((name, kind)) or self._pool.submit(locate, name, self.root, kind)
                self._fetches[name, kind] = fetch
                fetches.append(fetch)
        return fetches

    def image(self, use: MediaUse) -> tuple[bytes, Picture | None]:
        """Also returns the original, if the row had the image resized."""
        location = self._locate(use.file, "image")
        with _naming(location):
            data = read(location)
            picture = Picture.open(data)
            picture.check_whole()
            resized = resize(picture, use, is_frame=False)
        return (data, None) if resized is None else (resized, picture)

    def audio(self, use: MediaUse) -> bytes:
        location = self._locate(use.file, "audio")
        with _naming(location):
            if self._last_audio is None or self._last_audio[0] != location:
                from ..media.audio import Recording  # most datasets have none, and its libraries load slowly

                recording = Recording.open(data := read(location))
                recording.check_whole()
                self._last_audio = location, data, recording
            _, data, recording = self._last_audio
            span = span_of(use, recording.seconds)
            return data if span is None else cut_audio(recording, *span)

    def video(self, use: MediaUse) -> SampledVideo:
        if self._last_video is None or self._last_video[0] != use:
            video = self._sample(use)
            if use.size or use.min_pixels or use.max_pixels:
                video.frames[:] = [resize(Picture.open(f), use, is_frame=True) or f for f in video.frames]
            self._last_video = use, video
        return self._last_video[1]

    def soundtrack(self, use: MediaUse) -> bytes:
        from ..media.soundtracks import read_soundtrack

        location = None if isinstance(use.file, list) else self._locate(use.file, "video")
        if location is None or _names_in(location) is not None:
            raise malformed("the video", use.file, "frames have no soundtrack. Drop use_audio_in_video")
        with _naming(location):
            return cut_audio(read_soundtrack(_as_source(location), lambda seconds: span_of(use, seconds)))

    def _locate(self, reference: object, kind: MediaKind) -> Location:
        name = unwrap(reference)
        fetch = self._fetches.get((name, kind)) if self._fetches and isinstance(name, str) else None
        location = fetch.result() if fetch else locate(name, self.root, kind)
        if self.found is not None and not isinstance(location, bytes):
            self.found.add(str(location))
        return location

    def _sample(self, use: MediaUse) -> SampledVideo:
        if isinstance(use.file, list):
            return self._frames(use.file, use)
        location = self._locate(use.file, "video")
        with _naming(location):
            if (names := _names_in(location)) is not None:
                frames = [name for name in names if kind_of(name) == "image" and name[0] != "."]
                return self._frames(
                    [f"{location!s}/{name}" for name in sorted(frames, key=natural_order)], use
                )
            times = frame_sampling(use, fps=self.fps, max_frames=self.max_frames)
            return sample_video(_as_source(location), choose_times=times)

    def _frames(self, references: list[object], use: MediaUse) -> SampledVideo:
        """Frames that someone has extracted already, which we take to be 1/fps apart."""
        fps = use.fps or self.fps
        start, end = span_of(use, len(references) / fps) or (0, len(references) / fps)
        inside = [index for index in range(len(references)) if start - 1e-9 <= index / fps < end]
        if not inside:
            raise DataError("damaged_video", "the video has no frames. Add them, or remove the row.")
        count = min(len(inside), use.frame_count or min(use.max_frames or self.max_frames, self.max_frames))
        chosen = [inside[place * len(inside) // count] for place in range(count)]
        if self.found is not None:  # frames that are sampled away weren't passed over
            self.found.update(self.root.join(name) for name in references if isinstance(name, str))
        fetches = self.fetch_ahead([references[index] for index in chosen], "image")
        frames = map_items(lambda index: self.image(MediaUse(references[index]))[0], chosen, "frame")
        del fetches
        return SampledVideo(frames, [round(max(index / fps - start, 0), 6) for index in chosen])


def _names_in(location: Location) -> list[str] | None:
    """The files of a folder, or None if it is no folder."""
    if isinstance(location, str):
        return os.listdir(location) if os.path.isdir(location) else None
    if isinstance(location, bytes) or location.data is not None or location.path.is_file():
        return None
    return list(location.path.list_files(recursive=False))


def _as_source(location: Location) -> bytes | ReadablePath:
    if isinstance(location, bytes):
        return location
    if isinstance(location, str):
        regular_file_size(location)
        return Path(location)
    return location.path if location.data is None else location.data


@contextlib.contextmanager
def _naming(location: Location) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise  # an outage stops the job, and is not the row's fault
    except (DataError, OSError) as error:
        cause = error if isinstance(error, DataError) else unreadable(error.strerror)
        raise cause.at("the embedded file" if isinstance(location, bytes) else str(location)) from None
