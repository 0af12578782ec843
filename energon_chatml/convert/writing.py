"""One task of `convert`: its rows become a train shard, and the samples held back for val and test."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import cast

import msgspec

from ..conversation.media_uses import NO_MEDIA
from ..jobs.rejects import TaskRows
from ..media.file_names import MediaKind
from ..sources import RowBatch
from ..sources.common_voice import media_folder
from ..storage import AnyPath, ReadablePath
from .drafts import Draft, Drafter
from .media_files import MediaFiles
from .media_root import MediaRoot
from .samples import Sample, make_sample
from .split import Splitter
from .tallies import Tally, hash_of_path

#: For media in a bucket, this many rows have their requests in flight.
_ROWS_AHEAD = 32


class _Drafted(msgspec.Struct):
    drafts: list[Draft]
    files: MediaFiles
    #: Keeps what was fetched for the row until its samples are made.
    fetches: list[object]


@dataclass(frozen=True)
class WriteShards:
    splitter: Splitter
    drafter: Drafter
    media_root: ReadablePath | None
    fps: float
    max_frames: int
    #: Whether the summary needs to know which media files the rows named.
    notes_files: bool

    def __call__(self, rows: TaskRows) -> list[AnyPath]:
        named: set[str] | None = set() if self.notes_files else None
        sample_type = self.drafter.sample_type
        pool = ThreadPoolExecutor(_ROWS_AHEAD)  # it starts no thread until there is something to fetch

        @functools.lru_cache(maxsize=1)
        def files_beside(source: ReadablePath) -> MediaFiles:
            root = MediaRoot(self.media_root or media_folder(source))
            return MediaFiles(root, pool, fps=self.fps, max_frames=self.max_frames, found=named)

        def draft(row: object, batch: RowBatch) -> _Drafted:
            drafted = _Drafted(self.drafter(row), files_beside(batch.path), [])
            for one in drafted.drafts:
                if split := one.split_in(batch.path):
                    one.split = self.splitter.split_of_row(split)
                for kind, uses in () if one.uses is NO_MEDIA else one.uses.items():
                    if uses:
                        references = [use.file for use in uses]
                        drafted.fetches.extend(
                            drafted.files.fetch_ahead(references, cast(MediaKind, kind.value))
                        )
            return drafted

        def make(drafted: _Drafted) -> list[tuple[Draft, Sample]]:
            return [(one, make_sample(sample_type, one, drafted.files)) for one in drafted.drafts]

        tally, number = Tally(), rows.task.number
        try:
            with self.splitter.writers(number) as writers:
                for place, made in rows.map_in_two_steps(draft, make, ahead=_ROWS_AHEAD):
                    tally.add_row(made)
                    writers.add_row(made, place)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        tally.files_named = sorted(map(hash_of_path, named or ()))
        return [*writers.files, tally.save(self.splitter.journal, number)]
