"""The dataset provider for a Megatron-LM `pretrain` script, run with `--dataloader-type external`.

    provider = lambda sample_counts: datasets_provider(get_args())
    provider.is_distributed = True
    pretrain(provider, model_provider, ModelType.encoder_or_decoder, forward_step)

For exact resuming, the script also adds a `--dataloader-save DIR` argument, where Megatron-LM then saves.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from energon_chatml import ChatMLTaskEncoder, build_data_loader
from energon_chatml.loading.plan import EmptySplitError


class Batches:
    """An endless iterator. Megatron-LM calls `save_state` at each checkpoint."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def save_state(self) -> dict[str, Any]:
        return self._loader.save_state_rank()


def datasets_provider(args: Any) -> tuple[Batches, Batches | None, None]:
    """`args` are Megatron-LM's. The rank comes from its data-parallel group."""
    encoder = ChatMLTaskEncoder(
        args.tokenizer_model,
        seq_length=args.seq_length,
        pad_multiple=2 * args.context_parallel_size * args.tensor_model_parallel_size,
    )
    settings = {
        "batch_size": args.micro_batch_size,
        "pack": True,
        "num_workers": args.num_workers,
        "seed": args.seed,
    }
    train = build_data_loader(args.data_path[0], encoder, **settings)
    if args.iteration:
        train.restore_state_rank(_saved_state(args, train.worker_config.rank))
    try:
        return (
            Batches(train),
            Batches(build_data_loader(args.data_path[0], encoder, split="val", **settings)),
            None,
        )
    except EmptySplitError:
        return Batches(train), None, None


def _saved_state(args: Any, rank: int) -> dict[str, Any]:
    folder = Path(getattr(args, "dataloader_save", None) or ".", f"iter_{args.iteration:07}")
    for path in folder.glob(f"mp_rank_*/train_dataloader_dprank{rank:03}.pt"):
        return torch.load(path, weights_only=True)["dataloader_state_dict"]
    raise FileNotFoundError(
        f"{folder} has no loader state for rank {rank}. Pass the run's --dataloader-save."
    )
