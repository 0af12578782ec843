"""The scripts that people write today, as baselines: by_hand.py NAME SOURCE OUT [TOKENIZER]

Each imports what it needs, and then returns the work to be done, whose seconds are printed.
"""

import io
import json
import multiprocessing
import os
import pickle
import sys
import time
from pathlib import Path


def _shards(source, out, load_image):
    import webdataset
    from megatron.energon import BaseWebdatasetFactory

    def work():
        with open(source) as file:
            rows = json.load(file) if source.suffix == ".json" else map(json.loads, file)
            with webdataset.ShardWriter(f"{out}/%06d.tar", maxcount=10_000, verbose=0) as writer:
                for number, row in enumerate(rows):
                    sample = {"__key__": str(number), "json": json.dumps(row["conversations"]).encode()}
                    if row.get("images"):
                        sample["jpgs"] = pickle.dumps(
                            [load_image(source.parent / name) for name in row["images"]]
                        )
                    writer.write(sample)
        names = sorted(path.name for path in out.glob("*.tar"))
        BaseWebdatasetFactory.prepare_dataset(out, names, split_parts_ratio=[("train", 1)], workers=2)

    return work


def copy_images(source, out):
    return _shards(source, out, Path.read_bytes)


def fetch_in_turn(source, out):
    """The images are in the bucket and under the prefix that BENCH_IMAGES names. The shard stays local."""
    import boto3
    import webdataset

    client, (bucket, prefix) = boto3.client("s3"), os.environ["BENCH_IMAGES"].split("/", 3)[2:]

    def work():
        with open(source) as file, webdataset.TarWriter(f"{out}/0.tar") as writer:
            for number, row in enumerate(map(json.loads, file)):
                replies = (client.get_object(Bucket=bucket, Key=f"{prefix}/{name}") for name in row["images"])
                images = pickle.dumps([reply["Body"].read() for reply in replies])
                writer.write({"__key__": str(number), "json": row["conversations"], "jpgs": images})

    return work


def reencode(path):
    import cv2
    from PIL import Image

    Image.fromarray(cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def reencode_images(source, out):
    import cv2  # noqa: F401

    return _shards(source, out, reencode)


def video_frames(path, out, *, fps=2, max_frames=128):
    """Read every frame, save the sampled ones, and encode those again for the shard. On one thread."""
    import cv2

    cv2.setNumThreads(1)
    video = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    step = max(video.get(cv2.CAP_PROP_FPS) / fps, video.get(cv2.CAP_PROP_FRAME_COUNT) / max_frames)
    saved, index = [], 0
    while (frame := video.read()[1]) is not None:
        if index >= len(saved) * step - 0.5:
            saved.append(out / f"{len(saved)}.jpg")
            cv2.imwrite(str(saved[-1]), frame)
        index += 1
    return [reencode(path) for path in saved]


def _builder(out, name):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
    from transformers import AutoTokenizer

    global _tokenizer
    _tokenizer = AutoTokenizer.from_pretrained(name)
    return IndexedDatasetBuilder(f"{out}/p_text_document.bin", DType.optimal_dtype(len(_tokenizer)))


def _encode(line):
    ids = _tokenizer(json.loads(line)["text"]).input_ids
    return [*ids, _tokenizer.eos_token_id] if ids else []


def tokenize_with_transformers(source, out, name):
    """The shape of Megatron-LM's preprocess_data.py."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    builder = _builder(out, name)

    def work():
        with open(source) as file, multiprocessing.get_context("fork").Pool(2) as pool:
            for ids in pool.imap(_encode, file, 32):
                builder.add_document(ids, [len(ids)] if ids else [])
        builder.finalize(f"{out}/p_text_document.idx")

    return work


def tokenize_with_gigatoken(source, out, name):
    """The shape of its preprocess_data_fast.py: every core on the whole file, and then one write."""
    import awkward
    import gigatoken
    import numpy as np

    builder = _builder(out, name)
    tokenizer = gigatoken.Tokenizer(_tokenizer)

    def work():
        documents = tokenizer.encode_files(gigatoken.JsonlFileSource([source]))
        lengths = np.asarray(awkward.num(documents))
        tokens = np.asarray(awkward.flatten(documents), builder.dtype)
        builder.data_file.write(np.insert(tokens, np.cumsum(lengths), _tokenizer.eos_token_id).data)
        builder.sequence_lengths.extend((lengths + 1).tolist())
        builder.document_indices.extend(range(1, len(lengths) + 1))
        builder.finalize(f"{out}/p_text_document.idx")

    return work


if __name__ == "__main__":
    work = globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
    start = time.perf_counter()
    work()
    print(time.perf_counter() - start)
