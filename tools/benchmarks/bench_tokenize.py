"""`tokenize` against Megatron-LM's two ways of doing it: python tools/benchmarks/bench_tokenize.py [NAME...]

The text is the source code and documentation installed on this machine, with no file taken twice.
`wikipedia` needs a dump (.xml.bz2) named in BENCH_WIKIPEDIA, whose articles it repeats to fill 500 MB.
"""

import bz2
import filecmp
import gzip
import html
import json
import os
import random
import re
import shutil
import sys
import sysconfig
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarking import report
from whole_process import BY_HAND, OURS, made_once, run, run_benchmarks

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
from qwen import qwen_tokenizer, qwen_tokenizer_folder

TEXT_BYTES = 500_000_000
# More can be named in BENCH_TEXT, as in PATH. Debian's linux-source, unpacked, is enough by itself.
FOLDERS = [*os.environ.get("BENCH_TEXT", "").split(os.pathsep), sysconfig.get_path("purelib"), "/usr"]
SUFFIXES = (".py", ".pyi", ".h", ".hpp", ".c", ".cuh", ".txt", ".md", ".rst", ".html", ".pm", ".pod", ".gz")


def texts():
    seen = set()
    for folder in filter(None, FOLDERS):
        for parent, folders, names in os.walk(folder):
            folders.sort()
            for name in sorted(name for name in names if name.endswith(SUFFIXES)):
                try:
                    with (gzip.open if name.endswith(".gz") else open)(Path(parent, name), "rb") as file:
                        text = file.read(200_000).decode()
                except (OSError, ValueError, EOFError):
                    continue
                if text and "\0" not in text and hash(text) not in seen:
                    seen.add(hash(text))
                    yield text


def write_corpus(path):
    with open(path, "wb") as file:
        size = 0
        for text in texts():
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            if (size := size + len(text.encode())) >= TEXT_BYTES:
                return
    print(f"Found only {size / 1e6:.0f} MB of text; name more folders in BENCH_TEXT.")


def write_share(source, step, path):
    with open(source, "rb") as lines, open(path, "wb") as file:
        file.writelines(islice(lines, 0, None, step))


def write_rows(make_text, count, path):
    rng = random.Random(0)
    with open(path, "w") as file:
        file.writelines(json.dumps({"text": make_text(rng)}, ensure_ascii=False) + "\n" for _ in range(count))


def tokenize(source, tokenizer):
    out = source.parent / "ours"
    options = ["--tokenizer", tokenizer, "--output-prefix", out / "p", "--append-eod", "--workers", 2]
    return run([*OURS, "tokenize", source, *options], out)


def by_hand(engine, source, tokenizer):
    out = source.parent / "theirs"
    return run([*BY_HAND, f"tokenize_with_{engine}", source, out, tokenizer], out)


def same_files(folder):
    names = ["p_text_document.bin", "p_text_document.idx"]
    return filecmp.cmpfiles(folder / "ours", folder / "theirs", names, shallow=False)[0] == names


def bench_corpus(name, find_tokenizer, folder):
    tokenizer = find_tokenizer(folder)
    whole = made_once(folder / "corpus.jsonl", write_corpus)
    tenth = made_once(folder / "tenth.jsonl", partial(write_share, whole, 10))
    megabytes = whole.stat().st_size / 1e6
    slow = by_hand("transformers", tenth, tokenizer).scaled(whole.stat().st_size / tenth.stat().st_size)
    small = tokenize(tenth, tokenizer)
    assert same_files(folder)
    fast, ours = by_hand("gigatoken", whole, tokenizer), tokenize(whole, tokenizer)
    rate = megabytes / ours.seconds
    what = f"{name}, {megabytes:.0f} MB"
    report(f"{what}, against transformers (scaled from a tenth)", megabytes / slow, rate, "MB/s", target=10)
    report(f"{what}, against gigatoken on the whole file", megabytes / fast.seconds, rate, "MB/s", target=1.5)
    print(
        f"  peak memory: {small.peak_megabytes:.0f} MB for a tenth, {ours.peak_megabytes:.0f} MB "
        f"for all (target: flat, and under 1 GB); the baseline's {fast.peak_megabytes:.0f} MB"
    )


def write_articles(path):
    with bz2.open(os.environ["BENCH_WIKIPEDIA"], "rt") as dump:
        articles = re.findall("<text[^>]*>(.*?)</text>", dump.read(TEXT_BYTES), re.DOTALL)
    block = "".join(json.dumps({"text": html.unescape(text)}, ensure_ascii=False) + "\n" for text in articles)
    with open(path, "w") as file:
        file.writelines([block] * (TEXT_BYTES // len(block) or 1))


def bench_wikipedia(folder):
    """Articles on scripts and languages hold characters that only the slow engine may see."""
    if "BENCH_WIKIPEDIA" not in os.environ:
        print("Wikipedia: not run, since BENCH_WIKIPEDIA names no dump.")
        return
    tokenizer = os.environ.get("BENCH_TOKENIZER") or qwen_tokenizer_folder()
    whole = made_once(folder / "wikipedia.jsonl", write_articles)
    share = made_once(folder / "wikipedia-share.jsonl", partial(write_share, whole, 11))
    slow = by_hand("transformers", share, tokenizer).scaled(whole.stat().st_size / share.stat().st_size)
    tokenize(share, tokenizer)
    assert same_files(folder)
    megabytes = whole.stat().st_size / 1e6
    rate = megabytes / tokenize(whole, tokenizer).seconds
    report("Wikipedia, against transformers (scaled from an 11th)", megabytes / slow, rate, "MB/s", target=20)


def gpt2(folder):
    from transformers import AutoTokenizer

    return made_once(
        folder / "gpt2",
        lambda path: AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(path),
    )


def bench_wide(folder):
    """Inputs that nothing was tuned to, against gigatoken on the whole file."""
    tokenizer = qwen_tokenizer()
    words = [tokenizer.decode([token]) for token in range(151_000)]
    english = [word for word in words[:20_000] if word[1:].isalpha() and word.isascii()]
    chinese = [word for word in words if all("\u4e00" <= letter <= "\u9fff" for letter in word)]

    def chinese_text(rng):
        return "".join(
            "".join(rng.choices(chinese, k=rng.randint(2, 9))) + rng.choice("，，。") for _ in range(90)
        )

    for what, count, make_text in [
        ("10 rows", 10, lambda rng: "".join(rng.choices(english, k=200))),
        ("a million short rows", 1_000_000, lambda rng: "".join(rng.choices(english, k=12))),
        ("Chinese text", 30_000, chinese_text),
    ]:
        source = made_once(folder / f"{what}.jsonl", partial(write_rows, make_text, count))
        runs = (
            by_hand("gigatoken", source, qwen_tokenizer_folder()),
            tokenize(source, qwen_tokenizer_folder()),
        )
        assert same_files(folder)
        report(
            f"tokenize, {what} ({source.stat().st_size / 1e6:.0f} MB)",
            *(count / r.seconds for r in runs),
            "rows/s",
        )
        print(f"  peak memory: {runs[1].peak_megabytes:.0f} MB")
    shutil.rmtree(folder / "theirs")


def main(arguments=()):
    benchmarks = {
        "qwen": partial(bench_corpus, "Qwen", lambda _: qwen_tokenizer_folder()),
        "gpt2": partial(bench_corpus, "GPT-2", gpt2),
        "wikipedia": bench_wikipedia,
        "wide": bench_wide,
    }
    run_benchmarks(benchmarks, arguments)


if __name__ == "__main__":
    main(None)
