"""`energon-chatml check` beside `energon lint`, as whole processes: python tools/benchmarks/bench_check.py"""

import sys
import tempfile
from pathlib import Path

from bench_data import AROUND_VGA, chats, photographs
from benchmarking import report
from shards import write_dataset
from whole_process import OURS, run

LINT = [Path(sys.executable).with_name("energon"), "lint", "--split-parts", "train", "--parallel", "2"]


def main() -> None:
    photos = photographs(AROUND_VGA, 64)
    for count in (10, 2000, 20_000):
        with tempfile.TemporaryDirectory() as scratch:
            path = write_dataset(
                Path(scratch, "data"), chats(count, photos=photos, images=1), splits=("train",)
            )
            commands = [*LINT, path], [*OURS, "check", path, "--split", "train"]
            lint, ours = (run(command, Path(scratch, "unused")) for command in commands)
        rates = count / lint.seconds, count / ours.seconds
        report(f"check, {count:,} image chats", *rates, "samples/s", target=3 if count == 20_000 else None)
        print(f"  peak memory of a process: {ours.peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
