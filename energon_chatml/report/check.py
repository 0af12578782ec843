"""Reading every sample of a dataset in parallel, and decoding all of its media."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron.energon.flavors.webdataset.empty_dataset_error import EmptyDatasetError
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..encoders.chat.example import MediaItem, Video, read_sample
from ..errors import DataError
from ..flavors.parts import place_of
from ..loading.plan import EmptyMemberError, EmptySplitError
from ..media.audio import Recording
from ..media.images import Picture
from ..media.nested import map_items
from .datasets import SplitReader, open_split
from .findings import Findings, Problem
from .shard_files import check_shard, unlisted_shards

SPLITS = ("train", "val", "test")
_SAMPLES_IN_A_TASK = 100


class _Task(NamedTuple):
    reader: SplitReader
    shard: str | None
    indexes: range


def check(
    path: str | os.PathLike[str], *, splits: Sequence[str] = (), limit: int | None = None, workers: int
) -> Findings:
    """Check `splits`, by default all that there are. `limit` is for the first samples of each."""
    findings = Findings()
    readers: dict[tuple[str, str, range], SplitReader] = {}
    for split in splits or SPLITS:
        try:
            for reader in open_split(path, split):
                readers.setdefault((reader.path, split, reader.indexes), reader)  # a blend may repeat one
            findings.samples_by_split[split] = 0
        except (EmptySplitError, EmptyMemberError) as error:
            if splits or _should_have_samples(Path(path), split, error):
                findings.problems.append(
                    Problem(os.fspath(path), split, None, None, "empty_split", str(error))
                )

    for reader in {reader.path: reader for reader in reversed(readers.values())}.values():
        if hasattr(reader.factory, "shards"):
            findings.problems += [
                _problem(reader, name, None, error) for name, error in unlisted_shards(reader.factory)
            ]
    tasks: Any = []
    for split in findings.samples_by_split:
        tasks += _plan([reader for reader in readers.values() if reader.split == split], limit, findings)
    # torch's loader is a ready pool: it forks, keeps few tasks in flight, and notices a worker's death.
    forking: Any = (
        {"num_workers": workers, "multiprocessing_context": "fork"} if min(workers, len(tasks)) > 1 else {}
    )
    loader = DataLoader(tasks, batch_size=None, collate_fn=_run, **forking)  # type: ignore[arg-type]
    with tqdm(
        total=sum(len(task.indexes) for task in tasks), unit=" samples", disable=None, leave=False
    ) as bar:
        for task, found in zip(tasks, loader, strict=True):
            findings.add(found)
            bar.update(len(task.indexes))
    findings.problems = list(dict.fromkeys(findings.problems))
    return findings


def _should_have_samples(path: Path, split: str, error: Exception) -> bool:
    if split == "train" or isinstance(error, EmptyMemberError):
        return True
    if not isinstance(error.__cause__, EmptyDatasetError):  # not even listed
        return False
    # Energon's `prepare` always lists test, and `convert` writes no val shard for --val 0 or few rows.
    has_no_val = (path / ".nv-meta/energon_chatml.json").exists() and not any(path.glob("val-*.tar"))
    return split == "val" and not has_no_val


def _plan(readers: list[SplitReader], limit: int | None, findings: Findings) -> Iterator[_Task]:
    for reader in readers:
        readable: list[tuple[str | None, range]] = []
        for shard, indexes in reader.shards():
            error, count = check_shard(shard)
            readable.append((shard.name, indexes[:count]))
            if error:
                findings.problems.append(_problem(reader, shard.name, None, error))
        for name, indexes in readable or [(None, reader.indexes)]:
            indexes = range(max(indexes.start, reader.indexes.start), min(indexes.stop, reader.indexes.stop))
            if limit is not None:
                indexes = indexes[:limit]
                limit -= len(indexes)
            for start in range(0, len(indexes), _SAMPLES_IN_A_TASK):
                yield _Task(reader, name, indexes[start : start + _SAMPLES_IN_A_TASK])


def _run(task: _Task) -> Findings:
    findings, reader = Findings(), task.reader
    for index in task.indexes:
        try:
            raw = reader.raw(index)
        except DataError:
            message = "its samples aren't where its .idx says. Run `energon-chatml prepare` on the dataset."
            findings.problems.append(_problem(reader, task.shard, None, DataError("stale_index", message)))
            continue
        if (parts := raw.data[0]) is None:
            continue
        findings.samples_by_split[reader.split] += 1
        try:
            media = _media_of(reader.load(raw))
            map_items(_decode, media, "media item")
        except Exception as error:  # other projects' factories and sample loaders raise what they like
            known = (
                error
                if isinstance(error, DataError)
                else DataError("unreadable", f"{type(error).__name__}: {error}")
            )
            findings.problems.append(_problem(reader, parts["__shard__"], parts["__key__"], known))
        else:
            for item in media:
                findings.measure(item)
    return findings


def _media_of(sample: Any) -> list[MediaItem]:
    try:
        conversation, media = read_sample(sample)
    except DataError as error:
        if error.reason != "wrong_sample_type":
            raise
        # One of Energon's other types: there is no text to judge, but its media can be decoded.
        values = (
            sample.values()
            if isinstance(sample, dict)
            else [getattr(sample, name) for name in sample.__dataclass_fields__]
        )
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [item for item in items if isinstance(item, Picture | Recording)]
    if hasattr(sample, "conversation") and not (
        conversation.text or any(turn.is_trained for turn in conversation.turns)
    ):
        raise DataError("nothing_to_train", "it has no text and no assistant turn with weight 1. Remove it.")
    return media


def _decode(item: MediaItem) -> None:
    if isinstance(item, Video):
        map_items(_decode, item.frames, "frame")
    elif isinstance(item, Recording):
        item.read()
    else:
        item.pixels()


def _problem(reader: SplitReader, shard: str | None, key: str | None, error: DataError) -> Problem:
    message = error.message.removeprefix(f"{place_of(str(shard), str(key))}: ")
    return Problem(reader.path, reader.split, shard, key, error.reason, message)
