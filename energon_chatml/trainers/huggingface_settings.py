"""The settings of Hugging Face's `Trainer` that `EnergonTrainer` refuses, and those that media need."""

from transformers import Trainer

from .options import refuse


def check_settings(trainer: Trainer, *, has_collator: bool) -> None:
    args = trainer.args
    shares_rows = args.n_gpu > 1 or trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    refuse(
        {
            "Start one process for each GPU with torchrun or accelerate, and use neither tensor nor context "
            "parallelism. EnergonTrainer gives each GPU whole rows of its own.": shares_rows,
            "Remove data_collator. EnergonTrainer makes whole batches.": has_collator,
            'Remove train_sampling_strategy="sequential". Every epoch is shuffled. To train in order, use '
            "`build_data_loader` with one_pass=True.": args.train_sampling_strategy == "sequential",
            "Remove dataloader_drop_last. An epoch has every sample, and its last step is filled with empty "
            "rows.": args.dataloader_drop_last,
            "Remove split_batches from accelerator_config. The batch sizes count the rows of one process.": (
                args.accelerator_config.split_batches
            ),
            'Remove "loss" from include_for_metrics. Trainer would give each batch\'s mean, and 0 for a '
            "filler, in place of each sample's loss.": "loss" in args.include_for_metrics,
        }
    )


def needs_dummy_image(trainer: Trainer) -> bool:
    """Whether a process whose batch has no image would leave the others waiting for its vision tower.

    The answer doesn't depend on the number of processes, because the dummy takes room from the rows, and a
    run must be able to resume on another number.
    """
    is_sharded = (
        trainer.is_fsdp_enabled
        or trainer.is_deepspeed_enabled
        or getattr(trainer.model, "is_distributed_loading_by_transformers", False)
    )
    must_use_every_parameter = is_sharded or trainer.args.ddp_find_unused_parameters is False
    return must_use_every_parameter and hasattr(trainer.processing_class, "image_processor")


def allow_unused_towers(trainer: Trainer) -> None:
    """Make DDP expect batches that leave a media tower unused, as a filler or a batch of text does.

    Trainer turns that off under gradient checkpointing. DDP then leaves such a step's gradients unaveraged.
    """
    if trainer.args.ddp_find_unused_parameters is None:
        trainer.accelerator.ddp_handler.find_unused_parameters = True
