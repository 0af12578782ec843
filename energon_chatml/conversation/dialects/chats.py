"""Rows with a list of messages, and the columns that may stand beside the turns of any chat."""

from string import ascii_uppercase

from ..literals import read_literal
from ..messages import is_messages, parse_messages
from ..model import Conversation, Turn
from ..parts import add_parts
from ..reading import Reading
from ..tools import parse_tools
from ..values import Fields, as_list, as_number, as_text, malformed, take

MESSAGE_LISTS = ("messages", "conversations", "conversation", "texts")
ANSWERS = ("output", "completion", "response", "answer")
#: These hold a passage, or just the name of one.
PASSAGES_OR_NAMES = ("paragraph", "document", "documents", "article")
PASSAGES = ("context", "contexts", "passage", "passages", *PASSAGES_OR_NAMES)
_REASONINGS = ("reasoning", "reasoning_content", "thinking", "thought", "rationale", "cot", "complex_cot")
# In Nemotron's rows and others', "reasoning" says how the answer was made.
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
_SYSTEMS, _TOOLS = ("system", "system_prompt"), ("tools", "functions")
_ROW_WEIGHTS = ("loss_scale", "loss_weight")
KEYS = (
    *MESSAGE_LISTS,
    *ANSWERS,
    *PASSAGES,
    *_REASONINGS,
    *_SYSTEMS,
    *_TOOLS,
    *_ROW_WEIGHTS,
    "lettered_options",
)


def has_messages(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(MESSAGE_LISTS)


def parse_chat(reading: Reading) -> Conversation:
    turns = parse_messages(take(reading.fields, *MESSAGE_LISTS), reading)
    if turns[-1].role == "user" and (answer := take(reading.fields, *ANSWERS)) not in (None, ""):
        return answered(turns, parse_answer(answer, reading), reading)
    return Conversation(turns)


def parse_answer(answer: object, reading: Reading) -> list[Turn]:
    """An answer that is given as text, as a message or as messages."""
    if type(answer) is not str and is_messages(answer):
        return parse_messages(as_list(answer), reading)
    text = as_text(answer, "the answer")
    return [Turn("assistant", [text] if text else [])]


def answered(prompt: list[Turn], answer: list[Turn], reading: Reading) -> Conversation:
    """A row that sets its answer apart from the turns before it trains that answer alone."""
    make_context(prompt)
    reading.prompt_turns = len(prompt)
    return Conversation(prompt + answer)


def make_context(turns: list[Turn]) -> None:
    for turn in turns:
        if turn.role == "assistant":
            turn.weight, turn.part_weights = 0, []


def add_columns(conversation: Conversation, reading: Reading) -> None:
    """Take the system prompt, tools, passage, options, reasoning and weight that stand beside the turns."""
    fields, turns = reading.fields, conversation.turns
    if system := take(fields, *_SYSTEMS):
        _add_system(turns, system, reading)
    if tools := take(fields, *_TOOLS):
        conversation.tools = parse_tools(tools)
    if prompts := [turn for turn in turns if turn.role == "user"]:
        _add_passages(prompts, fields)
        if options := fields.pop("lettered_options", None):
            _append(prompts[-1], _worded_options(options, turns[-1]))
    for name in _REASONINGS:
        if name in fields and str(fields[name]).lower() in _SWITCHES:
            del fields[name]
            reading.note(name)
        elif name in fields and not conversation.rejected:
            add_reasoning(turns[-1], fields, name)
    if (weight := take(fields, *_ROW_WEIGHTS)) not in (None, ""):
        for turn in turns + conversation.rejected:
            if turn.role == "assistant":
                turn.weight *= as_number(weight, "the row's loss_scale")


def add_reasoning(turn: Turn, fields: Fields, name: str) -> None:
    """The column stays unread if the answer holds reasoning already."""
    text, answer = fields.get(name), "".join(turn.parts)
    if turn.role != "assistant" or not isinstance(text, str) or turn.reasoning or "</think>" in answer:
        return
    if text.strip() not in answer:
        turn.reasoning = fields.pop(name).strip().removeprefix("<think>").removesuffix("</think>").strip("\n")


def _add_system(turns: list[Turn], system: object, reading: Reading) -> None:
    turn = Turn("system", [])
    add_parts(
        turn, system if isinstance(system, list) else [as_text(system, '"system"')], '"system"', reading
    )
    if turn.media:
        raise malformed('"system"', system, "it must be text. Put media in the messages")
    if turns[0].role != "system":
        turns.insert(0, turn)
    elif turns[0].parts != turn.parts:
        raise malformed('"system"', system, "the first message is another system prompt. Keep one of them")


def _add_passages(prompts: list[Turn], fields: Fields) -> None:
    for name in PASSAGES:
        texts = as_list(fields.get(name))
        if not texts or not all(isinstance(text, str) for text in texts):
            continue
        if name not in PASSAGES_OR_NAMES or " " in texts[0] or not texts[0].isascii():
            del fields[name]
            new = [text for text in texts if not any(text in part for turn in prompts for part in turn.parts)]
            _append(prompts[0], "\n\n".join(new))


def _worded_options(options: object, answer: Turn) -> str:
    if isinstance(options, str):
        options = read_literal(options)[0]
    match options:
        case str() if options.startswith(("A.", "A)", "A:", "(A)")):
            return options
        case {"text": list(listed), "label": list(labels)} if labels == list(ascii_uppercase[: len(listed)]):
            options = listed  # as in ARC
        case dict() if [str(name).upper() for name in options] == list(ascii_uppercase[: len(options)]):
            options = [option or "" for option in options.values()]
    texts = [as_text(option, "an option") for option in as_list(options)]
    if not 2 <= len(texts) <= 26:
        raise malformed("the list of options", options, "it must hold 2 to 26 texts")
    if (given := "".join(answer.parts).strip()).isdigit():
        rule = "the options get letters, and a number may be an option or its place. Use --transform"
        raise malformed("the answer", given, rule)
    return "\n".join(f"{ascii_uppercase[place]}. {text}" for place, text in enumerate(texts) if text)


def _append(turn: Turn, text: str) -> None:
    if text and turn.parts and type(turn.parts[-1]) is str:
        turn.parts[-1] += f"\n{text}"
    elif text:
        turn.parts.append(text)
