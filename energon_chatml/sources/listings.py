"""What each file of a folder is: rows, media, the caption of a media file, or something that isn't read."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..media.file_names import is_media_name, kind_of
from ..storage import ReadablePath
from ..storage.archives import ARCHIVE_SUFFIXES
from .common_voice import tables_left_out
from .formats import PLAIN_TEXT, ROW_FORMATS
from .opening import COMPRESSIONS, format_of
from .walking import Tree, is_hidden

_CAPTION_FORMATS = (".txt", ".caption", ".lab", ".normalized.txt")
_OTHER_DATA = """.txt .caption .lab .xls .ods .xml .zip .tar .tgz .7z .rar .pkl
    .pickle .npy .npz .h5 .hdf5 .tfrecord .tfrecords .avro .orc .sqlite .db .mdb .bin .pt .pdf
    .docx .srt .vtt .textgrid"""
_DATA_FORMATS = frozenset((*ROW_FORMATS, *COMPRESSIONS, *_OTHER_DATA.split()))
# Notes on a dataset, as people, Hugging Face, img2dataset and LibriSpeech write them.
_NOTES = re.compile(
    r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow|"  # what `Dataset.map` leaves beside a saved dataset
    r"(dataset_infos?|dataset_dict|state|\d+_stats)\.json|"
    r"(readme|licen[cs]e|copying|notice|notes|changelog|citation|requirements|speakers|chapters|books)\.(txt|pdf)",
    re.IGNORECASE,
)
_OUR_JOURNAL = ".energon-chatml"


class Exclusions(NamedTuple):
    #: The job's own output, which is no part of its input.
    ignore: Collection[ReadablePath] = ()
    #: Globs for the files that the user leaves out, matched against a name or the end of a path.
    skip: Collection[str] = ()

    def skips(self, path: str) -> bool:
        patterns = (pattern.rstrip("/") for pattern in self.skip)
        return any(fnmatch.fnmatch(f"/{path}/", f"*/{pattern.lstrip('/')}/*") for pattern in patterns)


class MediaFile(NamedTuple):
    """A media file, and the files beside it that describe it."""

    name: str
    caption: str | None
    json: str | None
    #: A file that has a line for each clip of the folder, as in LibriSpeech.
    transcripts: str | None


@dataclass
class Listing:
    """One folder's files by what they are, each in natural order."""

    parent: ReadablePath
    rows: list[str] = field(default_factory=list)
    #: Text files that are neither captions nor notes.
    texts: list[str] = field(default_factory=list)
    archives: list[str] = field(default_factory=list)
    media: list[MediaFile] = field(default_factory=list)
    #: Files that look like data or media, and that we can't read.
    unreadable: list[str] = field(default_factory=list)
    #: Notes, hidden files and folders, and what the user skips.
    others: list[str] = field(default_factory=list)

    @property
    def sidecars(self) -> list[str]:
        return list(dict.fromkeys(name for file in self.media for name in file[1:] if name))

    def paths(self, names: Iterable[str]) -> list[str]:
        parent = str(self.parent)
        return [os.path.join(parent, name) for name in names]


@dataclass
class Contents:
    """The listings of a folder and its subfolders, added up."""

    rows: list[ReadablePath] = field(default_factory=list)
    texts: list[ReadablePath] = field(default_factory=list)
    archives: list[ReadablePath] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    #: Only the first few.
    sidecars: list[str] = field(default_factory=list)
    has_media: bool = False


class Folder:
    """A folder or an archive that the user has named, less what is excluded."""

    def __init__(self, path: ReadablePath, exclusions: Exclusions) -> None:
        self.tree, self._exclusions = Tree(path, exclusions.ignore), exclusions

    def listings(self) -> Iterator[Listing]:
        top, exclusions = self.tree.top, self._exclusions
        for parent, folders, names in self.tree.walk():
            listing = Listing(parent)
            if _OUR_JOURNAL in folders and parent != top:  # the output of another job
                folders.clear()
                yield Listing(parent.parent, others=[f"{parent.name}/"])
                continue
            listing.others += [f"{name}/" for name in folders if is_hidden(name) and name != _OUR_JOURNAL]
            below, visible = str(parent)[len(str(top)) :].lstrip("/"), list[str]()
            for name in names:
                is_skipped = exclusions.skip and exclusions.skips(os.path.join(below, name))
                (listing.others if is_skipped or is_hidden(name) else visible).append(name)
            _sort_into(listing, visible, folders)
            yield listing

    def contents(self, *, sidecar_limit: int) -> Contents:
        total = Contents()
        for listing in self.listings():
            total.rows += [listing.parent / name for name in listing.rows]
            total.texts += [listing.parent / name for name in listing.texts]
            total.archives += [listing.parent / name for name in listing.archives]
            total.unreadable += listing.paths(listing.unreadable)
            total.others += listing.paths(listing.others)
            total.sidecars += listing.paths(listing.sidecars[: sidecar_limit - len(total.sidecars)])
            total.has_media |= bool(listing.media)
        return total


def _sort_into(listing: Listing, names: list[str], folders: list[str]) -> None:
    others = [name for name in names if not kind_of(name)]
    # Only the letter case of an extension is free, since A.txt may stand beside both A.jpg and a.jpg.
    known = {_lower_extension(name): name for name in reversed(others)}
    transcripts = {name[:-10]: name for name in others if name.lower().endswith(".trans.txt")}

    def beside(name: str, endings: tuple[str, ...]) -> str | None:
        candidates = (stem + ending for ending in endings for stem in (name.rpartition(".")[0], name))
        return next(filter(None, map(known.get, candidates)), None)

    for name in filter(kind_of, names):
        shared = transcripts.get(name.rpartition("-")[0])
        found = (beside(name, _CAPTION_FORMATS), beside(name, (".json",))) if others else (None, None)
        listing.media.append(MediaFile(name, *found, shared))
    sidecars, not_for_training = set(listing.sidecars), tables_left_out(others)
    for name in others:
        if name in sidecars:
            continue
        stem, file_format = name.partition(".")[0], format_of(Path(name))
        # img2dataset lists the URLs of the folder 00000 in 00000.parquet.
        lists_urls = file_format == ".parquet" and stem.isdigit() and stem in folders
        if lists_urls or _NOTES.fullmatch(name) or name in not_for_training:
            listing.others.append(name)
        elif file_format in ROW_FORMATS:
            listing.rows.append(name)
        elif file_format == PLAIN_TEXT:
            listing.texts.append(name)
        elif name.lower().endswith(ARCHIVE_SUFFIXES):
            listing.archives.append(name)
        elif is_media_name(name) or not _DATA_FORMATS.isdisjoint(Path(name.lower()).suffixes):
            listing.unreadable.append(name)
        else:
            listing.others.append(name)


def _lower_extension(name: str) -> str:
    stem, extension = os.path.splitext(name)
    return stem + extension.lower()
