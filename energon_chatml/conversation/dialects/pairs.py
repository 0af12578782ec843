"""Rows with a prompt and its answer in columns: Alpaca, question and answer, xLAM, captioned videos."""

from collections import Counter

from ...errors import DataError
from ..literals import read_literal
from ..media_uses import SPAN_ENDS, SPAN_STARTS
from ..messages import decode_messages, exchange, is_messages, parse_messages
from ..model import Conversation, Turn
from ..reading import Reading
from ..tools import add_calls, parse_tools
from ..values import Fields, as_list, as_text, from_json, malformed, take
from .chats import ANSWERS, add_reasoning, answered, parse_answer

PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input")
CAPTIONS = ("caption", "captions", "text", "txt", "transcription", "transcript", "sentence")
# These are the answer only in a row that has none of ANSWERS.
_OTHER_ANSWERS = ("multiple_choice_answer", "answers", "solution", "target", "targets")
ANY_ANSWER = frozenset((*ANSWERS, *_OTHER_ANSWERS))
BESIDE_A_QUESTION = (*ANSWERS, "answers", "label", "question_id")
KEYS = (*PROMPTS, *CAPTIONS, *_OTHER_ANSWERS, "history")
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def answers_in_label(fields: Fields) -> bool:
    return isinstance(fields.get("label"), str)


def parse_pair(reading: Reading) -> Conversation:
    fields = reading.fields
    listed = _listed_prompt(reading)
    if listed:
        fields.update({name: decode_messages(fields[name]) for name in ANSWERS if name in fields})
    prompt, answer = listed or _joined_prompt(reading), _take_answer(reading)
    if "solution" in fields:
        add_reasoning(answer[-1], fields, "solution")
    return answered(prompt, answer, reading) if listed else Conversation(prompt + answer)


def parse_prompt(reading: Reading) -> list[Turn]:
    """The turns before the answer."""
    return _listed_prompt(reading) or _joined_prompt(reading)


def _listed_prompt(reading: Reading) -> list[Turn]:
    """TRL and Nemotron give the prompt as messages."""
    for name, given in reading.fields.items():
        if name not in PROMPTS or (type(given) is str and given[:1] != "["):
            continue
        if is_messages(value := decode_messages(given)):
            del reading.fields[name]
            return parse_messages(as_list(value), reading)
    return []


def _joined_prompt(reading: Reading) -> list[Turn]:
    """The history, and then an instruction with its question or Alpaca's "input"."""
    fields = reading.fields
    turns = _history(history, reading) if (history := fields.pop("history", None)) else []
    texts = {}
    for name in PROMPTS:
        if name in fields:
            text = fields.pop(name)
            texts[name] = text if type(text) is str else as_text(text, f'"{name}"')
    if texts.get("instruction") and texts["instruction"] in texts.get("prompt", ""):
        fields["prompt"] = texts.pop("prompt")  # probably the instruction again, in some model's template
    text = "\n".join(dict.fromkeys(filter(None, texts.values())))
    return [*turns, Turn("user", [text] if text else [])]


def _history(history: object, reading: Reading) -> list[Turn]:
    turns = []
    for number, pair in enumerate(as_list(from_json(history, '"history"')), 1):
        if is_messages(pair):
            turns += parse_messages([pair], reading)
        elif isinstance(pair, list) and len(pair) == 2:
            turns += exchange(pair[0], pair[1], f"history entry {number}")
        else:
            raise malformed(f'entry {number} of "history"', pair, "it must be a [prompt, answer] pair")
    return turns


def _take_answer(reading: Reading) -> list[Turn]:
    fields = reading.fields
    if ANY_ANSWER.isdisjoint(fields):
        return parse_answer(fields.pop("label"), reading)
    name = ""
    answer: object = ""
    for other in ANSWERS:
        if other in fields and (value := fields.pop(other)) != "":
            if name and str(value) != str(answer):
                raise DataError(
                    "malformed_row",
                    f"the row has different answers in {[name, other]}. Leave one out: --ignore {other}",
                )
            name, answer = other, value
    if not name:
        name = next((other for other in _OTHER_ANSWERS if fields.get(other, "") != ""), "")
        if not name:
            raise DataError("no_answer", "the answer is empty, so there is nothing to train on. Add one.")
        answer = fields.pop(name)
    if name == "multiple_choice_answer" and fields.pop("answers", None):
        reading.note("answers")
    if name == "answers" and isinstance(answer, str):
        answer = read_literal(answer)[0]
    if name == "target" and " " in str(fields.get("source")).strip():
        raise DataError(
            "unknown_content",
            'beside "target", "source" may be the text that the answer translates or rewrites. Add it to the '
            "prompt (--column input=source), or leave it out (--ignore source).",
        )
    if isinstance(answer, (list, dict)) and not is_messages(answer):
        answer = _commonest(answer, name, reading)
    return parse_answer(str(answer) if isinstance(answer, bool) else answer, reading)


def _commonest(answers: object, name: str, reading: Reading) -> str:
    """Of several people's answers, as SQuAD and VQA list them, the commonest. The first wins a tie."""
    texts = []
    for entry in as_list(answers):
        if (
            name == "answer"
            and not isinstance(entry, str | dict)
            and len(as_list(answers) + as_list(entry)) > 2
        ):
            raise malformed(
                '"answer"', answers, "numbers or lists here may be one answer. Write it as a string"
            )
        if isinstance(entry, dict):
            others = dict(entry)
            entry = take(others, "text", "answer", "value")
            if entry is None:
                raise malformed(f'"{name}"', answers, "it must be text. Write it as a string")
            reading.leave(others, f"{name}.")
        texts += [as_text(text, f'an entry of "{name}"') for text in as_list(entry)]
    votes = Counter(texts)
    if not votes:
        raise DataError("no_answer", f'"{name}" lists no answer, so there is nothing to train on. Add one.')
    if len(votes) > 1:
        if "answer" not in name:
            rule = (
                "a list here may be alternatives, a ranking or the text itself. Choose one with --transform"
            )
            raise malformed(f'"{name}"', answers, rule)
        reading.note(f"{name} (all but the commonest)")
    return votes.most_common(1)[0][0]


def asks_in_text(fields: Fields) -> bool:
    """LLaVA's and POPE's question files keep the question under "text"."""
    if not isinstance(text := fields.get("text"), str) or not fields.keys().isdisjoint(PROMPTS):
        return False
    if "answers" in fields or any(fields.get(name, "") != "" for name in ANSWERS):
        return True
    is_question = text.rstrip().endswith(("?", "？")) and answers_in_label(fields)
    return not fields.keys().isdisjoint(("image", "images", "video")) and (
        is_question or "question_id" in fields
    )


def parse_question_in_text(reading: Reading) -> Conversation:
    fields = reading.fields
    fields["question"] = fields.pop("text")
    if ANY_ANSWER.isdisjoint(fields) and not answers_in_label(fields):
        return Conversation(parse_prompt(reading))
    return parse_pair(reading)


def has_video(fields: Fields) -> bool:
    return bool(fields.get("video") or fields.get("videos"))


def parse_video_caption(reading: Reading) -> Conversation:
    fields = reading.fields
    for ours, theirs in (("video_start", SPAN_STARTS), ("video_end", SPAN_ENDS)):
        if ours not in fields and (seconds := take(fields, *theirs)) is not None:
            fields[ours] = seconds
    turns = exchange("Describe this video.", take(fields, *CAPTIONS), "the video")
    return Conversation(turns if turns[1].parts else turns[:1])


def answers_with_calls(fields: Fields) -> bool:
    answers = fields["answers"]
    if isinstance(answers, list):
        return all(isinstance(call, dict) and "name" in call for call in answers)
    return isinstance(answers, str) and answers.lstrip().startswith("[")


def parse_xlam(reading: Reading) -> Conversation:
    answer = Turn("assistant", [])
    add_calls(answer, reading.fields.pop("answers"), '"answers"', reading)
    tools = parse_tools(reading.fields.pop("tools"))
    for tool in tools:
        match tool["function"]:
            case {"parameters": dict(parameters)} if all(isinstance(p, dict) for p in parameters.values()):
                if "properties" not in parameters:
                    tool["function"]["parameters"] = _json_schema(parameters)
    return Conversation(parse_prompt(reading) + [answer] * bool(answer.tool_calls), tools)


def _json_schema(parameters: dict[str, Fields]) -> Fields:
    """xLAM lists parameters by name, with Python's types, as in "List[int], optional"."""
    properties, required = {}, []
    for name, parameter in parameters.items():
        stated = str(parameter.get("type", "")).lower()
        json_type = _JSON_TYPES.get(stated.replace("[", ",").partition(",")[0].strip())
        properties[name] = {**parameter, "type": json_type} if json_type else parameter
        if "optional" not in stated and "default" not in parameter:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}
