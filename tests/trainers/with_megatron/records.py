"""What the tests of both Megatron trainers share, mostly questions about the ranks' records."""

import pytest

#: Unlike the tokenizer's own, it has a word after each role.
OTHER_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} says\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant says\n{% endif %}"
)


def keys_in(batches):
    return [key for keys, _ in batches for key in keys]


def rows_by_step(records, batches_in_step):
    """For each step, its micro-batches' keys over all ranks, in an order that dealing doesn't change."""
    ranks = [[keys for keys, _ in record.training] for record in records if record.training]
    return [
        sorted(keys for rank in ranks for keys in rank[start : start + batches_in_step])
        for start in range(0, len(ranks[0]), batches_in_step)
    ]


def mean_loss(alone, keys):
    losses = [loss for key in keys for loss in alone[key]]
    return pytest.approx(sum(losses) / len(losses), rel=1e-5)


def assert_each_token_has_its_loss_alone(records, alone):
    batches = [batch for record in records for batch in (*record.training, *record.evaluation)]
    assert batches
    for keys, losses in batches:
        assert losses == pytest.approx([loss for key in keys for loss in alone[key]], abs=1e-4)
