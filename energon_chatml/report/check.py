"""Reading every sample of a dataset in parallel, and decoding all of its media."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron.energon import Sample
from torch.utils.data import DataLoader
from tqdm import tqdm

from .. import storage
from .._energon.datasets import Dataset
from .._energon.names import EmptyDatasetError
from .._energon.shard_reader import DamagedShardError
from ..encoders.chat.example import MediaItem, Video, read_sample
from ..errors import DataError, EmptyMemberError, EmptySplitError, place_of
from ..media.audio import Recording
from ..media.images import Picture
from ..media.nested import map_items
from .datasets import open_split
from .findings import Findings, Problem
from .shard_files import check_shards, unlisted_shards

SPLITS = ("train", "val", "test")
_SAMPLES_IN_A_TASK = 100


class _Split(NamedTuple):
    name: str
    dataset: Dataset

    def problem(self, shard: str | None, key: str | None, error: DataError) -> Problem:
        message = error.message.removeprefix(f"{place_of(str(shard), str(key))}: ")
        return Problem(str(self.dataset.path), self.name, shard, key, error.reason, message)


class _Task(NamedTuple):
    split: _Split
    shard: str
    indexes: Sequence[int]


def check(path: str, *, splits: Sequence[str] = (), limit: int | None = None, workers: int) -> Findings:
    """Check `splits`, by default all that there are. `limit` is for the first samples of each."""
    findings = Findings()
    opened: dict[object, _Split] = {}
    for name in splits or SPLITS:
        try:
            for dataset in open_split(path, name):  # a blend may list one twice
                opened.setdefault((dataset.path, name, dataset.selection()), _Split(name, dataset))
            findings.samples_by_split[name] = 0
        except (EmptySplitError, EmptyMemberError) as error:
            if splits or _should_have_samples(storage.as_path(path), name, error):
                findings.problems.append(Problem(path, name, None, None, "empty_split", str(error)))

    for split in {split.dataset.path: split for split in reversed(opened.values())}.values():
        if not split.dataset.is_joined:
            unlisted = unlisted_shards(split.dataset)
            findings.problems += [split.problem(shard, None, error) for shard, error in unlisted]
    tasks: list[_Task] = []
    for name in findings.samples_by_split:
        tasks += _tasks([split for split in opened.values() if split.name == name], limit, findings)
    # torch's loader is a ready pool: it forks, keeps few tasks in flight, and notices a worker's death.
    forks = min(workers, len(tasks)) > 1
    loader: DataLoader[_Task] = DataLoader(
        tasks,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=_run,  # type: ignore[arg-type]
        num_workers=workers if forks else 0,
        multiprocessing_context="fork" if forks else None,
    )
    with tqdm(
        total=sum(len(task.indexes) for task in tasks), unit=" samples", disable=None, leave=False
    ) as bar:
        for task, found in zip(tasks, loader, strict=True):
            findings.add(found)
            bar.update(len(task.indexes))
    findings.problems = list(dict.fromkeys(findings.problems))
    return findings


def _should_have_samples(path: storage.AnyPath, split: str, error: Exception) -> bool:
    if split == "train" or isinstance(error, EmptyMemberError):
        return True
    if split != "val" or not isinstance(error.__cause__, EmptyDatasetError):
        return False  # Energon's `prepare` always lists test, and a split that isn't listed isn't meant
    # `convert` writes no val shard for --val 0, or for few rows.
    is_ours = (path / ".nv-meta/energon_chatml.json").exists()
    return not is_ours or any(name.startswith("val-") for name in storage.list_files(path))


def _tasks(splits: list[_Split], limit: int | None, findings: Findings) -> Iterator[_Task]:
    for split in splits:
        dataset = split.dataset
        verdicts = [] if dataset.is_joined else check_shards(dataset)
        for number, (name, readable) in enumerate(dataset.shards):
            if not dataset.is_joined:
                error, count = verdicts[number]
                readable = readable[:count]
                if error:
                    findings.problems.append(split.problem(name, None, error))
            indexes = dataset.indexes_within(readable)[:limit]
            limit = limit and limit - len(indexes)
            for start in range(0, len(indexes), _SAMPLES_IN_A_TASK):
                yield _Task(split, name, indexes[start : start + _SAMPLES_IN_A_TASK])


def _run(task: _Task) -> Findings:
    findings, split, dataset = Findings(), task.split, task.split.dataset
    stored = dataset.fetch_in_order(task.indexes)
    for index in task.indexes:
        try:
            parts = dataset.parts(index, next(stored, None))  # after damage, the rest is fetched one by one
        except DamagedShardError:
            message = "its samples aren't where its .idx says. Run `energon-chatml prepare` on the dataset."
            findings.problems.append(split.problem(task.shard, None, DataError("stale_index", message)))
            continue
        if parts is None:
            continue
        findings.samples_by_split[split.name] += 1
        try:
            media = _media_of(dataset.load(parts), findings)
            map_items(_decode, media, "media item")
        except storage.StorageError:
            raise
        except Exception as error:  # other projects' factories and sample loaders raise what they like
            if not isinstance(error, DataError):
                error = DataError("unreadable", f"{type(error).__name__}: {error}")
            findings.problems.append(split.problem(parts["__shard__"], parts["__key__"], error))
            findings.unusable[split.name, str(dataset.path), index] = error.reason
        else:
            for item in media:
                findings.measure(item)
    return findings


def _media_of(sample: Sample, findings: Findings) -> list[MediaItem]:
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
        conversation.text or conversation.document or any(turn.is_trained for turn in conversation.turns)
    ):
        raise DataError("nothing_to_train", "it has no text and no assistant turn with weight 1. Remove it.")
    findings.count_contents(conversation)
    return media


def _decode(item: MediaItem) -> None:
    if isinstance(item, Video):
        map_items(_decode, item.frames, "frame")
    elif isinstance(item, Recording):
        item.read()
    else:
        item.check_decodes()
