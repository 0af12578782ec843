"""Stream many samples with workers and packing, and watch what is held."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from bench_data import chats, photographs
from chat_models import qwen_processor
from shards import write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader


def main(total: int = 200_000) -> None:
    photos = photographs([(64 + 8 * step, 96) for step in range(12)], 48)
    with tempfile.TemporaryDirectory() as scratch:
        path = write_dataset(Path(scratch), chats(20_000, photos=photos, images=1), shard_size=5000)
        encoder = ChatMLTaskEncoder(qwen_processor(), seq_length=4096)
        seen, next_line, start = 0, total // 10, time.perf_counter()
        print("samples  seconds  MB (trainer, workers)  descriptors  MB in /dev/shm")
        for batch in build_data_loader(path, encoder, batch_size=2, pack=True):
            seen += len(batch.sample_keys)
            if seen >= next_line:
                processes = [psutil.Process(), *psutil.Process().children()]
                megabytes = [round(process.memory_full_info().pss / 1e6) for process in processes]
                descriptors = [process.num_fds() for process in processes]
                shared = shutil.disk_usage("/dev/shm").used / 1e6
                print(
                    f"{seen:7}  {time.perf_counter() - start:7.0f}  "
                    f"{megabytes!s:21}  {descriptors}  {shared:.1f}",
                    flush=True,
                )
                next_line += total // 10
            if seen >= total:
                return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
