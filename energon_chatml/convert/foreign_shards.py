"""Indexing a tar file that another tool wrote, and refusing one whose samples would be misread."""

import contextlib
import tarfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .._energon.tar_index import encode_offsets
from ..conversation import has_dialect
from ..conversation.dialects.pairs import CAPTIONS
from ..errors import DataError, UserError
from ..media.file_names import extension_of, kind_of
from ..media.nested import AUDIO_LISTS, IMAGE_LISTS, VIDEO_LISTS
from ..sources.json_lines import parse_json
from ..sources.opening import open_to_read_through
from ..storage import AnyPath, file_info, read_range, write_whole
from .columns import SampleType, type_of
from .indexes import ShardIndex

_SURVEYED_MEMBERS = 200
# In each shard. The rest of a shard's parts are never read, which is what makes indexing quick.
_COMPARED_SAMPLES = 20
_LISTS = {
    **dict.fromkeys(IMAGE_LISTS, "image"),
    **dict.fromkeys(VIDEO_LISTS, "video"),
    **dict.fromkeys(AUDIO_LISTS, "audio"),
}
_TEXTS = ("json", "txt")
_FIELD_MAP = (
    "Rewrite the shard, or first write a .nv-meta/dataset.yaml whose field_map names each part, as "
    "docs/convert.md shows; `prepare` keeps it."
)


class Scan(NamedTuple):
    number: int
    rows: ShardIndex
    #: For each part that the factory won't read, the number of samples that have it.
    unread_parts: Counter[str]


class ScanTask(NamedTuple):
    number: int
    path: AnyPath
    #: None if the user's own dataset.yaml says what the parts are.
    sample_type: SampleType | None

    @property
    def place(self) -> str:
        return str(self.path)


def require_ending(path: AnyPath) -> None:
    """A tar file that was cut between two members would pass for a shorter one."""
    last_block = read_range(path, max(file_info(path).size - tarfile.BLOCKSIZE, 0), tarfile.BLOCKSIZE)
    if last_block != bytes(tarfile.BLOCKSIZE):
        raise _damaged(path, "it doesn't end as one does")


def type_of_shard(path: AnyPath) -> SampleType:
    """The type of a row that had the first samples' JSON and kinds of media."""
    parts, is_chat = set(), False
    with _open_shard(path) as tar:
        for member in filter(tarfile.TarInfo.isreg, islice(tar, _SURVEYED_MEMBERS)):
            parts.add(extension_of(member.name))
            if member.name.lower().endswith(".json") and (content := tar.extractfile(member)):
                with contextlib.suppress(DataError):
                    row = parse_json(content.read())
                    is_chat |= isinstance(row, list) or (isinstance(row, dict) and has_dialect(row))
    if is_chat or parts == {"json"} or not parts.isdisjoint(_LISTS):
        return "chat"
    kinds = {kind_of(f".{part}") for part in parts}
    if sample_type := type_of({"audio": True} if "audio" in kinds else dict.fromkeys(kinds, True)):
        return sample_type
    raise UserError(
        f"{path} has the parts {sorted(parts)}, which match no sample type. Name one with --type."
    )


def scan(task: ScanTask) -> Scan:
    """Index a shard as Energon would, check each sample's parts, and write its .tar.idx."""
    from .._energon.names import skip_meta_re, split_name_re

    keys: list[str] = []
    offsets: list[int] = []
    parts: list[tuple[int, int, str, int, int]] = []
    names: list[list[str]] = []
    unread: Counter[str] = Counter()
    texts: dict[str, dict[str, bytes]] = {}
    compares_texts = task.sample_type in ("captioned-image", "audio-text")
    with _open_shard(task.path) as tar:
        for member in filter(tarfile.TarInfo.isreg, tar):
            if skip_meta_re.match(member.name) or not (found := split_name_re.match(member.name)):
                unread["(members with no key or no extension)"] += 1
                continue
            key, part = found.groups()
            if not keys or keys[-1] != key:
                keys.append(key)
                offsets.append(member.offset)
                names.append([])
            names[-1].append(part)
            if compares_texts and len(keys) <= _COMPARED_SAMPLES and extension_of(part) in _TEXTS:
                texts.setdefault(key, {})[extension_of(part)] = tar.extractfile(member).read()  # type: ignore[union-attr]
            parts.append((task.number, len(keys) - 1, part, member.offset_data, member.size))
        offsets.append(tar.offset)
    if not keys:
        raise UserError(f"{task.path} holds no sample. Remove it.")
    checked: dict[tuple[str, ...], list[str]] = {}  # most samples have the same parts
    for key, sample_parts in zip(keys, map(tuple, names), strict=True):
        if sample_parts not in checked:
            checked[sample_parts] = _unread_parts(
                f"{task.path}, key {key}", key, sample_parts, task.sample_type
            )
        unread.update(checked[sample_parts])
    for key, sample_texts in texts.items():
        if len(sample_texts) > 1:
            _require_one_caption(f"{task.path}, key {key}", sample_texts["txt"], sample_texts["json"])
    write_whole(task.path.with_suffix(".tar.idx"), encode_offsets(offsets))
    samples = [(task.number, key, n, offsets[n], offsets[n + 1] - offsets[n]) for n, key in enumerate(keys)]
    return Scan(task.number, ShardIndex(samples, parts), unread)


def _unread_parts(place: str, key: str, parts: tuple[str, ...], sample_type: SampleType | None) -> list[str]:
    """Raise if such a sample would lose media or text. Returns the other parts that aren't read."""
    if repeated := [part for part, count in Counter(parts).items() if count > 1]:
        raise UserError(
            f"{place}: the part {repeated[0]} comes twice, so two neighbouring samples have this key, and "
            "Energon would merge them. Give each sample a key of its own."
        )
    if sample_type is None:
        return []
    kinds = {part: _LISTS.get(extension_of(part)) or kind_of(f".{part}") for part in parts}
    texts = [part for part in parts if extension_of(part) in _TEXTS]
    wanted = {"captioned-image": ("image",), "audio-text": ("audio",)}.get(
        sample_type, ("image", "video", "audio")
    )
    media = [part for part in parts if kinds[part] in wanted]
    shared = {_prefix(part) for part in media} & {_prefix(part) for part in texts} - {""}
    if shared or (sample_type != "chat" and len(media) > 1):
        example = next(part for part in media if not shared or _prefix(part) in shared)
        raise UserError(
            f"{place}: the sample has the parts {list(parts)!r:.200}. A key ends at the first dot of a "
            f"file's name, so a dot in the key of {key}.{example} would merge samples. Rename the files to "
            f"have no dot before their extension. If the parts do belong together: {_FIELD_MAP}"
        )
    if sample_type == "chat":
        read = [next((part for part in ("conversation.json", "json") if part in parts), "")]
        lost = [part for part in texts if part not in read and not (read[0] and extension_of(part) == "json")]
    else:
        read = [next((part for part in texts if extension_of(part) == extension), "") for extension in _TEXTS]
        lost = [part for part in texts if part not in read]
    if lost:
        raise UserError(
            f"{place}: the sample has the text parts {texts}, and the type {sample_type} wouldn't read "
            f"{lost[0]}. {_FIELD_MAP}"
        )
    return [part for part in parts if part not in media and part not in read]


def _require_one_caption(place: str, text: bytes, metadata: bytes) -> None:
    """The .txt part is the caption, so another one in the JSON part would be lost."""
    try:
        row = parse_json(metadata)
    except DataError:
        return  # `check` reports it
    caption = text.decode("utf-8-sig", errors="replace").split()
    others = {name: row[name] for name in CAPTIONS if row.get(name)} if isinstance(row, dict) else {}
    texts = {name: other.split() for name, other in others.items() if isinstance(other, str)}
    if texts and caption not in texts.values():
        name = next(iter(texts))
        raise UserError(
            f'{place}: the .txt part is the caption, and "{name}" in the JSON part is another one, which '
            f"wouldn't be read: {others[name]!r:.80}. {_FIELD_MAP}"
        )


def _prefix(part: str) -> str:
    return part.rpartition(".")[0]


def _damaged(path: AnyPath, cause: object) -> UserError:
    return UserError(f"{path} is cut short, or not a plain tar file ({cause}). Replace or remove it.")


@contextlib.contextmanager
def _open_shard(path: AnyPath) -> Iterator[tarfile.TarFile]:
    try:
        with open_to_read_through(path) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            yield tar
    except tarfile.TarError as error:
        raise _damaged(path, error) from None
