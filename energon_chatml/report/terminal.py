"""`check`'s report as lines of text."""

from collections.abc import Iterator

from tqdm import tqdm

from .dry_run import DryRunFigures
from .findings import Findings

_BAR_WIDTH = 40
_NOUNS = {"image": "Images", "video": "Videos", "audio": "Audio"}


def finding_lines(findings: Findings) -> Iterator[str]:
    several_datasets = len({problem.dataset for problem in findings.problems}) > 1
    for problem in findings.problems:
        place = [
            problem.dataset if several_datasets else None,
            problem.shard,
            problem.key and f"key {problem.key}",
        ]
        yield f"{', '.join(filter(None, place)) or problem.split}: {problem.reason}: {problem.message}"
    if findings.problems:
        yield ""
    yield _row(
        "Samples",
        ", ".join(f"{count:,} {split}" for split, count in findings.samples_by_split.items()) or "none",
    )
    if findings.contents:
        yield _row("Of them", ", ".join(f"{n:,} with {name}" for name, n in findings.contents.items()))
    for kind, media in findings.media_as_json().items():
        ranges = [
            f"{name.replace('_', ' ')} {_range(values)}"
            for name, values in media.items()
            if name not in ("count", "bytes")
        ]
        size = tqdm.format_sizeof(media["bytes"]["total"], "B")
        yield _row(_NOUNS[kind], f"{media['count']:,} in {size}; {', '.join(ranges)}")


def dry_run_lines(run: DryRunFigures, split: str) -> Iterator[str]:
    yield f"\nDry run of {split} at {run['seq_length']:,} tokens"
    tallest = max((one["count"] for one in run["histogram"]), default=1)
    for one in run["histogram"]:
        bar = "#" * -(-_BAR_WIDTH * one["count"] // tallest)
        yield f"{one['first']:>9,} to {one['last']:<9,} {bar:<{_BAR_WIDTH}} {one['count']:,}"
    yield _row(
        "Tokens",
        f"{run['text_tokens']:,} text, {run['media_tokens']:,} media; {run['trained_tokens']:,} trained",
    )
    for name, counts in (("Changed", run["changed"]), ("Skipped", run["skipped"])):
        yield _row(name, ", ".join(f"{count:,} {reason}" for reason, count in counts.items()) or "none")
    yield _row(
        "Packs", f"{run['packs']:,} in an epoch, {run['fill']:.1%} full, from {run['sequences']:,} sequences"
    )


def _row(name: str, text: str) -> str:
    return f"{name:<9}{text}"


def _range(values: dict[str, float]) -> str:
    least, greatest = (f"{round(values[end], 1):,}" for end in ("min", "max"))
    return least if least == greatest else f"{least} to {greatest} (mean {values['mean']:,.1f})"
