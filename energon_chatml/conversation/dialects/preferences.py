"""Chosen and rejected answers, and good or bad labels, as TRL, LLaMA-Factory and ms-swift spell them."""

import re
from copy import deepcopy

from ...errors import DataError
from ..messages import decode_messages, parse_messages
from ..model import Conversation, Turn
from ..reading import Reading
from ..values import Fields, as_flag, take
from ..weights import join_answers
from .chats import ANSWERS, MESSAGE_LISTS, answered, has_messages, make_context, parse_answer
from .pairs import PROMPTS, parse_prompt

CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages")
_REJECTED = ("rejected", "rejected_response", "response_rejected", "rejected_messages")
_LABELS = ("label", "kto_tag")
KEYS = (*CHOSEN, *_REJECTED, *_LABELS)
_VERDICTS = {
    **dict.fromkeys(("good", "desirable", "chosen", "correct"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "incorrect", "wrong"), False),
}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def has_chosen(fields: Fields) -> bool:
    return _chosen_key(fields) is not None


def parse_chosen(reading: Reading) -> Conversation:
    fields = reading.fields
    chosen = _parse_side(fields.pop(_chosen_key(fields) or ""), reading)
    reading.has_chosen = True
    if any(turn.role == "user" for turn in chosen):  # it holds the prompt too
        return Conversation(chosen)
    if reading.parts:
        raise _unpaired("an answer holds media")
    if has_messages(fields):
        prompt = parse_messages(take(fields, *MESSAGE_LISTS), reading)
        if prompt[-len(chosen) :] == chosen:
            del prompt[-len(chosen) :]
        if not prompt or prompt[-1].role == "assistant":
            raise _unpaired("the messages end with a third answer")
    elif fields.keys().isdisjoint(PROMPTS):
        raise DataError(
            "malformed_row",
            "the row has a chosen answer but no prompt. Name one with --column prompt=NAME, or train on "
            "the chosen text as a document with --column text=chosen --ignore rejected.",
        )
    elif str(fields.get("prompt")).lstrip().startswith("Human:"):
        prompt = [turn for turn in _parse_side(fields.pop("prompt"), reading) if turn.parts]
    else:
        prompt = parse_prompt(reading)
    return answered(prompt, chosen, reading)


def add_rejected(conversation: Conversation, reading: Reading) -> None:
    """Take the row's rejected answer. This comes before anything is added to the turns."""
    if (name := _answer_key(reading.fields, _REJECTED, is_paired=reading.has_chosen)) is None:
        return
    turns, start = conversation.turns, conversation.answer_start
    aside = Reading({}, reading.unread, [])
    rejected = _parse_side(reading.fields.pop(name), aside)
    if any(turn.role == "user" for turn in rejected):
        if turns[0].role == "system" and rejected[0].role != "system":
            rejected.insert(0, turns[0])
        same_files = aside.parts == reading.parts or all(use.file is None for _, use in aside.parts)
        if not same_files or _texts(rejected[:start]) != _texts(turns[:start]):
            raise _unpaired("the two chats part ways before the last user turn")
        rejected = rejected[start:]
    else:  # calls and results may stand between the last user turn and the two answers
        rejected = deepcopy(turns[start : reading.prompt_turns]) + rejected
    chosen = turns[start:]
    if any(turn.role == "user" or turn.media for turn in chosen + rejected):
        raise _unpaired("an answer holds media or a user turn")
    if chosen == rejected or not (chosen and any(turn.role == "assistant" for turn in rejected)):
        raise _unpaired("one of them is missing, or they are the same")
    shared = next((place for place, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
    make_context(turns[: start + shared] + rejected[:shared])
    conversation.rejected = join_answers(rejected)


def add_label(conversation: Conversation, fields: Fields) -> None:
    """A label judges the last answer. One that is no verdict, such as a topic, stays unread."""
    if conversation.rejected or conversation.turns[-1].role != "assistant":
        return
    for name in (*_LABELS, "chosen", "rejected"):
        if (value := fields.get(name)) is None:
            continue
        verdict = _VERDICTS.get(value.strip().lower()) if isinstance(value, str) else None
        if verdict is None and str(value).strip().lower() not in ("yes", "no"):  # those may be the answer
            verdict = as_flag(value)
        if verdict is not None and conversation.label in (None, is_good := verdict != (name == "rejected")):
            del fields[name]
            conversation.label = is_good
            make_context(conversation.turns[: conversation.answer_start])


def _answer_key(fields: Fields, names: tuple[str, ...], *, is_paired: bool) -> str | None:
    """The first of `names` that holds an answer, and not a flag. 0 and 1 are answers only in a pair."""
    for name in names:
        value = fields.get(name)
        is_flag = isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false"))
        if not is_paired and name in ("chosen", "rejected") and value in (0, 1, "0", "1"):
            continue
        if value not in (None, "", []) and not is_flag:
            return name
    return None


def _chosen_key(fields: Fields) -> str | None:
    return _answer_key(fields, CHOSEN, is_paired="rejected" in fields and fields.keys().isdisjoint(ANSWERS))


def _parse_side(answer: object, reading: Reading) -> list[Turn]:
    if isinstance(answer, str) and answer.lstrip().startswith("Human:"):  # hh-rlhf's transcripts
        _, *pieces = _SPEAKER.split(answer)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        return parse_messages([{"role": role, "content": text} for role, text in pairs], reading)
    return parse_answer(decode_messages(answer), reading)


def _texts(turns: list[Turn]) -> list[Fields]:
    return [turn.to_openai() for turn in turns]


def _unpaired(cause: str) -> DataError:
    return DataError(
        "malformed_row",
        f"a preference pair needs two answers to one prompt, but {cause}. Mend the row, or leave the "
        "rejected answers out with --ignore and their column's name.",
    )
