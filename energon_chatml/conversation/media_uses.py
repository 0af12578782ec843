"""The files that a row names, with their spans, frame rates and sizes."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from ..errors import DataError
from ..media.file_names import kind_of
from .model import Media
from .reading import MediaUse, Reading
from .values import Fields, as_flag, as_list, as_number, fields_of, malformed, take

#: The keys that mark a span in a row that is all about one clip. In a chat they might be the answer.
SPAN_STARTS = ("start", "start_time", "begin_time", "start_sec", "start_seconds")
SPAN_ENDS = ("end", "end_time", "end_sec", "end_seconds")
_FRAME_COUNTS = {"nframes": "frame_count", "min_frames": "min_frames", "max_frames": "max_frames"}
_SIZES = ("resized_width", "resized_height", "min_pixels", "max_pixels")
OPTION_KEYS = frozenset(
    ("offset", "duration", "video_start", "video_end", "audio_start", "audio_end", "fps", "sample_fps")
) | {"use_audio_in_video", *_FRAME_COUNTS, *_SIZES}
_OPTION_HOLDERS = frozenset(("chat_template_kwargs", "mm_processor_kwargs", "num_frames"))
_CLOCK_TIME = re.compile(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d(?:[.,]\d+)?)")
_MAX_STATED_FRAMES = 10_000
_LOWEST_RECORDING_FPS = 12
_KEYS = {kind: (f"{kind.value}s", kind.value) for kind in Media}
#: The keys under which a row lists its files.
MEDIA_KEYS = tuple(name for kind in Media for name in (kind.value, f"{kind.value}s"))
_ID_KEYS = {
    Media.IMAGE: ("image_id", "imageid", "img_id"),
    Media.VIDEO: ("video_id", "videoid"),
    Media.AUDIO: ("audio_id", "audioid"),
}
_EMBEDDED = ("bytes", "path", "array", "sampling_rate")
_ANY_KEY = frozenset(MEDIA_KEYS).union(*_ID_KEYS.values())

MediaUses = Mapping[Media, Sequence[MediaUse]]
NO_MEDIA: MediaUses = dict.fromkeys(Media, ())


def media_of_row(reading: Reading, *, ids_name_files: bool) -> MediaUses:
    """The row's files of each kind, in order. Typed parts that name no file take the listed ones."""
    fields = reading.fields
    if not reading.parts and _ANY_KEY.isdisjoint(fields):
        return NO_MEDIA
    uses = {kind: _listed(kind, reading) for kind in _KEYS}
    for kind in uses if reading.parts else ():
        if typed := [use for part_kind, use in reading.parts if part_kind is kind]:
            uses[kind] = _matched(typed, uses[kind], kind, reading)
    if ids_name_files and fields and not any(uses.values()):
        for kind, names in _ID_KEYS.items():
            uses[kind] = [MediaUse(file) for file in as_list(take(fields, *names))]
    if not _OPTION_HOLDERS.isdisjoint(fields) and any(uses.values()):
        _lift_options(fields)
    if not OPTION_KEYS.isdisjoint(fields):
        apply_row_options(fields, uses)
        if len(uses[Media.AUDIO]) == 1 and not uses[Media.VIDEO]:
            take_duration(fields, uses[Media.AUDIO][0], loosely=True)
    return uses


def use_of(reference: object, kind: Media, reading: Reading) -> MediaUse:
    """A reference, which may be an object that holds the file beside other keys."""
    if not isinstance(reference, dict):
        return MediaUse(reference if reference != "" else None)
    fields = fields_of(reference, f"the {kind.value}")
    if "bytes" in fields or "array" in fields:  # Hugging Face's Image, Audio and Video
        use = MediaUse({name: fields.pop(name) for name in _EMBEDDED if name in fields})
    elif isinstance(fields.get("data"), str):  # OpenAI's input_audio and Anthropic's source
        use = MediaUse(f"data:application/octet-stream;base64,{fields.pop('data')}")
    elif file := take(fields, "url", "path", kind.value, "file_name"):
        use = MediaUse(file)
    else:
        return MediaUse(reference if fields else None)
    take(fields, "media_type", "format")  # the content tells the format
    take(fields, "type")
    take_options(fields, kind, use)
    reading.leave(fields, f"{kind.value}.")
    return use


def take_options(fields: Fields, kind: Media, use: MediaUse) -> None:
    """Move what `fields` say about one file into `use`."""
    if kind is not Media.IMAGE:
        take_span(fields, use, (f"{kind.value}_start", "offset"), (f"{kind.value}_end",))
    if kind is Media.AUDIO:
        return
    width, height = _count(fields, "resized_width"), _count(fields, "resized_height")
    if width and height:
        use.size = width, height
    elif width or height:
        raise malformed("the resize", width or height, "it needs both resized_width and resized_height")
    use.min_pixels = _count(fields, "min_pixels") or use.min_pixels
    use.max_pixels = _count(fields, "max_pixels") or use.max_pixels
    if kind is Media.VIDEO:
        use.fps = _number(fields, "sample_fps", "fps") or use.fps
        for name, attribute in _FRAME_COUNTS.items():
            if count := _count(fields, name):
                if count > _MAX_STATED_FRAMES:
                    raise malformed(f'"{name}"', count, f"the limit is {_MAX_STATED_FRAMES:,}")
                setattr(use, attribute, count)
        if (wanted := as_flag(fields.get("use_audio_in_video"))) is not None:
            use.with_soundtrack = wanted
            del fields["use_audio_in_video"]


def take_span(fields: Fields, use: MediaUse, starts: Sequence[str], ends: Sequence[str]) -> None:
    start, end = _seconds(fields, *starts), _seconds(fields, *ends)
    if start is not None and end is None and (duration := _seconds(fields, "duration")) is not None:
        end = start + duration
    if end is not None and end <= (start or 0):
        raise malformed("the span in seconds", (start or 0, end), "it must end after it starts")
    if start is not None or end is not None:
        use.start_seconds, use.end_seconds = start, end


def take_duration(fields: Fields, use: MediaUse, *, loosely: bool = False) -> None:
    """A clip's duration with no start, which in NeMo's manifests counts from the start of the file."""
    if use.start_seconds is None and use.end_seconds is None and "duration" in fields:
        with contextlib.suppress(DataError):  # "3:25" is only a description
            use.stated_seconds = as_number(fields["duration"], '"duration"')
            use.stated_loosely = loosely
            del fields["duration"]


def apply_row_options(fields: Fields, uses: MediaUses) -> None:
    """Apply the options that stand at the top of a row to all its files that they suit."""
    is_one_clip = len(uses[Media.VIDEO]) + len(uses[Media.AUDIO]) == 1
    untouched = set(fields)
    for kind, found in uses.items():
        for use in found:
            options = {name: value for name, value in fields.items() if name in OPTION_KEYS}
            if not is_one_clip:  # we couldn't tell which clip is meant
                options.pop("offset", None)
            if not isinstance(use.file, list) and _is_recording_rate(options.get("fps")):
                del options["fps"]
            offered = set(options)
            take_options(options, kind, use)
            untouched -= offered - set(options)
    for name in set(fields) - untouched:
        del fields[name]


def _lift_options(fields: Fields) -> None:
    """Bring the options that a row holds under other names to its top."""
    # This may be the file's own number of frames. As a limit it is right either way.
    if "max_frames" not in fields and str(fields.get("num_frames")).isdecimal():
        fields["max_frames"] = min(int(fields.pop("num_frames")), _MAX_STATED_FRAMES)
    for holder in ("chat_template_kwargs", "mm_processor_kwargs"):  # ms-swift's
        if isinstance(settings := fields.get(holder), dict):
            lifted = {name: settings[name] for name in OPTION_KEYS - fields.keys() if name in settings}
            fields.update(lifted)
            fields[holder] = {name: value for name, value in settings.items() if name not in lifted}
            if not fields[holder]:
                del fields[holder]


def _is_recording_rate(fps: object) -> bool:
    """Beside a video file, "fps": 30 describes the file, and "fps": 1 says how to sample it."""
    return fps not in (None, "") and as_number(fps, '"fps"') >= _LOWEST_RECORDING_FPS


def _number(fields: Fields, *names: str) -> float | None:
    for name in names:
        if (value := fields.pop(name, None)) not in (None, ""):
            return as_number(value, f'"{name}"')
    return None


def _seconds(fields: Fields, *names: str) -> float | None:
    """A number of seconds, or a clock's time such as 1:02.5 or 00:01:02,500."""
    for name in names:
        if isinstance(value := fields.get(name), str) and (time := _CLOCK_TIME.fullmatch(value.strip())):
            fields[name] = 3600 * int(time[1] or 0) + 60 * int(time[2]) + as_number(time[3], f'"{name}"')
    return _number(fields, *names)


def _count(fields: Fields, name: str) -> int | None:
    return round(_number(fields, name) or 0) or None


def _listed(kind: Media, reading: Reading) -> list[MediaUse]:
    fields = reading.fields
    plural, singular = _KEYS[kind]
    if plural not in fields and singular not in fields:
        return []
    listed = as_list(fields.pop(plural, None)) or as_list(fields.pop(singular, None))
    if kind is Media.VIDEO and listed and all(kind_of(item) == "image" for item in listed):
        listed = [listed]
    return [use_of(reference, kind, reading) for reference in listed]


def _matched(typed: list[MediaUse], listed: list[MediaUse], kind: Media, reading: Reading) -> list[MediaUse]:
    spare = listed[::-1]
    for use in typed:
        if spare and (use.file is None or len(listed) == len(typed)):
            other = spare.pop()
            if use.file is not None and use.file != other.file:
                reading.note(f"part.{kind.value}")
            use.file = None
            for name in other.__struct_fields__:
                setattr(use, name, getattr(use, name) or getattr(other, name))
    return [use for use in typed if use.file is not None] + spare[::-1]
