"""Documents, with or without media: all their text is trained, and a long one is cut into pieces."""

import numpy as np

from ...conversation import Media, Turn
from ...errors import DataError, UserError
from .chats import ChatTokenizer, too_long
from .example import MediaItem
from .families import ModelFamily
from .sequences import TokenSequence


class DocumentTokenizer:
    def __init__(self, chats: ChatTokenizer, family: ModelFamily) -> None:
        self._chats, self._family, self._tokenizer = chats, family, chats.template.tokenizer
        tokenizer = chats.template.hf_tokenizer
        adds_bos = tokenizer.bos_token_id in tokenizer("a").input_ids[:1]
        self._start = np.array([tokenizer.bos_token_id] if adds_bos else [], np.uint32)
        self._eos_id = tokenizer.eos_token_id
        self._placeholders: dict[Media, str] = {}
        self._last_text: tuple[str | None, np.ndarray] = (None, self._start)

    def plain(self, text: str, max_tokens: int) -> list[TokenSequence]:
        if not text:
            raise DataError("nothing_to_train", "the document is empty.")
        # Stock Energon, restoring a checkpoint, asks for a document again for each of its pieces.
        last_text, ids = self._last_text
        if text != last_text:
            ids = np.concatenate([self._start, self._encode(text), self._end])
            self._last_text = text, ids
        trained = np.ones(len(ids), bool)
        # A piece starts with the last token of the one before, so that every token is a target once.
        return [
            TokenSequence(ids=ids[start : start + max_tokens], trained=trained[start : start + max_tokens])
            for start in range(0, len(ids) - 1, max_tokens - 1)
        ]

    def interleaved(
        self, parts: list[str | Media], media: list[MediaItem], max_tokens: int
    ) -> list[TokenSequence]:
        """Like `plain`, for text with media. An image, video or clip is never trained, nor cut in two."""
        self._family.check_kinds(media)
        items, pieces = iter(media), [_Piece(self._start)]
        for part in self._tokenizer.escape_turn(Turn("assistant", parts)).parts:
            if isinstance(part, Media):
                self._add_media(pieces, part, next(items), max_tokens)
            else:
                self._add_text(pieces, self._tokenizer.encode(part), max_tokens)
        self._add_text(pieces, self._end, max_tokens)
        return [piece.sequence() for piece in pieces if piece.length > 1]

    def _add_text(self, pieces: list["_Piece"], ids: np.ndarray, max_tokens: int) -> None:
        while len(ids):
            if pieces[-1].length == max_tokens:
                pieces.append(pieces[-1].next_piece(self._end))
            room = max_tokens - pieces[-1].length
            pieces[-1].add(ids[:room], trained=True)
            ids = ids[room:]

    def _add_media(self, pieces: list["_Piece"], kind: Media, item: MediaItem, max_tokens: int) -> None:
        ids, _, context = self._chats.expanded(self._placeholder(kind), [item], [])
        needed = len(ids) + 1  # a token must follow it, since some layouts leave out a sequence's last input
        if pieces[-1].length + needed > max_tokens:
            pieces.append(pieces[-1].next_piece(self._end))
        if pieces[-1].length + needed > max_tokens:
            raise too_long(f"one {kind.value} has {len(ids):,} tokens where {max_tokens - 2:,} fit")
        pieces[-1].add_media(ids, item, context)

    @property
    def _end(self) -> np.ndarray:
        if self._eos_id is None:
            raise UserError(
                "The data has documents, but the tokenizer has no eos_token to end them. Set one."
            )
        return np.array([self._eos_id], np.uint32)

    def _encode(self, text: str) -> np.ndarray:
        return self._tokenizer.encode(self._tokenizer.escape(text))

    def _placeholder(self, kind: Media) -> str:
        if kind not in self._placeholders:
            self._placeholders[kind] = self._chats.placeholder(kind)
        return self._placeholders[kind]


class _Piece:
    """One sequence of a document, while it is being filled."""

    def __init__(self, start: np.ndarray) -> None:
        self.length = 0
        self._ids: list[np.ndarray] = []
        self._trained: list[bool] = []
        self._media: list[MediaItem] = []
        self._contexts: list[str] = []
        self.add(start, trained=True)

    def add(self, ids: np.ndarray, *, trained: bool) -> None:
        self._ids.append(ids)
        self._trained.append(trained)
        self.length += len(ids)

    def add_media(self, ids: np.ndarray, item: MediaItem, context: str) -> None:
        self.add(ids, trained=False)
        self._media.append(item)
        self._contexts.append(context)

    def next_piece(self, end: np.ndarray) -> "_Piece":
        """A piece that starts with this one's last token. If that is a media token, `end` is added first."""
        if not self._trained[-1]:
            self.add(end, trained=False)
        return _Piece(self._ids[-1][-1:])

    def sequence(self) -> TokenSequence:
        trained = np.repeat(self._trained, list(map(len, self._ids)))
        ids = np.concatenate(self._ids)
        return TokenSequence(ids=ids, trained=trained, media=self._media, media_context=self._contexts)
