"""Recognising a row's dialect, and parsing it into a conversation."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Annotated, Any

import msgspec

from ..errors import DataError
from .messages import Payloads, parse_message, parse_tools
from .model import Conversation, Media, Turn
from .placement import place_media
from .stored import decode
from .values import as_list, as_text, fields_of, first_of, from_json, malformed

_MESSAGE_LISTS = ("messages", "conversations", "conversation", "texts")
_PROMPTS = ("instruction", "prompt", "question", "query", "input")
_ANSWERS = ("output", "completion", "response", "answer")
_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e7)]


def has_dialect(row: Mapping[str, Any]) -> bool:
    """Whether `row` is a chat. A lone "text" isn't: beside an image or a clip it is a caption."""
    names = {str(name).lower() for name, value in row.items() if value is not None}
    return not names.isdisjoint(_MESSAGE_LISTS) or not (
        names.isdisjoint(_PROMPTS) or names.isdisjoint(_ANSWERS)
    )


def parse_row(row: Any) -> tuple[Conversation, Payloads]:
    """Parse a source row. Also returns, for each kind of media, the row's references to files, in order.

    A reference is whatever the row holds: a path, a URI, Parquet's {"bytes", "path"}, a list of frames.
    """
    fields = _row_fields(row)
    conversation, payloads = _parse(fields)
    references = {kind: _references(kind, fields, payloads[kind]) for kind in Media}
    _place(conversation, {kind: len(found) for kind, found in references.items()})
    if conversation.text is None and not any(turn.role == "assistant" for turn in conversation.turns):
        raise DataError("no_answer", "the chat has no assistant turn, so nothing to train on. Add an answer.")
    return conversation, references


def parse_stored(stored: Any, counts: Mapping[Media, int]) -> Conversation:
    """Parse a shard's conversation, ours or another tool's, beside which `counts` media are stored."""
    if (ours := decode(stored, counts)) is not None:
        return ours
    fields = _row_fields(from_json(stored, "the conversation"))
    conversation, _ = _parse(fields)
    _place(conversation, counts)
    if counts.get(Media.VIDEO):
        conversation.video_timestamps = _seconds(fields, "video_timestamps", list[list[_Seconds]])
        conversation.video_frame_seconds = _seconds(fields, "second_per_grid_ts", list[_Seconds])
    return conversation


def _seconds(fields: dict[str, Any], name: str, shape: Any) -> Any:
    try:
        return msgspec.convert(fields.get(name, []), shape)
    except msgspec.ValidationError as error:
        raise malformed(f'"{name}"', fields[name], f"it must list seconds for each video ({error})") from None


def _row_fields(row: Any) -> dict[str, Any]:
    return {"messages": row} if isinstance(row, list) else fields_of(row, "the row")


def _parse(fields: dict[str, Any]) -> tuple[Conversation, Payloads]:
    conversation = Conversation(id=fields.get("id"))
    payloads: Payloads = {kind: [] for kind in Media}
    if (messages := first_of(fields, *_MESSAGE_LISTS)) is not None:
        conversation.turns = _parse_messages(messages, payloads)
    elif has_dialect(fields):
        conversation.turns = _parse_pair(fields, payloads)
    elif "text" in fields:
        conversation.text = as_text(fields["text"], '"text"')
        return conversation, payloads
    else:
        raise DataError(
            "unknown_dialect",
            f"the row has the keys {list(fields)!r:.400}, which match no dialect. It needs messages or "
            "conversations, instruction and output, prompt and completion, or text.",
        )
    if system := first_of(fields, "system", "system_prompt"):
        _add_system_turn(conversation.turns, as_text(system, '"system"'))
    if tools := first_of(fields, "tools", "functions"):
        conversation.tools = parse_tools(tools)
    return conversation, payloads


def _add_system_turn(turns: list[Turn], system: str) -> None:
    if turns[0].role != "system":
        turns.insert(0, Turn("system", [system]))
    elif turns[0].parts != [system]:
        raise malformed('"system"', system, "the first message is another system prompt. Keep one of them")


def _parse_messages(messages: Any, payloads: Payloads) -> list[Turn]:
    messages = from_json(messages, "the list of messages")
    if isinstance(messages, dict) and all(isinstance(column, list) for column in messages.values()):
        # Hugging Face's Sequence feature stores a list of objects as an object of lists.
        messages = [dict(zip(messages, values, strict=False)) for values in zip_longest(*messages.values())]
    if not isinstance(messages, list) or not messages:
        raise malformed("the list of messages", messages, "it must be a list with at least one message")
    turns = []
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and "user" in message and "assistant" in message:  # as in The Cauldron
            turns += _exchange(message["user"], message["assistant"], f"exchange {number}")
        else:
            turns.append(parse_message(message, f"message {number}", payloads))
    return turns


def _exchange(prompt: Any, answer: Any, place: str) -> list[Turn]:
    prompt, answer = as_text(prompt, f"the prompt of {place}"), as_text(answer, f"the answer of {place}")
    return [Turn("user", [prompt] if prompt else []), Turn("assistant", [answer] if answer else [])]


def _parse_pair(fields: dict[str, Any], payloads: Payloads) -> list[Turn]:
    prompt, answer = first_of(fields, *_PROMPTS), first_of(fields, *_ANSWERS)
    if isinstance(prompt, list) and isinstance(answer, list):  # TRL's form, which trains the completion alone
        context = _parse_messages(prompt, payloads)
        for turn in context:
            turn.weight = int(turn.role != "assistant")
        return context + _parse_messages(answer, payloads)

    turns = []
    for number, pair in enumerate(as_list(from_json(fields.get("history") or None, '"history"')), 1):
        if not isinstance(pair, list) or len(pair) != 2:
            raise malformed(f'entry {number} of "history"', pair, "it must be a [prompt, answer] pair")
        turns += _exchange(pair[0], pair[1], f"history entry {number}")
    return turns + _exchange(_joined_prompt(fields), _only_answer(fields), "the row")


def _joined_prompt(fields: dict[str, Any]) -> str:
    """An instruction with its question, Alpaca's "input" or Dolly's "context"."""
    if choices := first_of(fields, "choices", "options"):
        raise malformed(
            "the row's list of choices", choices, "we don't know how to word it. Put it in the prompt"
        )
    texts = {name: as_text(fields[name], f'"{name}"') for name in (*_PROMPTS, "context") if name in fields}
    if texts.get("instruction") and texts["instruction"] in texts.get("prompt", ""):
        del texts["prompt"]  # the instruction again, in some model's template
    return "\n".join(dict.fromkeys(filter(None, texts.values())))


def _only_answer(fields: dict[str, Any]) -> str:
    texts = {name: text for name in _ANSWERS if (text := as_text(fields.get(name, ""), f'"{name}"'))}
    if len(set(texts.values())) > 1:
        raise DataError(
            "malformed_row",
            f"the row has different answers in {list(texts)}. Drop one: --column {list(texts)[-1]}=",
        )
    return next(iter(texts.values()), "")


def _references(kind: Media, fields: dict[str, Any], payloads: list[Any]) -> list[Any]:
    listed = as_list(fields.get(f"{kind.value}s")) or as_list(fields.get(kind.value))
    if kind is Media.VIDEO and listed and all(_names_a_frame(item) for item in listed):
        listed = [listed]
    if not any(payloads) or len(listed) == len(payloads):
        return listed
    # Parts that name no file take the listed ones in order.
    spare = iter(listed)
    found = [payload or next(spare, None) for payload in payloads]
    return [reference for reference in found if reference is not None] + list(spare)


def _names_a_frame(reference: Any) -> bool:
    return isinstance(reference, str) and reference.lower().endswith(_FRAME_SUFFIXES)


def _place(conversation: Conversation, counts: Mapping[Media, int]) -> None:
    if conversation.text is None:
        place_media(conversation.turns, counts)
    elif any(counts.values()):
        raise DataError("media_mismatch", "a plain-text document can't have media. Write the row as a chat.")
