"""Judged answers, against TRL's trainers and Megatron-Bridge's DPO step."""

import contextlib
import copy
import pickle
import sys
import types

import datasets
import pytest
import torch
from bridge import import_bridge
from chat_models import family_tokenizer
from encoded import packed, padded, sequences, stored, trained_texts, turns
from family_processors import small_processor
from shards import jpeg, messages, opened, write_dataset
from tiny_models import tiny_language_model, tiny_qwen_vl
from torch.nn.functional import logsigmoid

from energon_chatml import ChatMLTaskEncoder, Conversation, Layout, Turn, build_data_loader
from energon_chatml.conversation import Media
from energon_chatml.encoders.chat.layouts import HuggingFaceLayout
from energon_chatml.encoders.chat.layouts.rows import as_batch
from energon_chatml.errors import UserError
from energon_chatml.media.images import Picture
from energon_chatml.preferences import add_reference_scores, answer_keys, answer_logps, mismatched

BETA = 0.1
PROMPTS = [("Name a fruit.",), ("Hi", "Hello", "What now, then?"), ("Count to three " * 5,), ("Why?",)]
ANSWERS = [("Plum.", "A brick, of course."), ("Tea " * 30, "No."), ("1, 2, 3", "1, 2, 4"), ("Because", "So")]
IMAGES = [jpeg(90 + 40 * n, 130 - 20 * n, n) for n in range(4)]


def pair(prompt, chosen, rejected, **fields):
    return Conversation(turns(*prompt, chosen), rejected=[Turn("assistant", [rejected])], **fields)


def our_samples(task, with_images):
    samples = []
    for n, (prompt, (good, bad)) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        prompt = ([Media.IMAGE, prompt[0]], *prompt[1:]) if with_images else prompt
        labelled = Conversation(turns(*prompt, good), label=n != 1)
        samples.append(
            stored(pair(prompt, good, bad) if task == "preference" else labelled, IMAGES[n : n + with_images])
        )
    return samples


def trl_rows(task, with_images):
    rows = []
    for n, (prompt, (good, bad)) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        good, bad = ([{"role": "assistant", "content": text}] for text in (good, bad))
        row = (
            {"chosen": good, "rejected": bad}
            if task == "preference"
            else {"completion": good, "label": n != 1}
        )
        rows.append(
            {
                "number": n,
                "prompt": messages(*prompt),
                **row,
                **({"images": [opened(IMAGES[n])]} if with_images else {}),
            }
        )
    return datasets.Dataset.from_list(rows)


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then reports nothing
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def trl_trainer(name, folder, model, processor, rows, **settings):
    import trl

    reference = {"ref_model": settings.pop("reference")} if "reference" in settings else {}
    config = getattr(trl, f"{name}Config")(
        folder, report_to="none", use_cpu=True, bf16=False, gradient_checkpointing=False,
        per_device_train_batch_size=len(rows), **settings,
    )  # fmt: skip
    return getattr(trl, f"{name}Trainer")(
        model=model, args=config, train_dataset=rows, processing_class=copy.deepcopy(processor), **reference
    )


def own_loss(task, model, reference, batch):
    def gain(batch):
        return answer_logps(model(**batch).logits, batch) - answer_logps(reference(**batch).logits, batch)

    if task == "preference":
        chosen, rejected = gain(batch).chunk(2)
        return -logsigmoid(BETA * (chosen - rejected)).mean()
    kl = gain(mismatched(batch)).mean().clamp(min=0)
    assert kl > 0, "or the mismatched answers would go untested"
    return (1 - torch.sigmoid(BETA * torch.where(batch["label"], 1, -1) * (gain(batch) - kl))).mean()


@pytest.mark.parametrize("with_images", [False, True], ids=["text", "images"])
@pytest.mark.parametrize(("task", "name"), [("preference", "DPO"), ("unpaired", "KTO")])
@torch.no_grad()
def test_losses_equal_trls(task, name, with_images, tmp_path):
    processor = small_processor("qwen2_5_vl") if with_images else small_processor("qwen2_5_vl").tokenizer
    processor = copy.deepcopy(processor)
    processor.chat_template = small_processor("qwen2_5_vl").chat_template
    torch.manual_seed(0)
    model, reference = (
        (tiny_qwen_vl if with_images else tiny_language_model)(processor).eval() for _ in "ab"
    )
    reference.lm_head.weight *= 3  # a worse model, so that the KL term is above 0
    length = 1024 if with_images else 120  # the second truncates an answer
    trainer = trl_trainer(
        name,
        tmp_path,
        model,
        processor,
        trl_rows(task, with_images),
        reference=reference,
        beta=BETA,
        max_length=length,
    )
    theirs = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.compute_loss(model, theirs)

    encoder = ChatMLTaskEncoder(processor, seq_length=length, layout="hf", task=task)
    samples = [our_samples(task, with_images)[n] for n in trainer.train_dataset["number"]]  # TRL may shuffle
    unpacked = padded(encoder, *samples)
    for key in theirs.keys() - {"pixel_values"}:
        assert torch.equal(unpacked[key], theirs[key]), key
    assert encoder.counts == ({} if with_images else {"truncated": 1})
    torch.testing.assert_close(trainer.compute_loss(model, unpacked), expected)
    torch.testing.assert_close(own_loss(task, model, reference, unpacked), expected)
    in_one_row = packed(encoder, *samples)
    assert len(in_one_row["input_ids"]) == 1
    torch.testing.assert_close(own_loss(task, model, reference, in_one_row), expected)


@torch.no_grad()
def test_the_reward_loss_equals_trls(tmp_path):
    import transformers

    tokenizer = family_tokenizer("qwen2_5")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    config = tiny_language_model(tokenizer).config
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    model = transformers.LlamaForSequenceClassification(config).eval()
    trainer = trl_trainer("Reward", tmp_path, model, tokenizer, trl_rows("preference", False))
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=1024, layout="hf", task="preference")
    samples = our_samples("preference", False)
    torch.testing.assert_close(trainer.compute_loss(model, padded(encoder, *samples)), expected)
    batch = packed(encoder, *samples)
    chosen, rejected = (
        model.score(model.model(**batch).last_hidden_state).flatten()[batch["answer_end"]].chunk(2)
    )
    torch.testing.assert_close(-logsigmoid(chosen - rejected).mean(), expected)


def write_pairs(folder, count):
    pairs = (pair([f"Question {n}? " * (1 + n % 7)], "Yes. " * (1 + n % 5), f"No {n}.") for n in range(count))
    return write_dataset(folder, [{"json": conversation.to_json()} for conversation in pairs])


@torch.no_grad()
def test_bridges_dpo_step_takes_our_batch(tmp_path, monkeypatch):
    from megatron.core.rerun_state_machine import initialize_rerun_state_machine

    stages = types.SimpleNamespace(pipeline_stage_roles=lambda model: (True, True))  # a single stage
    monkeypatch.setitem(sys.modules, "megatron.bridge.training.utils.pg_utils", stages)
    step = import_bridge("training.dpo_step")
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, **_: tensor)
    initialize_rerun_state_machine()
    tokenizer, path = family_tokenizer("qwen2_5"), write_pairs(tmp_path / "pairs", 7)
    torch.manual_seed(0)
    model, reference = (tiny_language_model(tokenizer).eval() for _ in "ab")

    def batches(layout):
        encoder = ChatMLTaskEncoder(tokenizer, seq_length=256, layout=layout, task="preference")
        return build_data_loader(path, encoder, split="val", batch_size=2, num_workers=0)

    scores, expected = {}, 0
    for batch in batches("hf"):  # scored in one layout, and joined in another
        logps = answer_logps(reference(**batch).logits, batch)
        scores.update(zip(answer_keys(batch), logps.tolist(), strict=True))
        chosen, rejected = (answer_logps(model(**batch).logits, batch) - logps).chunk(2)
        expected += -logsigmoid(BETA * (chosen - rejected)).sum()

    def as_gpt_model(input_ids, position_ids, attention_mask, labels):
        logits = model(input_ids=input_ids, position_ids=position_ids).logits
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")

    class Timer(contextlib.nullcontext):
        def __call__(self, *args, **kwargs):
            return self

        start = stop = __call__

    settings = types.SimpleNamespace(
        dpo=step.DPOLossConfig(reference_policy_kl_penalty=BETA),
        dataset=types.SimpleNamespace(pad_seq_length_to_mult=1),
        rerun_state_machine=types.SimpleNamespace(check_for_nan_in_loss=True, check_for_spiky_loss=False),
    )
    state = types.SimpleNamespace(cfg=settings, timers=Timer(), straggler_timer=Timer())
    for layout in ("megatron", "bridge_gpt"):
        results = []
        for batch in batches(layout):
            assert batch["tokens"].shape == (4, 256)
            output, loss = step.forward_step(state, iter([add_reference_scores(batch, scores)]), as_gpt_model)
            results.append(loss(output))
        assert [int(pairs) for _, pairs, _ in results] == [2, 2, 2, 1]
        torch.testing.assert_close(sum(loss for loss, _, _ in results), expected)
    with pytest.raises(UserError, match="no reference score for the answer"):
        add_reference_scores(batch, {})


@pytest.mark.parametrize("layout", ["megatron", "bridge", "hf"])
@pytest.mark.parametrize("pack", [False, True])
def test_every_pair_comes_once_with_both_answers_in_one_batch(tmp_path, layout, pack):
    tokenizer = family_tokenizer("qwen2_5")
    chosen = HuggingFaceLayout(is_tried=True) if layout == "hf" else layout
    encoder = ChatMLTaskEncoder(tokenizer, seq_length=640, layout=chosen, task="preference", pad_multiple=8)
    loader = build_data_loader(
        write_pairs(tmp_path / "pairs", 41), encoder, batch_size=2, pack=pack, epochs=1, num_workers=1
    )
    answers = {}
    for batch in loader:
        ids = batch["tokens" if layout == "megatron" else "input_ids"]
        keys = answer_keys(batch)
        assert {(pair_id, not label) for pair_id, label in keys if pair_id >= 0} <= set(keys)
        assert batch["completion_mask"].sum() == sum(sample.trained_tokens for sample in batch.samples)
        for number, key in enumerate(keys):
            if batch["loss_multiplier"][number]:
                assert key not in answers
                answers[key] = tokenizer.decode(ids[batch["answer_index"] == number])
    assert len(answers) == 82
    for (pair_id, label), text in answers.items():
        assert ("Yes." in text, "No " in text) == (label, not label)
        assert text.split("assistant\n")[0] == answers[pair_id, not label].split("assistant\n")[0]


def test_a_pair_is_truncated_alike_and_packed_it_fits_one_row():
    encoder = ChatMLTaskEncoder(family_tokenizer("lfm2"), seq_length=128, task="preference", pad_multiple=4)

    def lengths(encoder, *texts):
        items = sequences(encoder, stored(pair(texts[:1], *texts[1:])))
        return [len(one.ids) - 1 for item in items for one in item.sequences]

    packing = encoder.for_rows(packed=True)
    short = lengths(encoder, "Q", "a", "b")[0]
    assert lengths(encoder, "Q", "a " * 200, "b " * 300) == [128, 128]
    assert lengths(packing, "Q", "a " * 200, "b " * 300) == [64, 64]
    assert lengths(packing, "Q", "a", "b " * 300) == [short, 128 - -(-short // 4) * 4]
    assert lengths(encoder, "Q " * 200, "a", "b") == lengths(encoder, "Q", "a " * 200, "a " * 201) == []
    assert encoder.counts == {"truncated": 3, "too_long": 2}
    assert not lengths(encoder.replace(on_overflow="skip"), "Q", "a", "b " * 300)


def test_a_pairs_media_are_decoded_once(monkeypatch):
    encoder = ChatMLTaskEncoder(
        small_processor("qwen2_5_vl"), seq_length=512, task="preference", dummy_image=True
    )
    decoded, decode = [], Picture._decode_jpeg
    monkeypatch.setattr(
        Picture, "_decode_jpeg", lambda *args, **kwargs: decoded.append(1) or decode(*args, **kwargs)
    )
    batch = padded(encoder, our_samples("preference", True)[0])
    assert len(decoded) == 1 and torch.equal(*batch["pixel_values"].chunk(2))
    text_only = pickle.loads(pickle.dumps(padded(encoder, our_samples("preference", False)[0])))
    assert text_only["label"].tolist() == [True, False] and len(text_only["image_grid_thw"]) == 1


def test_what_each_task_takes_and_counts():
    tokenizer = family_tokenizer("qwen2_5")
    samples = [
        stored(pair(["Q", "Earlier", "Q"], "Chosen", "Rejected")),
        stored(Conversation(turns("Q", "Good"), label=True)),
        stored(Conversation(turns("Q", "Bad"), label=False)),
        stored(Conversation(turns("Q", "Unjudged"))),
        stored(Conversation(text="A document")),
    ]

    def taken(task):
        encoder = ChatMLTaskEncoder(tokenizer, seq_length=256, task=task)
        found = [one for item in sequences(encoder, *samples) for one in item.sequences]
        texts = [
            (trained_texts(tokenizer, one.ids, one.trained)[-1].split("<")[0], one.label) for one in found
        ]
        assert task == "sft" or all(len(trained_texts(tokenizer, one.ids, one.trained)) == 1 for one in found)
        return texts, encoder.counts

    imitated = [(text, None) for text in ("Chosen", "Good", "Unjudged", "A document")]
    assert taken("sft") == (imitated, {"rejected_left_out": 1, "labelled_bad": 1})
    both = [("Chosen", True), ("Rejected", False)]
    assert taken("preference") == (both, {"not_a_pair": 4})
    assert taken("unpaired") == ([*both, ("Good", True), ("Bad", False)], {"no_label": 2})
    with pytest.raises(UserError, match="the flat layout has no place for judged answers"):
        ChatMLTaskEncoder(tokenizer, seq_length=256, task="preference", layout="flat")


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "deepseekv3_v5", "gemma4_v8", "qwen3"])
@pytest.mark.parametrize("reasoning", [("Hm.", None), (None, "Hm.")])
def test_a_pair_has_one_prompt_though_only_one_answer_reasons(name, reasoning):
    chat = pair(("Why?",), "Because", "So")
    chat.turns[-1].reasoning, chat.rejected[0].reasoning = reasoning
    encoder = ChatMLTaskEncoder(family_tokenizer(name), seq_length=512, task="preference")
    [item] = sequences(encoder, stored(chat))
    chosen, rejected = (one.ids[~one.trained].tolist() for one in item.sequences)
    assert chosen == rejected
    for one, thought in zip(item.sequences, reasoning, strict=True):
        assert ("Hm." in encoder.tokenizer.decode(one.ids[one.trained])) == bool(thought)


def test_a_judged_answer_with_media_is_counted():
    encoder = ChatMLTaskEncoder(small_processor("qwen2_5_vl"), seq_length=512, task="unpaired", layout="hf")
    chat = [*turns("Click it.", "Clicking."), Turn("tool", [Media.IMAGE]), Turn("assistant", ["Done."])]
    assert not sequences(encoder, stored(Conversation(chat, label=True), IMAGES[:1]))
    assert encoder.counts == {"media_in_answer": 1}


def test_a_layout_of_ones_own_gets_the_fields_of_answers():
    class Plain(Layout):
        name = "plain"

        def batch(self, rows, packed):
            return as_batch(x=rows.inputs)

    encoder = ChatMLTaskEncoder(
        family_tokenizer("qwen2_5"), seq_length=256, task="preference", layout=Plain()
    )
    batch = padded(encoder, stored(pair(("Why?",), "Because", "So")))
    assert batch["completion_mask"].shape == batch["x"].shape and batch["label"].tolist() == [True, False]
