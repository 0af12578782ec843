"""Every benchmark, each in a process of its own: python tools/benchmarks/bench.py [NAME...]"""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "decode",
    "builder",
    "codecs",
    "chat",
    "families",
    "post_training",
    "pairs",
    "convert",
    "tokenize",
    "check",
    "plan",
    "start",
    "parts",
    "storage",
)

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(f"\n== {name}: baseline -> ours", flush=True)
        subprocess.run(
            [sys.executable, "-W", "ignore", Path(__file__).with_name(f"bench_{name}.py")], check=True
        )
