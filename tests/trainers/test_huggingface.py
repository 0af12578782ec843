"""transformers' own `Trainer` under `EnergonTrainer`, on one process and on two."""

import numpy as np
import pytest
import transformers
from forked_ranks import RankError
from packaging.version import Version
from training_data import keys_of


def rows_by_step(results):
    """Each step's rows over all processes, without the fillers."""
    return [sorted(keys for one in results for keys in one.steps[step] if keys) for step in results[0].steps]


def keys_in(steps):
    return sorted(key for rows in steps for keys in rows for key in keys)


def logged(result, name):
    return [entry[name] for entry in result.log if name in entry]


@pytest.fixture(scope="module")
def by_hand(run):
    return run("train_by_hand", "qwen_vl")[0]


def step_on_pictures(run, batch, accumulated, trainer=(), **options):
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulated}
    return run(
        "train", "qwen_vl", trainer={"train_dataset": "pictures", **dict(trainer)}, **sizes, **options
    )[0]


def assert_same_step(result, by_hand):
    assert logged(result, "loss") == [pytest.approx(by_hand.loss, rel=1e-4)]
    update = np.abs(by_hand.weights - by_hand.before).max()
    assert update > 1e-3 and np.abs(result.weights - by_hand.weights).max() < 1e-3 * update


@pytest.mark.parametrize(
    ("batch", "accumulated", "trainer"),
    [(24, 1, {"pack": False}), (5, 5, {"pack": False}), (1, 24, {"encoder_options": {"pixels": "uint8"}})],
)
def test_accumulation_gives_the_update_of_one_large_batch(run, by_hand, batch, accumulated, trainer):
    assert_same_step(step_on_pictures(run, batch, accumulated, trainer), by_hand)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_checkpointing": True},
        {"ddp_find_unused_parameters": False},
        pytest.param(
            {"is_sharded": True},
            marks=pytest.mark.skipif(
                Version(transformers.__version__) < Version("5.27"), reason="it can't shard while loading"
            ),
        ),
    ],
    ids=["checkpointing", "no search for unused parameters", "fsdp"],
)
def test_two_processes_give_that_update_though_some_batches_have_no_image(run, by_hand, options):
    assert_same_step(step_on_pictures(run, 1, 12, ranks=2, **options), by_hand)


def test_smoothed_labels_are_shifted_for_a_vision_model_too(run):
    result = step_on_pictures(run, 2, 12, label_smoothing_factor=0.1)
    assert_same_step(result, run("train_by_hand", "qwen_vl", label_smoothing=0.1)[0])


def test_a_model_that_ignores_the_token_count_trains_alike_and_gets_no_nan_from_fillers(run):
    (whole,) = run("train", "qwen2_audio", per_device_train_batch_size=60, trainer={"pack": False})
    (parts,) = run("train", "qwen2_audio", gradient_accumulation_steps=64, logging_nan_inf_filter=False)
    assert [] in parts.steps[0]
    assert logged(parts, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-4)
    assert np.abs(parts.weights - whole.weights).max() < 1e-5


@pytest.fixture(scope="module")
def undisturbed(run):
    return run("train", "llama", num_train_epochs=2, gradient_accumulation_steps=4, dataloader_num_workers=1)


def test_packed_epochs_are_exact(run, undisturbed):
    steps, epochs = rows_by_step(undisturbed), logged(undisturbed[0], "epoch")
    first = epochs.index(1) + 1
    assert keys_in(steps[:first]) == keys_in(steps[first:]) == keys_of("chats")
    assert steps[:first] != steps[first:] and epochs[-1] == 2 and undisturbed[0].planned_steps == len(steps)
    half = rows_by_step(run("train", "llama", num_train_epochs=1.5, gradient_accumulation_steps=4))
    assert half == steps[: len(half)] and abs(len(half) - 0.75 * len(steps)) <= 1
    longer = rows_by_step(run("train", "llama", max_steps=len(steps) + 2, gradient_accumulation_steps=4))
    assert longer[:-2] == steps


def test_a_run_saved_on_two_processes_resumes_on_one(run, undisturbed):
    saving = {"output_dir": "two", "save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2}
    steps = rows_by_step(undisturbed)
    assert rows_by_step(run("train", "llama", gradient_accumulation_steps=2, ranks=2, **saving)) == steps
    epoch_end = logged(undisturbed[0], "epoch").index(1) + 1
    for step in (2, epoch_end, epoch_end + 1, len(steps)):
        resumed = run(
            "train",
            "llama",
            resume=f"two/checkpoint-{step}",
            num_train_epochs=2,
            gradient_accumulation_steps=4,
        )
        assert rows_by_step(resumed) == steps[step:]
        assert np.abs(resumed[0].weights - undisturbed[0].weights).max() < 1e-4

    smaller = run(
        "train", "llama", resume="two/checkpoint-2", num_train_epochs=2, gradient_accumulation_steps=3
    )
    assert keys_in(steps[:2] + rows_by_step(smaller)) == sorted(keys_of("chats") * 2)
    with pytest.raises(RankError, match="content of the dataset"):
        run("train", "llama", resume="two/checkpoint-2", trainer={"train_dataset": "more"})
    other = {"trainer": {"train_dataset": "more"}, "ignore_data_skip": True}
    assert keys_in(rows_by_step(run("train", "llama", resume="two/checkpoint-2", **other))) == keys_of("more")


def test_a_checkpoint_made_on_preemption_repeats_no_step_and_keeps_the_arguments(run, undisturbed):
    options = {"output_dir": "preempted", "num_train_epochs": 2, "gradient_accumulation_steps": 4}
    before = rows_by_step(run("train", "llama", preempted_at=2, **options))
    after = rows_by_step(run("train", "llama", resume=True, **options))
    assert len(before) == 2 and before + after == rows_by_step(undisturbed)
    assert not run("saved_arguments", "preempted/checkpoint-2")[0]["ignore_data_skip"]


@pytest.mark.parametrize(("pack", "by_batch"), [(True, True), (False, False)])
def test_the_evaluation_loss_is_the_mean_over_tokens_and_metrics_see_each_once(run, pack, by_batch):
    from huggingface_ranks import CountLabelsByBatch, count_labels

    metrics = CountLabelsByBatch() if by_batch else count_labels
    options = {"train_dataset": "with_val", "pack": pack, "compute_metrics": metrics}
    evaluating = {"eval_strategy": "epoch", "batch_eval_metrics": by_batch, "include_for_metrics": ["inputs"]}
    result = run(
        "train", "llama", trainer=options, learning_rate=0, num_train_epochs=2, ranks=2, **evaluating
    )[0]
    loss, tokens = run("mean_loss_by_hand", "llama", keys_of("with_val"))[0]
    assert logged(result, "eval_loss") == [pytest.approx(loss, rel=1e-5)] * 2
    assert logged(result, "eval_labels") == [tokens] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_strategy": "steps", "eval_steps": 1000}, "EmptySplitError"),
        ({"trainer": {"data_collator": print}}, "Remove data_collator"),
        ({"trainer": {"encoder_options": {"task": "preference"}}}, "would also learn the rejected answers"),
        ({"trainer": {"loader_options": {"seed": 1}}}, "loader_options has seed"),
        (
            {
                "train_sampling_strategy": "sequential",
                "dataloader_drop_last": True,
                "accelerator_config": {"split_batches": True},
                "include_for_metrics": ["loss"],
            },
            "(?s)train_sampling_strategy.*dataloader_drop_last.*split_batches.*include_for_metrics",
        ),
    ],
)
def test_what_would_be_ignored_or_fail_later_stops_the_run_before_its_first_step(run, options, message):
    with pytest.raises(RankError, match=message):
        run("train", "llama", **options)


def test_each_model_that_model_init_builds_is_tried(run):
    with pytest.raises(RankError, match="doesn't keep packed samples apart"):
        run("train_two_models", "llama", "bloom")


def test_a_hybrid_is_refused_packed_and_trains_unpacked(run):
    with pytest.raises(
        RankError, match=r"UserError: This model doesn't keep packed samples apart.*pack=False"
    ):
        run("train", "lfm2")
    (result,) = run("train", "lfm2", trainer={"pack": False}, per_device_train_batch_size=60)
    assert logged(result, "loss") == [
        pytest.approx(run("mean_loss_by_hand", "lfm2", keys_of("chats"))[0][0], 1e-4)
    ]


def test_a_plain_accelerate_loop_resumes_on_another_number_of_processes(run):
    results = run("accelerate_loop", save_after=3, ranks=2) + run("accelerate_loop", load=True, ranks=3)
    assert sorted(key for keys, _ in results for key in keys) == keys_of("chats")
    assert all(is_finite for _, is_finite in results)
