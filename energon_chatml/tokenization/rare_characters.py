"""Finding the few words of a text on which the two engines could split or normalise differently."""

import functools
import re
from collections.abc import Iterator

import numpy as np

# gigatoken knows Unicode 17. `tokenizers` splits by Unicode 16 and normalises by Unicode 9. These are the
# ranges in which no character has changed between them; the tests try every one.
_SETTLED_CHARACTERS = (
    "\x00-\u0294\u0296-\u07fc\u07fe-\u088e\u08a0-\u08c9\u08d4-\u09fd\u09ff-\u0c3b\u0c3d-\u0c5b\u0c5d-\u0cdb"
    "\u0cdd-\u0d3a\u0d3d-\u0eb9\u0ebb-\u1714\u1716-\u1abe\u1b00-\u1df5\u1dfb-\u20c0\u20c2-\u2b95\u2b97-\ua7ca"
    "\ua7f2-\ua82b\ua82d-\ufbc2\ufbd3-\ufd8f\ufd92-\ufdc7\ufdcf-\uffff"
    # Emoji, then mathematical letters, rare Chinese characters, tags and private use.
    "\U0001f000-\U0001f6d7\U0001f6dc-\U0001f776\U0001f77b-\U0001f8cf\U0001f900-\U0001fa53\U0001fa60-\U0001fa89"
    "\U0001fa8f-\U0001fac6\U0001face-\U0001fae9\U0001faf0-\U0001faff"
    "\U0001d400-\U0001d7ff\U00020000-\U0002b739\U000e0000-\U0010ffff"
)
_RARE = re.compile(f"[^{_SETTLED_CHARACTERS}]")
_QUICKER_BY_TABLE = 400  # characters
_WORTH_A_CALL = 16  # a shorter gap between two stretches joins them

# Places at which every splitting pattern starts a new word, whatever comes before and after, and across
# which nothing is normalised: a space after anything but white space, and Chinese punctuation after a word.
CUT = re.compile("(?<=[^\\s\u180e\u200b\ufeff]) |(?<=[\u3041-\u3096\u4e00-\u9fa5])[\uff0c\u3001\u3002]")


def rare_spans(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch that holds rare characters, from one `CUT` to another.

    In "Aleph, written \U00010900, comes first", that is " \U00010900,". Tokenizing the three parts one by
    one gives the ids of the whole.
    """
    start = end = 0
    for place in _rare_places(text):
        if place < end:
            continue
        if not end or place > end + _WORTH_A_CALL:
            if end:
                yield start, end
            start = _last_cut(text, end, place)
        end = found.start() if (found := CUT.search(text, place)) else len(text)
    if end:
        yield start, end


def _rare_places(text: str) -> list[int]:
    if len(text) < _QUICKER_BY_TABLE:
        return [found.start() for found in _RARE.finditer(text)]
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    beyond_latin = (codes > 0x294).nonzero()[0]
    return beyond_latin[_is_rare()[codes[beyond_latin]]].tolist()


@functools.cache
def _is_rare() -> np.ndarray:
    table = np.ones(0x110000, bool)
    for first, last in re.findall("(.)-(.)", _SETTLED_CHARACTERS, re.DOTALL):
        table[ord(first) : ord(last) + 1] = False
    return table


def _last_cut(text: str, lowest: int, place: int) -> int:
    reach = 32
    while True:
        start = max(place - reach, lowest)
        if cuts := [found.start() for found in CUT.finditer(text, start, place)]:
            return cuts[-1]
        if start == lowest:
            return lowest
        reach *= 4
