"""A release of Common Voice, whose tables overlap, and of which some list clips that failed review."""

from collections.abc import Collection

from ..storage import ReadablePath

_BOOKKEEPING = frozenset(
    f"{name}.tsv"
    for name in (
        "invalidated",
        "other",
        "reported",
        "clip_durations",
        "validated_sentences",
        "unvalidated_sentences",
    )
) | {"times.txt"}
_TABLES = _BOOKKEEPING | {"train.tsv", "dev.tsv", "test.tsv", "validated.tsv"}


def tables_left_out(names: Collection[str]) -> frozenset[str]:
    """Those of a folder's files that aren't to be read. validated.tsv holds train, dev and test again."""
    if "validated.tsv" not in names or "invalidated.tsv" not in names:
        return frozenset()
    return _BOOKKEEPING | {"validated.tsv"} if "train.tsv" in names else _BOOKKEEPING


def media_folder(source: ReadablePath) -> ReadablePath:
    """Where a source's media paths start: in its own folder or, for Common Voice, in clips."""
    folder = source.parent
    is_release = (
        source.name in _TABLES and (folder / "validated.tsv").is_file() and (folder / "clips").is_dir()
    )
    return folder / "clips" if is_release else folder
