"""Reading a converted dataset through its factory."""

from megatron.energon import WorkerConfig
from megatron.energon.dataset_config import get_dataset_from_config

WORKER = WorkerConfig(rank=0, world_size=1, num_workers=0)


def load(dataset, split="train", **options):
    factory = get_dataset_from_config(
        dataset, split_part=split, training=False, worker_config=WORKER, **options
    )
    return iterate(factory)


def iterate(factory):
    WORKER.worker_activate(0)
    try:
        return list(factory.build())
    finally:
        WORKER.worker_deactivate()
