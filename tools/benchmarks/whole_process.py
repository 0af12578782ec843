"""For benchmarks of commands: the time and peak memory of a whole process, start-up included."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

OURS = [sys.executable, "-m", "energon_chatml"]
BY_HAND = [sys.executable, str(Path(__file__).with_name("by_hand.py"))]
# A child starts with its parent's peak memory, so the command gets a small parent of its own.
_PEAK = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""


class Run(NamedTuple):
    seconds: float
    #: Of the largest process, workers included.
    peak_megabytes: float
    output: list[str]

    def scaled(self, factor: float) -> float:
        """The seconds for `factor` times the input. by_hand.py prints those that follow its start-up."""
        return self.seconds + (factor - 1) * float(self.output[-1])


def run(command: list, out: Path) -> Run:
    """Run `command`, which writes to `out`, with that folder empty and nothing waiting to be written."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()
    start = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-Sc", _PEAK, *map(str, command)], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if result.returncode:
        sys.exit(result.stderr)
    *output, peak = result.stdout.splitlines()
    return Run(seconds, int(peak) * 1024 / 1e6, output)


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        make(unfinished := path.with_name(f"unfinished-{path.name}"))
        unfinished.rename(path)
    return path


def run_benchmarks(benchmarks: dict[str, Callable[[Path], None]], arguments: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; by default, all")
    parser.add_argument("--scratch", type=Path, help="keep the inputs in this folder, for the next run")
    options = parser.parse_args(arguments)
    with contextlib.ExitStack() as stack:
        folder = options.scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        for name in options.names or benchmarks:
            benchmarks[name](folder.resolve())
