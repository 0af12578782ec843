"""One self-contained web page that shows samples as the model gets them."""

import functools
import json
import random
from collections.abc import Iterator, Sequence

import jinja2

from .. import storage
from .._energon.datasets import Dataset
from ..encoders.chat.encoder import ChatMLTaskEncoder
from ..errors import EmptyMemberError, EmptySplitError, UserError
from ..loading.run import RunPlan
from .cards import card_of
from .check import SPLITS
from .datasets import find_key, open_split
from .dry_run import dry_run, segments_of

#: The histogram and the packs are made from this many samples.
MEASURED_SAMPLES = 2000


def preview(
    path: str, *, encoder: ChatMLTaskEncoder | None, split: str, keys: Sequence[str], count: int, seed: int
) -> str:
    """The page, with the samples that have `keys`, or else `count` drawn at random."""
    datasets = open_split(path, split)
    total = sum(len(dataset.indexes) for dataset in datasets)
    chosen = [found for key in keys for found in _find(path, split, key)] or _draw(datasets, count, seed)
    cards = [card for dataset, index in chosen if (card := card_of(dataset, index, encoder))]
    run = encoder and dry_run(path, encoder, split=split, workers=0, limit=MEASURED_SAMPLES)
    return _page(path, split=split, total=total, measured=min(total, MEASURED_SAMPLES), cards=cards, run=run)


def preview_step(path: str, run: RunPlan, number: int) -> str:
    """The page with the rows of one step of a run, and every sample in them."""
    blend, rows = run.blend, run.step_rows(number)
    encoder = blend.encoder
    assert isinstance(encoder, ChatMLTaskEncoder)
    cards = []
    for row, items in enumerate(rows.row_ranges()):
        for item in items:
            dataset, size = blend.members[rows.members[item]].dataset, rows.sizes[item]
            if card := card_of(dataset, int(size["sample"]), encoder, piece=int(size["piece"])):
                cards.append(card | {"row": row})
    step = {"number": number, "rows": segments_of(blend, rows), "seq_length": encoder.geometry.seq_length}
    total = sum(len(member.dataset.indexes) for member in blend.members)
    return _page(path, split=blend.settings.split, total=total, cards=cards, step=step)


def _page(path: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    environment.filters["json"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.get_template("preview.html").render(name=storage.as_path(path).name, **values)


def _draw(datasets: list[Dataset], count: int, seed: int) -> Iterator[tuple[Dataset, int]]:
    total = sum(len(dataset.indexes) for dataset in datasets)
    for place in sorted(random.Random(seed).sample(range(total), min(count, total))):
        for dataset in datasets:
            if 0 <= place < len(dataset.indexes):
                yield dataset, int(dataset.indexes[place])
            place -= len(dataset.indexes)


def _find(path: str, first_split: str, key: str) -> list[tuple[Dataset, int]]:
    """The sample with this key in each dataset that has one, since a blend's datasets often share keys."""
    for split in dict.fromkeys((first_split, *SPLITS)):
        try:
            datasets = {dataset.path: dataset for dataset in open_split(path, split)}.values()
        except (EmptySplitError, EmptyMemberError):
            continue
        if found := [
            (dataset, index) for dataset in datasets if (index := find_key(dataset, key)) is not None
        ]:
            return found
    raise UserError(
        f"{path} has no sample with the key {key!r}. Keys are the names in the tars, up to the dot."
    )
