"""Deciding where in the turns each image, video and audio clip belongs."""

import re
from collections.abc import Mapping

from ..errors import DataError
from ..media.file_names import kind_of
from .model import Media, Turn
from .reading import MediaUse, Reading

_KINDS = tuple(Media)
_TAGS = {kind: re.compile(kind.tag) for kind in Media}
# A tag that the text talks about: "the <image> tag", "the HTML tag <video>", `<audio>`.
_MENTION = re.compile(
    r"\b(?:the|an?|html5?|svg) <\w+> (?:tag|element)s?\b|\b(?:html5?|svg|xml) (?:tag|element) <\w+>|`<\w+>`",
    re.IGNORECASE,
)
_MARKUP = re.compile(
    r"</(?:image|video|audio)>|<(?:source|track)\s|```.*<(?:image|video|audio)>.*```", re.DOTALL
)
# The spellings of Phi, Llama, Qwen, Gemma, MiniGPT-4, DeepSeek-VL, MMMU, LLaMA-Omni and Audio Flamingo.
_OTHER_TAGS = {
    Media.IMAGE: re.compile(
        r"<\|?image[_ ]?(\d{1,4})\|?>|<\|image\|>|<ImageHere>|<image_placeholder>|<start_of_image>|"
        r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>"
    ),
    Media.VIDEO: re.compile(r"<\|video(?:_(\d{1,4}))?\|>|<\|vision_start\|><\|video_pad\|><\|vision_end\|>"),
    Media.AUDIO: re.compile(
        r"<\|audio(?:_(\d{1,4}))?\|>|<speech>|<sound>|<\|audio_bos\|><\|AUDIO\|><\|audio_eos\|>"
    ),
}
_FILE_IN_TAGS = re.compile(r"<(img|image|video|audio)>([^<>\n]{1,2000})</\1>")


def place_named_files(turns: list[Turn], reading: Reading, listed: list[object]) -> None:
    """The first Qwen-VL and Qwen-Audio name a file in the prompt itself, as in <img>a.jpg</img>.

    If the row has `listed` its files too, tags around anything else are text.
    """
    for turn in turns:
        if turn.role != "user" or not any("</" in part for part in turn.parts):
            continue
        parts: list[str | Media] = []
        for part in turn.parts:
            start = 0
            for found in _FILE_IN_TAGS.finditer(part):
                kind, file = Media("image" if found[1] == "img" else found[1]), found[2].strip()
                is_file = kind_of(file) == kind.value or file.startswith(("http://", "https://", "data:"))
                if file in listed if listed else is_file:
                    parts += (part[start : found.start()], kind)
                    reading.parts.append((kind, MediaUse(file)))
                    start = found.end()
            parts.append(part[start:] if start else part)
        turn.parts = [part for part in parts if part]


def place_media(turns: list[Turn], counts: Mapping[Media, int]) -> None:
    """Give `turns` exactly `counts[kind]` places of each kind, or raise.

    Typed parts win. Without them, tags such as <image> mark the places, and without tags the media go in
    front of the first user turn. A tag that marks no place stays text.
    """
    typed = [part for turn in turns for part in turn.parts if type(part) is Media]
    unplaced: list[Media] = []
    for kind in _KINDS:
        count = counts.get(kind, 0)
        if kind in typed:
            _require_equal(typed.count(kind), f"{kind.value} parts", count, kind)
        elif count and not _replace_tags(turns, kind, count):
            # LLaVA-Video marks a video with <image>.
            borrows = kind is Media.VIDEO and not counts.get(Media.IMAGE)
            is_placed = borrows and _replace_tags(turns, kind, count, tag_of=Media.IMAGE)
            if not (is_placed or _replace_other_tags(turns, kind, count)):
                unplaced += [kind] * count
    if unplaced:
        first = next((turn for turn in turns if turn.role == "user"), None)
        if first is None:
            raise DataError("media_mismatch", "the row has media but no user turn to put them in. Add one.")
        first.parts[:0] = unplaced
    for turn in turns:
        if turn.role == "user":
            _refuse_orphan_tags(turn, counts, turns)


def _require_equal(places: int, what: str, count: int, kind: Media) -> None:
    if places != count:
        raise DataError(
            "media_mismatch",
            f"the prompts have {places} {what} but the row lists {count} {kind.value}s. "
            f"Give one {kind.value} for each.",
        )


def _count_tags(turns: list[Turn], tag: str) -> int:
    return sum(part.count(tag) for turn in turns for part in turn.parts)


def _without_mentions(text: str) -> str:
    """The text with the tags that it only talks about blanked out, and all else in its place."""
    if " <" not in text and "`<" not in text:
        return text
    return _MENTION.sub(lambda mention: "_" * len(mention[0]), text)


def _replace_tags(turns: list[Turn], kind: Media, count: int, *, tag_of: Media | None = None) -> bool:
    pattern = _TAGS[tag_of or kind]
    tag = pattern.pattern
    tagged = [turn for turn in turns if turn.role != "assistant"]
    tags = sum(_without_mentions(part).count(tag) for turn in tagged for part in turn.parts)
    if not tags and tagged:
        return False
    skips_mentions = tags == count
    if not skips_mentions and _count_tags(tagged, tag) != count:
        # The answers may show media too, and a document is all answer.
        _require_equal(count if _count_tags(turns, tag) == count else tags, f"{tag} tags", count, kind)
        tagged = turns
    for turn in tagged:
        weighted: list[tuple[str | Media, float]] = []
        for part, weight in turn.weighted_parts():
            start = 0
            for found in pattern.finditer(_without_mentions(part) if skips_mentions else part):
                weighted += ((part[start : found.start()], weight), (kind, weight))
                start = found.end()
            weighted.append((part[start:] if start else part, weight))
        turn.parts = [part for part, _ in weighted if part]
        if turn.part_weights:
            turn.part_weights = [weight for part, weight in weighted if part]
    return True


def _replace_other_tags(turns: list[Turn], kind: Media, count: int) -> bool:
    """Other models' tags mark the places if there is one for each file, in the files' order."""
    pattern, prompts = _OTHER_TAGS[kind], [turn for turn in turns if turn.role == "user"]
    numbers = [number for turn in prompts for part in turn.parts for number in pattern.findall(part)]
    if len(numbers) != count or any(n not in ("", str(place)) for place, n in enumerate(numbers, 1)):
        return False
    for turn in prompts:
        turn.parts = [part if type(part) is Media else pattern.sub(kind.tag, part) for part in turn.parts]
    return _replace_tags(turns, kind, count)


def _refuse_orphan_tags(turn: Turn, counts: Mapping[Media, int], turns: list[Turn]) -> None:
    """With no media of its kind, a tag at the edge of a line means a lost file, unless it is markup."""
    for part in turn.parts:
        if "<" not in part:
            continue
        if not any(counts.values()) and (other := _OTHER_TAGS[Media.IMAGE].match(part)):
            _require_equal(1, f"{other[0]} tags", 0, Media.IMAGE)
        for kind in _KINDS:
            if counts.get(kind) or kind.tag not in part:
                continue
            # A prompt that opens with <image> has lost one, whatever markup it goes on to quote.
            opens = kind is Media.IMAGE and part.startswith(kind.tag) and "</image>" not in part
            if not opens and _MARKUP.search(part):
                continue
            lines = [line.strip() for line in _without_mentions(part).splitlines()]
            if any(line.startswith(kind.tag) or line.endswith(kind.tag) for line in lines):
                prompts = [turn for turn in turns if turn.role != "assistant"]
                _require_equal(_count_tags(prompts, kind.tag), f"{kind.tag} tags", 0, kind)
