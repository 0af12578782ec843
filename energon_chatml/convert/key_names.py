"""What the name of a key that no parser understood suggests that it holds."""

import functools
import re

from ..conversation.dialects import ROW_KEYS
from ..conversation.dialects.chats import PASSAGES_OR_NAMES

_TEXT_KEYS = ROW_KEYS - {"id", "label", "objects", *PASSAGES_OR_NAMES} | {"hint", "explanation"}
_EDGE = "(start|begin|end|stop|onset|offset)"
_UNIT = "(time|timestamp|secs?|seconds?|ms|s|frames?|samples?)"
#: The first kind that matches counts. The words of a name may be joined in any way, or not at all.
_NAMES = {
    "options": r"((answer|mc\d?|multiple|all)_?)?(choices|options|endings|candidates|distractors)|"
    r"alternatives|opts|(choice|option)s?(_?(text|list|str))?|(possible|candidate)_?answers|"
    r"(option|opt|choice|op|ending|sol|answer|ans|incorrect_?answer|distractor)_?[a-j0-9]|a[0-4]",
    "letter": r"\(?[a-j1-4][).]?",
    "text": "|".join(sorted(_TEXT_KEYS)) + r"|inputs|outputs|responses|value|(caption|response)_?[ab\d]|"
    r"sys(tem)?_?(message|msg|prompt)|(chat|dialog|dialogue|conversation)_?history|premise|hypothesis|"
    r"(correct|gt|gold|true|final|best)_?answer|gt|ground_?truth|think|chain_?of_?thought|"
    r"(reasoning|thinking)_?(trace|process|steps|details)|(tool|function)_?calls?|available_?tools",
    # These hold what an answer rests on, or else a single word that names it.
    "passage": r"background|evidence|story|facts?\d?|table|(.*_)?schema|support|ctx|snippet|body|subtitles?|"
    "summary|translation|(starter_?)?code|function|steps",
    "media": r"(image|img|photo|pic|picture|screenshot|frame|video|vid|audio|wav|speech)s?_?"
    r"(name|id|idx|index|file|path|url|b64|base64|bytes|\d+)?s?|"
    "(recording|clip|youtube|figure|chart|diagram)_?(id|name)",
    "flag": "(is_?)?(train|trainable|correct|good|desirable|preferred|accepted|supervised|safe|"
    "approved|keep|valid|resolved|solved|success(ful)?)|"
    "is_?(chosen|target)|correctness.*|passed|thumbs_?up|kto_?label|(sample_?)?weights?|"
    ".*(train_detail|loss_scale|loss_weight|loss_mask)",
    "mask": "masked|mask(_?(history|prompt))?|train_?on_.*|roles_?to_?train|"
    "(is_?)?(bad|wrong|incorrect|undesirable|ignored?|skip|excluded?)|is_?rejected|"
    "thumbs_?down|(is_?)?(unsafe|harmful|hallucinat(ed|ion)|deleted|truncated)|is_?(test|val|eval)",
    "verdict": "labels?",
    "judgement": "feedback|verdict|quality|review|decision|status|"
    "preference|rating|vote|judge?ment|loss|(finish|stop)_?reason",
    "speaker": "role|from|speaker|sender",
    "channel": "(audio_?)?channel(_?(id|index|selector))?",
    "span": rf"((audio|video|clip|segment)|(?!answer).*_)?({_EDGE}(_?{_UNIT})?|{_UNIT}_?({_EDGE}|from|to))|"
    "to|span|segments?|time_?(range|span)|frame_?(indices|range)",
    "time": ".*timestamps?|ts|times?|clip|bound|interval|(.*_)?windows?",
    "resize": "resized?(_?(to|size|shape))?|crop(_?box)?|bbox|bounding_?box|region|roi",
    # What is said about a row, and not in it. It may be longer than other values before we ask.
    "about": r"(.*_)?(licen[cs]es?|copyright|rights|citation|title|authors?|source|dataset|topic|"
    "subject|category|domain|tags|url|uri|key|sha256|hash|md5|exif|error_message|split|"
    "lang|language|accents?|date)|id",
}
_NAME_KINDS = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _NAMES.items()))
_STEERS = re.compile(
    r"(message|part)\..*(train|learn|loss|mask|weight)|message\.(channel|recipient)$|"
    r"answers?\..*(score|votes?|rank|rating)$"
)


@functools.lru_cache(maxsize=4096)
def kind_of_name(name: str) -> str | None:
    if _STEERS.match(name):
        return "steering"
    found = _NAME_KINDS.fullmatch(re.sub("[ -]", "_", name.removesuffix(".").rpartition(".")[2]))
    return found and found.lastgroup
