"""Megatron-LM's own `pretrain()` on our provider, with only the GPU stood in for."""

import collections
import os
import shlex

import pytest
from forked_ranks import RankError
from records import OTHER_TEMPLATE, assert_each_token_has_its_loss_alone, keys_in, mean_loss, rows_by_step
from training_data import keys_of

CHATS = "--data-path chats --global-batch-size 4"
VALIDATED = "--train-data-path chats --valid-data-path held_out --global-batch-size 4"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--micro-batch-size 2 --eval-micro-batch-size 3 --eval-global-batch-size 6 --num-workers 1", 2),
        (f"{TP} --micro-batch-size 2 --eval-micro-batch-size 1 --eval-global-batch-size 3", 2),
        (f"{PP} --eval-micro-batch-size 2", 2),
        (f"{PP} --num-layers-per-virtual-pipeline-stage 1", 2),
    ],
    ids=["dp", "tp", "pp", "virtual pp"],
)
def test_packed_tokens_have_their_losses_alone_and_validation_is_exact(run, alone, flags, ranks):
    records = run("pretrain", f"{VALIDATED} --full-validation --eval-interval 2 {flags}", ranks=ranks)
    assert_each_token_has_its_loss_alone(records, alone)
    assert min(len(keys) for record in records for keys, _ in record.training) > 1
    assert records[-1].evaluation_losses == [mean_loss(alone, keys_of("held_out"))] * 2
    evaluated = [key for record in records for key in keys_in(record.evaluation)]
    assert sorted(evaluated) == sorted(keys_of("held_out") * 2)


@pytest.fixture(scope="module")
def undisturbed(run):
    return run("pretrain", f"{CHATS} --lr 1e-2 --train-iters 6")


@pytest.fixture(scope="module")
def saved_on_two(run):
    flags = f"{CHATS} --lr 1e-2 --train-iters 6 --save saved --save-interval 3 --exit-interval 3"
    return run("pretrain", flags, ranks=2)


def test_one_and_two_data_parallel_ranks_agree(undisturbed, saved_on_two, alone):
    assert saved_on_two[0].step_losses == pytest.approx(undisturbed[0].step_losses[:3], rel=1e-4)
    assert rows_by_step(saved_on_two, 2) == rows_by_step(undisturbed, 4)[:3]
    assert undisturbed[0].step_losses[0] == mean_loss(alone, keys_in(undisturbed[0].training[:4]))
    assert undisturbed[0].step_losses[-1] < 0.8 * undisturbed[0].step_losses[0]


def test_a_run_saved_on_two_ranks_resumes_on_one(run, undisturbed, saved_on_two):
    resumed = run("pretrain", f"{CHATS} --lr 1e-2 --train-iters 6 --load saved")
    assert rows_by_step(resumed, 4) == rows_by_step(undisturbed, 4)[3:]
    assert resumed[0].step_losses == pytest.approx(undisturbed[0].step_losses[3:], rel=1e-3)


def test_changed_data_is_noticed_and_may_start_from_its_beginning(run, saved_on_two):
    flags = "--data-path more --global-batch-size 4 --lr 1e-2 --train-iters 6"
    with pytest.raises(RankError, match=r"UserError.*--chatml-new-data"):
        run("pretrain", f"{flags} --load saved")
    saving = "--save changed --save-interval 4 --exit-interval 4"
    changed = run("pretrain", f"{flags} --load saved --chatml-new-data {saving}")
    resumed = run("pretrain", f"{flags} --load changed")
    assert rows_by_step(changed, 4) + rows_by_step(resumed, 4) == rows_by_step(run("pretrain", flags), 4)[:3]


def test_a_batch_size_that_ramps_up_takes_the_same_rows(run, undisturbed):
    flags = "--data-path chats --step-batch-size-schedule '0:2 512:4' --train-iters 4"
    records = run("pretrain", flags, ranks=2)
    rows, expected = rows_by_step(records, 1), rows_by_step(undisturbed, 4)
    assert len(records[0].step_losses) == 4
    assert [sorted(rows[number] + rows[number + 1]) for number in (0, 2, 4)] == expected[:3]


def test_weights_count_tokens_and_an_unweighted_list_has_each_sample_once(run):
    tokens = {key: len(ids) for key, (ids, _) in run("tokenized_chats")[0].items()}
    weighted = keys_in(run("pretrain", "--data-path 3 chats 1 more --global-batch-size 16")[0].training)
    share = sum(tokens[key] for key in weighted if key in keys_of("chats")) / sum(map(tokens.get, weighted))
    assert share == pytest.approx(0.75, abs=0.05)
    listed = keys_in(run("pretrain", "--data-path chats with_val --global-batch-size 6")[0].training)
    assert len(set(listed)) == 83 and max(collections.Counter(listed).values()) <= 2


def test_a_small_val_split_counts_once_and_a_large_one_is_gone_through(run, alone):
    (record,) = run("pretrain", "--data-path with_val --global-batch-size 4 --eval-iters 5")
    assert record.evaluation_losses == [mean_loss(alone, keys_of("with_val"))]
    (record,) = run("pretrain", f"{VALIDATED} --eval-global-batch-size 1 --eval-iters 1 --eval-interval 1")
    assert record.evaluation_losses == [mean_loss(alone, keys) for keys, _ in record.evaluation]
    assert len({*keys_in(record.evaluation[:3])}) == len(keys_in(record.evaluation[:3]))


def test_several_validation_sets_are_reported_apart(run, alone):
    flags = "--train-data-path chats --valid-data-path held_out with_val --global-batch-size 4"
    records = run("pretrain", f"{flags} --full-validation --multiple-validation-sets", ranks=2)
    assert records[0].evaluation_losses == [
        mean_loss(alone, keys_of(name)) for name in ("held_out", "with_val")
    ]


def test_without_a_val_split_and_with_only_the_flags_that_cannot_be_mended_it_trains(run, alone):
    flags = f"{CHATS} {TP} --eval-iters 2 --eval-interval 1 --sft --calculate-per-token-loss"
    if "MEGATRON_LM" not in os.environ:  # 0.21 asks for this itself, where earlier releases would hang
        flags += " --no-create-attention-mask-in-dataloader"
    records = run("pretrain", flags, with_our_arguments=False, ranks=2)
    assert_each_token_has_its_loss_alone(records, alone)
    assert len(records[0].step_losses) == 3 and not records[0].evaluation_losses


def test_a_vision_processor_trains_on_text_and_refuses_media(run, alone):
    flags = f"{TP} --global-batch-size 2 --chatml-processor processor"
    assert_each_token_has_its_loss_alone(run("pretrain", f"{flags} --data-path chats", ranks=2), alone)
    with pytest.raises(RankError, match=r"UserError.*shard-0\.tar.*has media, but this training step"):
        run("pretrain", f"{flags} --data-path pictures", ranks=2)


def test_settings_that_would_hang_or_mistrain_are_refused_together(run):
    with pytest.raises(
        RankError, match=r"Add --sft.*\n.*--calculate-per-token-loss.*\n.*--micro-batch-size 1"
    ):
        run("pretrain", f"{CHATS} {PP} --micro-batch-size 2", with_our_arguments=False, ranks=2)
    with pytest.raises(RankError, match="encoder_options has seq_length, which the trainer's own settings"):
        run("pretrain", CHATS + """ --chatml-encoder-options '{"seq_length": 64}'""")


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        (
            "",
            {
                "overlap_moe_expert_parallel_comm": True,
                "use_varlen_dataset": True,
                "hybrid_context_parallel": True,
            },
            "Remove --overlap-moe-expert-parallel-comm.*packed already",
        ),
        ("", {"padded_vocab_size": 100}, "the model's vocabulary has only 100"),
        ("--tokenizer-special-tokens '<new>'", {}, r"adds the special tokens \['<new>'\]"),
        (
            "--context-parallel-size 2 --eval-iters 1",
            {"release": "0.20.0", "ranks": 2},
            "reports a validation loss that is too low",
        ),
    ],
    ids=["own packing", "vocabulary", "special tokens", "old validation"],
)
def test_other_settings_that_would_mistrain_are_refused(run, flags, options, message):
    with pytest.raises(RankError, match=f"(?s)UserError.*{message}"):
        run("first_row", f"{CHATS} {flags}", **options)


def test_megatrons_chat_template_is_used(run):
    (text,) = run("first_row", f"{CHATS} --chat-template {shlex.quote(OTHER_TEMPLATE)}")
    assert text.startswith("<|im_start|>user says\n")


@pytest.mark.skipif("MEGATRON_LM" in os.environ, reason="it never uses a checkout's script")
def test_the_step_of_the_gpu_tests_gives_packed_tokens_their_losses_alone(run):
    (notes,) = run("packed_against_alone")
    assert len(notes) == 6 and all(deviation < 1e-4 for _, deviation in notes)


def test_the_context_parallel_split_loses_no_trained_token(run):
    chats = run("tokenized_chats")[0]
    first, second = run("context_parallel_shares", f"{CHATS} --context-parallel-size 2", ranks=2)
    assert len(first) == 6
    for (keys, pairs), (other_keys, other_pairs) in zip(first, second, strict=True):
        expected = [
            [position - 1, ids[position]]
            for ids, trained in map(chats.get, keys)
            for position in range(len(ids) - trained, len(ids))
        ]
        assert keys == other_keys and sorted(pairs + other_pairs) == sorted(expected)
