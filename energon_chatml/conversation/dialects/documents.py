"""Documents in which text and images alternate: OBELICS, MMC4, and a text with tags.

Each parser returns a lone assistant turn, as ms-swift writes a document. It becomes `Conversation.document`
once its media have their places.
"""

from itertools import zip_longest

from ..media_uses import use_of
from ..model import Conversation, Media, Turn
from ..reading import MediaUse, Reading
from ..values import Fields, as_list, as_number, as_text, fields_of, malformed, take

KEYS = ("text_list", "image_info")


def is_obelics(fields: Fields) -> bool:
    texts = fields.get("texts")
    return isinstance(texts, list) and all(isinstance(t, str | None) for t in texts)


def parse_obelics(reading: Reading) -> Conversation:
    """Two lists of one length, of which just one has an entry at each place."""
    images, texts = as_list(reading.fields.pop("images")), reading.fields.pop("texts")
    if images and (len(images) != len(texts) or any(map(all, zip(images, texts, strict=True)))):
        rule = 'in an interleaved document it is null wherever "images" has an entry, and just as long'
        raise malformed('"texts"', texts, rule)
    parts: list[str | Media] = []
    for image, text in zip_longest(images, texts):
        if image:
            parts.append(Media.IMAGE)
            reading.parts.append((Media.IMAGE, use_of(image, Media.IMAGE, reading)))
        _add_text(parts, text, "\n\n")
    return Conversation([Turn("assistant", parts)])


def parse_mmc4(reading: Reading) -> Conversation:
    """Sentences, and images that each go in front of the sentence that they match."""
    sentences = as_list(reading.fields.pop("text_list"))
    images: list[list[MediaUse]] = [[] for _ in sentences]
    for entry in as_list(reading.fields.pop("image_info")):
        info = fields_of(entry, 'an entry of "image_info"')
        place = int(as_number(take(info, "matched_text_index"), '"matched_text_index"'))
        if place >= len(sentences):
            raise malformed('"matched_text_index"', place, f"it must be from 0 to {len(sentences) - 1}")
        images[place].append(MediaUse(take(info, "image_name", "raw_url")))
        reading.leave(info, "image_info.")
    parts: list[str | Media] = []
    for sentence, uses in zip(sentences, images, strict=True):
        parts += [Media.IMAGE] * len(uses)
        reading.parts += [(Media.IMAGE, use) for use in uses]
        _add_text(parts, as_text(sentence, 'an entry of "text_list"'), " ")
    return Conversation([Turn("assistant", parts)])


def has_image_tags(fields: Fields) -> bool:
    text = fields.get("text")
    return isinstance(text, str) and "<image>" in text and bool(fields.get("images") or fields.get("image"))


def parse_tagged_text(reading: Reading) -> Conversation:
    return Conversation([Turn("assistant", [reading.fields.pop("text")])])


def _add_text(parts: list[str | Media], text: str | None, separator: str) -> None:
    if text and parts and not isinstance(parts[-1], Media):
        parts[-1] += separator + text
    elif text:
        parts.append(text)
