"""Opening audio and video files with PyAV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..errors import DataError

if TYPE_CHECKING:
    from av.container import InputContainer
from ..storage import ReadablePath

# FFmpeg also reads playlists, which name other files and URLs. A shard must not be able to do that.
_FORMATS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,apng,h264,hevc,m4v,wav,w64,aiff,flac,mp3,aac,amr,caf"


@contextmanager
def open_container(source: bytes | ReadablePath, kind: str) -> Iterator["InputContainer"]:
    """Open a file that holds a stream of `kind`, "video" or "audio". FFmpeg's errors become DataErrors."""
    import av  # most datasets have no video, and it loads slowly

    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _FORMATS}) as container,
        ):
            streams = getattr(container.streams, kind)
            if not streams or streams[0].codec_context is None:
                raise damaged(kind, f"it has no {kind} stream that FFmpeg can decode")
            yield container
    except av.FFmpegError as error:
        raise damaged(kind, error.strerror) from None


def damaged(kind: str, cause: object) -> DataError:
    return DataError(
        f"damaged_{kind}", f"the {kind} is cut short or damaged ({cause}). Replace or remove it."
    )
