"""Megatron-Bridge's own `pretrain()` and steps on our dataset config, with only the GPU stood in for."""

import pytest
from forked_ranks import RankError
from records import OTHER_TEMPLATE, assert_each_token_has_its_loss_alone, keys_in, mean_loss, rows_by_step
from training_data import keys_of

DECENTRALIZED = {"use_decentralized_pg": True, "use_gloo_process_groups": False}
PIPELINE = {"pipeline_model_parallel_size": 2}


@pytest.mark.parametrize(
    ("step", "ranks", "micro_batch", "sections"),
    [
        ("gpt_step", 2, 2, {}),
        ("gpt_step", 4, 1, {"model": {"pipeline_model_parallel_size": 4}}),
        (
            "gpt_step",
            2,
            1,
            {"model": {"tensor_model_parallel_size": 2}, "dist": DECENTRALIZED},
        ),
        ("vlm_step", 2, 2, {"model": {**PIPELINE, "variable_seq_lengths": True}}),
        ("qwen3_vl_step", 2, 2, {}),
    ],
    ids=["gpt", "gpt with middle stages", "gpt without parallel_state", "vlm", "qwen3_vl"],
)
def test_tokens_have_their_losses_alone_and_validation_is_exact(
    run, alone, step, ranks, micro_batch, sections
):
    records = run(
        "pretrain",
        step,
        ranks=ranks,
        dataset={"path": "with_val"},
        train={"micro_batch_size": micro_batch},
        validation={"eval_iters": 7},
        **sections,
    )
    assert_each_token_has_its_loss_alone(records, alone)
    assert records[-1].evaluation_losses == [mean_loss(alone, keys_of("with_val"))]
    is_packed = max(len(keys) for keys, _ in records[-1].training) > micro_batch
    assert is_packed == (step != "qwen3_vl_step")


@pytest.mark.parametrize("step", ["gpt_step", "vlm_step", "qwen3_vl_step"])
def test_the_model_gets_its_images_and_its_routers_see_the_padding(run, step):
    dataset = {"path": "chats" if step == "gpt_step" else "pictures", "processor": "processor"}
    (record,) = run("pretrain", step, dataset=dataset, train={"micro_batch_size": 2})
    assert all(note["patches"] == 4 * note["image tokens"] for note in record.inputs)
    assert any(note["patches"] for note in record.inputs) == (step != "gpt_step")
    assert any(note["padding"] for note in record.inputs)
    assert not any(note["routed padding"] or note["unrouted tokens"] for note in record.inputs)


def test_a_run_saved_on_two_ranks_resumes_on_one_and_notices_other_data(run, tmp_path):
    settings = {"optimizer": {"lr": 1e-2}, "train": {"train_iters": 6}}
    undisturbed = run("pretrain", "vlm_step", **settings)
    stopping = {**settings, "train": {"train_iters": 6, "exit_interval": 3}}
    saved = run(
        "pretrain", "vlm_step", ranks=2, checkpoint={"save": str(tmp_path), "save_interval": 3}, **stopping
    )
    resuming = {**settings, "checkpoint": {"load": str(tmp_path)}}
    resumed = run("pretrain", "vlm_step", **resuming)
    assert rows_by_step(saved, 2) + rows_by_step(resumed, 4) == rows_by_step(undisturbed, 4)
    assert saved[0].step_losses + resumed[0].step_losses == pytest.approx(
        undisturbed[0].step_losses, rel=1e-3
    )

    with pytest.raises(RankError, match=r"UserError.*dataset\.new_data=True"):
        run("pretrain", "vlm_step", dataset={"path": "more"}, **resuming)
    (fresh,) = run("pretrain", "vlm_step", dataset={"path": "more"})
    (changed,) = run("pretrain", "vlm_step", dataset={"path": "more", "new_data": True}, **resuming)
    without_record = {"path": "more", "new_data": True, "dataloader_load": ""}
    (unrecorded,) = run("pretrain", "vlm_step", dataset=without_record, **resuming)
    assert keys_in(changed.training) == keys_in(unrecorded.training) == keys_in(fresh.training)


def test_the_tokenizer_sections_chat_template_is_used(run, tmp_path):
    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    tokenizer = {"chat_template_path": str(tmp_path / "other.jinja")}
    (record,) = run("pretrain", "gpt_step", tokenizer=tokenizer, train={"train_iters": 1})
    assert record.inputs[0]["text"].startswith("<|im_start|>user says\n")


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (
            "gpt_step",
            {"dataset": {"path": "pictures", "processor": "processor"}},
            "has media, but this training",
        ),
        ("qwen3_vl_step", {"dataset": {"pack": True}}, "qwen3_vl_step takes no packed batches"),
        (
            "vlm_step",
            {"dataset": {"step": "gpt_step"}},
            "dataset.step is 'gpt_step', but the run uses vlm_step",
        ),
        ("vlm_step", {"is_wrapped": True}, "name that one in dataset.step"),
        (
            "vlm_step",
            {
                "dataset": {"dataloader_type": "cyclic", "dataset_kwargs": {}},
                "model": {"calculate_per_token_loss": False},
                "late": {"overlap_moe_expert_parallel_comm": True},
            },
            "dataloader_type.*return_padding_mask.*calculate_per_token_loss=True.*overlap_moe_expert",
        ),
        (
            "vlm_step",
            {"model": PIPELINE, "train": {"micro_batch_size": 2}, "ranks": 2},
            "variable_seq_lengths",
        ),
    ],
)
def test_what_would_mistrain_is_refused(run, step, options, message):
    with pytest.raises(RankError, match=f"(?s)UserError.*{message}"):
        run("pretrain", step, **options)


@pytest.mark.parametrize("step", ["gpt_step", "vlm_step"])
def test_a_step_refuses_the_megatron_layout(run, step):
    with pytest.raises(RankError, match='got a batch with layout="megatron"'):
        run("step_on_a_megatron_batch", step)
