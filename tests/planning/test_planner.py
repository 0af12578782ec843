"""The planner alone, on made-up lengths."""

import dataclasses

import numpy as np
import pytest
from mixes import MODELS, lognormal, plan_of, records, vision_mix

from energon_chatml.planning.cost import CostModel
from energon_chatml.planning.plan import Plan
from energon_chatml.planning.shuffling import hashed, permuted
from energon_chatml.planning.steps import Steps, StepShape


def pairs(rows):
    return list(zip(rows.members.tolist(), rows.sizes["sample"].tolist(), strict=True))


def as_lists(rows):
    items = pairs(rows)
    return [items[row.start : row.stop] for row in rows.row_ranges()]


def fill(rows, capacity):
    return rows.sizes["width"].sum() / len(rows) / capacity


def assert_laps_are_whole(rows, sizes):
    """No item of a member comes twice before all of them have come once."""
    for member, size in enumerate(sizes):
        samples = rows.sizes["sample"][rows.members == member]
        for start in range(0, len(samples), size):
            lap = samples[start : start + size]
            assert len(np.unique(lap)) == len(lap)


def random_blend(rng):
    capacity = int(rng.choice([64, 500, 4096, 40_000]))
    tables = [
        records(
            lognormal(rng, capacity / rng.choice([2, 5, 40]), rng.choice([0, 0.3, 1.2]), size).clip(
                1, capacity
            )
        )
        for size in rng.choice([1, 2, 3, 17, 200, 3000], rng.integers(1, 5))
    ]
    return tables, capacity if rng.random() < 0.75 else None


@pytest.mark.parametrize("size", [1, 2, 3, 10, 17, 1000, 12_345])
def test_a_permutation_is_one_and_differs_by_key(size):
    orders = [permuted(np.arange(size), np.full(size, size), hashed(np.full(size, key))) for key in range(40)]
    assert all(sorted(order) == list(range(size)) for order in orders)
    assert len({order[0] for order in orders}) >= min(size, 10) - 1
    if size >= 1000:
        assert abs(np.corrcoef(orders[0][1:], orders[0][:-1])[0, 1]) < 0.1


def test_the_order_is_the_one_that_stored_checkpoints_mean():
    tables = [records(np.arange(1, 40) * 7 % 50 + 1), records(np.arange(5, 9))]
    rows = plan_of(*tables, weights=[3, 1], capacity=64, seed=7).rows(4000, 4003)
    assert as_lists(rows) == [
        [(1, 0), (0, 34), (1, 2), (0, 21)],
        [(0, 9), (0, 29), (0, 32)],
        [(0, 38), (0, 4), (0, 28)],
    ]


@pytest.mark.parametrize("seed", range(30))
def test_epochs_are_exact_on_any_shape(seed):
    rng = np.random.default_rng(seed)
    tables, capacity = random_blend(rng)
    repetitions, epochs = rng.choice([1, 1, 2, 1.5], len(tables)).tolist(), int(rng.integers(1, 4))
    plan = plan_of(*tables, repetitions=repetitions, epochs=epochs, capacity=capacity, seed=seed)
    rows = plan.rows(0, plan.row_count)
    assert rows.totals(rows.sizes["width"]).max() <= (capacity or np.inf) and np.diff(rows.bounds).min() > 0
    draws = [int(len(table) * times) for table, times in zip(tables, repetitions, strict=True)]
    assert len(rows.sizes) == epochs * sum(draws)
    for epoch in np.split(np.arange(len(rows.sizes)), epochs):
        for member, (table, times) in enumerate(zip(tables, repetitions, strict=True)):
            seen = np.bincount(
                rows.sizes["sample"][epoch][rows.members[epoch] == member], minlength=len(table)
            )
            assert seen.sum() == draws[member] and int(times) <= seen.min() <= seen.max() <= np.ceil(times)
    assert pairs(Plan(plan.maker).rows(0, len(rows)))[: len(rows.sizes)] == pairs(rows)
    assert rows.bounds[plan.rows_in(1) - 1] < sum(draws) <= rows.bounds[plan.rows_in(1)]

    shape = StepShape(int(np.prod(factors := rng.integers(1, 6, 3))) * 8, int(factors[0]), int(factors[1]))
    steps = Steps(
        plan, shape, MODELS[0], pads_to_longest=not capacity and seed % 2, group_by_cost=seed % 3 == 0
    )
    dealt = []
    for step in range(steps.count()):
        step_rows = steps.rows(step)
        by_rank = steps.batches(step_rows)
        assert [len(batches) for batches in by_rank] == [shape.micro_batches] * shape.world_size
        assert max(len(batch) for batches in by_rank for batch in batches) <= shape.batch_size
        dealt += pairs(step_rows.select(np.concatenate([np.concatenate(batches) for batches in by_rank])))
    assert sorted(dealt) == sorted(pairs(rows)) and not len(steps.rows(steps.count()))


@pytest.mark.parametrize("seed", range(20))
def test_any_weighted_blend_keeps_its_laps_whole_and_can_be_entered_anywhere(seed):
    rng = np.random.default_rng(100 + seed)
    tables, capacity = random_blend(rng)
    blend_by = ("samples", "tokens", "trained_tokens")[seed % 3]
    plan = plan_of(
        *tables, weights=rng.uniform(0.1, 1, len(tables)).tolist(), capacity=capacity, blend_by=blend_by
    )
    rows = plan.rows(0, 1500)
    assert_laps_are_whole(rows, list(map(len, tables)))
    assert rows.totals(rows.sizes["width"]).max() <= (capacity or np.inf)
    assert as_lists(Plan(plan.maker).rows(1400, 1450)) == as_lists(rows)[1400:1450]


@pytest.mark.parametrize("blend_by", ["samples", "tokens", "trained_tokens"])
@pytest.mark.parametrize("capacity", [None, 4096])
def test_weights_hold_over_any_ten_thousand_rows(blend_by, capacity):
    rng = np.random.default_rng(0)
    tables = [
        records(lognormal(rng, median, 1, count).clip(1, 4096))
        for median, count in ((150, 9000), (1500, 700), (400, 3))
    ]
    weights = [0.5, 0.3, 0.2]
    rows = plan_of(*tables, weights=weights, capacity=capacity, blend_by=blend_by).rows(0, 16_000)
    amounts = np.ones(len(rows.sizes)) if blend_by == "samples" else rows.sizes[blend_by]
    so_far = np.array([rows.totals(amounts * (rows.members == n)).cumsum() for n in range(3)])
    stretches = so_far[:, 10_000:] - so_far[:, :-10_000]
    errors = stretches / stretches.sum(axis=0) - np.array(weights)[:, None]
    assert (np.abs(errors).max(axis=1) / weights).max() < 0.01


def test_epochs_planned_one_by_one_go_on_from_each_other():
    tables = [records(np.arange(1, 50)), records(np.arange(1, 8))]
    for asked in ({"weights": [1, 2]}, {"weights": [1, 2], "blend_by": "tokens"}, {"repetitions": [1, 2.5]}):
        apart = [plan_of(*tables, epochs=1, first_epoch=epoch, **asked).rows(0, 999) for epoch in range(3)]
        together = plan_of(*tables, epochs=3, **asked).rows(0, 999)
        assert sorted(pair for rows in apart for pair in pairs(rows)) == sorted(pairs(together))
        assert pairs(apart[0]) != pairs(apart[1])


@pytest.mark.parametrize("capacity", [2048, 4096, 16_384, 131_072, 1 << 20])
def test_rows_are_full(capacity):
    rng = np.random.default_rng(1)
    for table in (
        vision_mix(20_000, capacity),
        records(lognormal(rng, 600, 1, 20_000).clip(1, capacity)),
        records(rng.integers(180, 221, 20_000)),
    ):
        count = min(3000, 100_000 * int(table["width"].mean()) // capacity)
        assert fill(plan_of(table, capacity=capacity).rows(0, count), capacity) >= 0.995


def test_a_tiny_member_leaves_hard_lengths_as_well_packed():
    plan = plan_of(vision_mix(20_000, 2048), records([400] * 3), weights=[99, 1], capacity=2048)
    assert fill(plan.rows(0, 3000), 2048) >= 0.995


def test_nothing_drifts_in_sorted_data():
    table = records(np.sort(lognormal(np.random.default_rng(2), 300, 1, 3000).clip(1, 2048)))
    plan = plan_of(table, capacity=2048, epochs=1)
    rows = plan.rows(0, plan.row_count)
    for values in (np.diff(rows.bounds), rows.totals(rows.sizes["squared_tokens"])):
        assert abs(np.corrcoef(np.arange(len(rows)), values)[0, 1]) < 0.12


@pytest.mark.parametrize("capacity", [16_384, 32_768])
def test_ranks_are_busy(capacity):
    plan = plan_of(vision_mix(100_000, capacity), capacity=capacity)
    for model in MODELS:
        four, two = (Steps(plan, StepShape(64 * n, 1, 64), model).busy_share(range(64 // n)) for n in (4, 2))
        one = Steps(plan, StepShape(64, 1, 64), model, group_by_cost=True).busy_share(range(64))
        assert four >= 0.985 and two >= 0.93 and one >= 0.95


def test_unpacked_batches_waste_little_on_padding():
    steps = Steps(plan_of(vision_mix(20_000, 16_384)), StepShape(256, 4, 8), MODELS[0], pads_to_longest=True)
    widths = np.array(
        [rows.sizes["width"][steps.batches(rows)] for rows in map(steps.rows, range(40))], np.int64
    )
    assert 1 - widths.mean() / widths.max(axis=-1).mean() < 0.1


def test_a_last_step_is_spread_over_its_rows():
    steps = Steps(plan_of(records(np.full(70, 10)), capacity=512, epochs=1), StepShape(64, 2, 16), MODELS[0])
    assert steps.count() == 1 and sorted(np.diff(steps.rows(0).bounds)) == [1] * 58 + [2] * 6


def test_a_saved_index_leads_straight_to_a_far_row():
    saved, maker = [], plan_of(vision_mix(5000, 4096), capacity=4096).maker
    expected = as_lists(Plan(maker, save_index=saved.append).rows(30_000, 30_010))
    made = []

    class Counting(type(maker)):
        def make(self, position):
            made.append(position)
            return super().make(position)

    counting = Counting(**{field.name: getattr(maker, field.name) for field in dataclasses.fields(maker)})
    assert as_lists(Plan(counting, index=saved[-1]).rows(30_000, 30_010)) == expected and len(made) == 1


def test_costs_follow_the_config():
    text = {"hidden_size": 4096, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    text |= {"head_dim": 128, "intermediate_size": 12_288, "vocab_size": 151_936}
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
    dense = CostModel.from_config({"text_config": text, "vision_config": vision})
    assert dataclasses.astuple(dense) == pytest.approx(dataclasses.astuple(MODELS[0]), rel=0.01)
    text |= {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
    sparse = CostModel.from_config({**text, "num_experts_per_tok": 8, "moe_intermediate_size": 768})
    assert dataclasses.astuple(sparse) == pytest.approx(dataclasses.astuple(MODELS[1]), rel=0.02)
    assert CostModel.from_config(None) == CostModel()
