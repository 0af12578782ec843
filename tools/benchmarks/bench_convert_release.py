"""`convert` against an earlier release: python tools/benchmarks/bench_convert_release.py CHECKOUT [SCRATCH]

Each input is converted by the two in turn, as a whole process with two workers. The best times count.
"""

import csv
import json
import random
import sys
import tempfile
from pathlib import Path

from bench_convert import ENGLISH, chats, images
from whole_process import OURS, made_once, run

ROWS, ROUNDS = 40_000, 5
TEMPLATE = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{instruction}\n\n### Response:\n{output}"
)


def inputs(folder):
    rng, pictures = random.Random(0), images(folder, 200, 640, 480)
    texts = [" ".join(rng.choices(ENGLISH, k=rng.randint(5, 70))) for _ in range(5000)]

    def with_columns(number):
        turns = [{"role": role, "content": rng.choice(texts)} for role in ("user", "assistant") * 2]
        return {"id": number, "messages": turns, "source": "web forum", "score": 0.5, "language": "en"}

    def alpaca(_):
        row = {"instruction": rng.choice(texts), "input": "", "output": rng.choice(texts)}
        return {**row, "text": TEMPLATE.format_map(row)}

    def document(number):
        return {
            "text": rng.choice(texts) * 5,
            "url": f"https://example.org/{number}",
            "timestamp": "2020-01-01",
        }

    def lines(name, row):
        rows = (f"{json.dumps(row(number))}\n" for number in range(ROWS))
        return made_once(folder / name, lambda path: path.write_text("".join(rows)))

    def captions(path):
        rows = ((rng.choice(pictures), rng.choice(texts), 640, 480) for _ in range(ROWS // 4))
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([("image", "caption", "width", "height"), *rows])

    return {
        "image chats": chats(folder / "image-chats.jsonl", ROWS // 4, pictures),
        "captions in a CSV file": made_once(folder / "captions.csv", captions),
        "text chats with three other columns": lines("columns.jsonl", with_columns),
        "Alpaca with its text column": lines("alpaca.jsonl", alpaca),
        "documents with two other columns": lines("documents.jsonl", document),
        "chats of 200 turns": chats(folder / "long.jsonl", 3000, pictures, per_row=0, turns=200),
        "12-megapixel photographs": chats(folder / "large.jsonl", 500, images(folder, 8, 4000, 3000)),
        "16 images in a row": chats(folder / "several.jsonl", 1500, pictures, per_row=16),
        "10 image chats": chats(folder / "few.jsonl", 10, pictures),
    }


def main(checkout, folder):
    trees = (Path(checkout).resolve(), Path(__file__).resolve().parents[2])
    for name, source in inputs(folder).items():
        command = [*OURS, "convert", source, "-o", folder / "out", "--workers", 2]
        # `python -m` imports from the current folder first.
        rounds = [
            [run(["env", "-C", tree, *command], folder / "out").seconds for tree in trees]
            for _ in range(ROUNDS)
        ]
        before, now = map(min, zip(*rounds, strict=True))
        print(
            f"{name}: {before:.2f} s before, {now:.2f} s now, {now / before:.2f} times; target: at most 1.10"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2] if len(sys.argv) > 2 else scratch).resolve())
