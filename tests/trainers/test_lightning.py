"""Lightning's own `Trainer` on `EnergonDataModule`, on one process and on two."""

import collections

import pytest
from training_data import keys_of

CLIPS = [f"{number:06}" for number in range(13)]


def keys_in(notes, epoch=None):
    return sorted(key for in_epoch, keys, _ in notes for key in keys if epoch in (None, in_epoch))


def test_a_resumed_run_of_steps_sees_the_same_batches(run):
    options = {"max_steps": 16, "limit_val_batches": 0}
    (whole,) = run("fit", "clips", save="steps", loader={"num_workers": 2}, **options)
    assert all(len(keys) == 2 for _, keys, _ in whole["train"])
    steps = (3, 7, 9)
    (resumed,) = run("fit_from_each", "clips", [f"steps/step={step}.ckpt" for step in steps], **options)
    assert [notes["train"] for notes in resumed] == [whole["train"][step:] for step in steps]


def test_validation_and_test_passes_are_whole_after_a_sanity_check(run):
    first, second = run("fit", "clips", max_epochs=1, test=True, ranks=2)
    assert len(first["sanity"]) == 2 and len(first["val"]) == len(second["val"])
    assert keys_in(first["val"] + second["val"]) == keys_in(first["test"] + second["test"]) == CLIPS
    assert not set(keys_in(first["train"][:3])) & set(keys_in(second["train"][:3]))


def test_packed_epochs_are_true_and_resume_from_anywhere(run):
    (seq_length,) = run("uneven_seq_length", 4, packing_buffer_size=7)
    options = {"max_epochs": 4, "seq_length": seq_length, "loader": {"packing_buffer_size": 7}}
    (whole,) = run("fit", "chats", save="epochs", **options)
    assert [keys_in(whole["train"], epoch) for epoch in range(4)] == [keys_of("chats")] * 4
    lengths = list(collections.Counter(epoch for epoch, _, _ in whole["train"]).values())
    ends = [sum(lengths[: epoch + 1]) for epoch in range(3)]
    starts = {f"epochs/step={step}.ckpt": step for step in (3, *ends, ends[0] + 1, ends[1] - 1)}
    starts |= {f"epochs/epoch={epoch}.ckpt": step for epoch, step in enumerate(ends)}
    (resumed,) = run("fit_from_each", "chats", list(starts), **options)
    for (checkpoint, step), notes in zip(starts.items(), resumed, strict=True):
        assert notes["train"] == whole["train"][step:], checkpoint
    some = ["epochs/step=3.ckpt", "epochs/epoch=1.ckpt", f"epochs/step={ends[1] - 1}.ckpt"]
    (resumed,) = run("fit_from_each", "chats", some, module={"asks_for_steps": True}, **options)
    assert [notes["train"] for notes in resumed] == [whole["train"][starts[name] :] for name in some]


@pytest.mark.parametrize("dataset", ["chats", "with_val"])
def test_a_run_that_was_stopped_inside_an_epoch_goes_on_with_that_epoch(run, dataset):
    (before,) = run("fit", dataset, save=f"stopped_{dataset}", max_epochs=2, module={"stop_at": 3})
    (after,) = run("fit", dataset, resume=f"stopped_{dataset}/epoch=0.ckpt", max_epochs=2)
    notes = before["train"] + after["train"]
    assert len(before["train"]) == 3 and keys_in(notes, 0) == keys_in(notes, 1) == keys_of(dataset)


def test_a_data_module_that_was_used_before_gives_a_new_run_whole_epochs(run):
    first, second = run("fit_after_other_use")[0]
    assert keys_in(first["train"]) == keys_in(second["train"]) == keys_of("chats")


def test_the_documented_losses_are_means_over_tokens(run):
    (ours, by_hand), (val_loss, loss_by_hand) = run("one_step_and_by_hand", ranks=2)[0]
    assert abs(ours - by_hand).max() < 1e-5 and val_loss == pytest.approx(loss_by_hand, rel=1e-4)


def test_a_packed_run_saved_on_two_processes_finishes_its_epochs_on_one(run):
    first, second = run("fit", "with_val", save="two", max_epochs=2, accumulate_grad_batches=2, ranks=2)
    (resumed,) = run("fit", "with_val", resume="two/step=1.ckpt", max_epochs=2, accumulate_grad_batches=2)
    notes = first["train"][:2] + second["train"][:2] + resumed["train"]
    assert keys_in(notes, 0) == keys_in(notes, 1) == keys_of("with_val")
    assert keys_in(resumed["val"], 0) == keys_in(resumed["val"], 1) == keys_of("with_val")
