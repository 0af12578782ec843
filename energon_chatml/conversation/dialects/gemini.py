"""Gemini's "contents", rewritten as the messages and parts that the other dialects share."""

from ...media.file_names import kind_of
from ..messages import parse_messages
from ..model import Conversation
from ..reading import Reading
from ..values import Fields, as_list, fields_of, malformed, merged, take

KEYS = ("contents", "systeminstruction", "system_instruction")


def has_parts(fields: Fields) -> bool:
    match fields.get("contents"):
        case [{"parts": _}, *_]:
            return True
    return False


def parse_contents(reading: Reading) -> Conversation:
    messages = [_message(content) for content in reading.fields.pop("contents")]
    if system := take(reading.fields, *KEYS):
        message = _message({"parts": system} if isinstance(system, str) else system)
        messages.insert(0, message | {"role": "system"})
    return Conversation(parse_messages(messages, reading))


def _message(content: object) -> Fields:
    fields = fields_of(content, 'an entry of "contents"')
    parts = [part if isinstance(part, str) else _part(part) for part in as_list(fields.pop("parts", None))]
    return {"role": "user"} | merged({"content": parts}, fields)


def _part(part: object) -> Fields:
    fields = fields_of(part, "a part")
    if call := take(fields, "functioncall", "function_call"):
        return merged({"type": "tool_call", "value": call}, fields)
    if result := take(fields, "functionresponse", "function_response"):
        fields = merged(fields_of(result, "a functionResponse"), fields)
        content, call_id = take(fields, "response"), take(fields, "id")
        return merged({"type": "tool_result", "content": content, "tool_call_id": call_id}, fields)
    if file := take(fields, "filedata", "file_data", "inlinedata", "inline_data"):
        return _media_part(merged(fields_of(file, "a part's file"), fields))
    return {"type": "reasoning", **fields} if fields.pop("thought", False) else fields


def _media_part(fields: Fields) -> Fields:
    media_type, data = take(fields, "mimetype", "mime_type"), take(fields, "data")
    file = {"data": data} if data else take(fields, "fileuri", "file_uri")
    kind = str(media_type).partition("/")[0] if media_type else kind_of(file)
    if kind not in ("image", "video", "audio"):
        raise malformed("the mimeType of a part", media_type, "it must be that of an image, a video or audio")
    fields = merged(fields_of(take(fields, "videometadata", "video_metadata") or {}, "videoMetadata"), fields)
    for edge in ("start", "end"):
        if (offset := take(fields, f"{edge}offset", f"{edge}_offset")) is not None:
            fields[f"{kind}_{edge}"] = offset.removesuffix("s") if isinstance(offset, str) else offset
    return merged({"type": kind, kind: file}, fields)
