"""Runs a function on several ranks, which are forked from one process that has done the slow imports.

That process computes nothing itself, because one that has run autograd can't fork ranks that do.
"""

import contextlib
import datetime
import faulthandler
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Megatron fuses small functions with torch.compile
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron insists on it under tensor parallelism
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "0",  # importing Lightning turns it on, which breaks no_gpu.py
    "WANDB_MODE": "disabled",
}
_SECONDS = 120


class RankError(Exception):
    """Holds the traceback of the rank that failed first."""


@contextlib.contextmanager
def forked_ranks(module, *, on_gpu=False):
    """Yields `run(name, *arguments, ranks=1, **options)`, which lists each rank's result of `module.name`."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as warm:

        def run(name, *arguments, ranks=1, **options):
            return warm.submit(_fork, module, name, ranks, on_gpu, arguments, options).result()

        yield run


def _fork(module, name, ranks, on_gpu, arguments, options):
    os.environ.update(_ENVIRONMENT, **{} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    function = getattr(importlib.import_module(module), name)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        context = multiprocessing.get_context("spawn" if on_gpu else "fork")  # CUDA doesn't survive a fork
        processes = [
            context.Process(target=_rank, args=(folder, rank, ranks, function, arguments, options))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _SECONDS
        while None in (codes := [process.exitcode for process in processes]) and time.monotonic() < deadline:
            if any(codes):
                break
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        if errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
            raise RankError(errors[0].read_text())
        assert codes == [0] * ranks, f"The ranks hung or died: {codes}"
        _import_all((folder / "modules").read_text().split())
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]


def _import_all(names):
    """What a rank imported on its way, the next ones needn't."""
    for name in [name for name in names if name not in sys.modules]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _rank(folder, rank, ranks, function, arguments, options):
    import torch
    import torch.distributed as dist

    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update((name, str(number)) for name, number in numbers.items())
    timeout = datetime.timedelta(seconds=_SECONDS)
    faulthandler.dump_traceback_later(_SECONDS - 1)  # shows where a rank hangs
    try:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=ranks, rank=rank)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments, **options)))
        if rank == 0:
            (folder / "modules").write_text(" ".join(sys.modules))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        raise SystemExit(1) from None
