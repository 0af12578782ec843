"""Made-up tables of lengths, and plans over them."""

import numpy as np

from energon_chatml.planning.blends import Share, window_maker
from energon_chatml.planning.cost import CostModel
from energon_chatml.planning.lengths import RECORD, Lengths
from energon_chatml.planning.plan import Plan

MODELS = [CostModel(7.57e9, 36, 4096), CostModel(3.0e9, 48, 4096), CostModel(1.7e9, 28, 2048)]


def records(tokens, patches=0, squared_patches=0):
    table = np.zeros(len(tokens), RECORD)
    table["width"] = table["tokens"] = tokens
    table["trained_tokens"] = np.sqrt(table["tokens"])
    table["squared_tokens"] = table["tokens"].astype(float) ** 2
    table["patches"], table["squared_patches"] = patches, squared_patches
    table["sample"] = np.arange(len(table))
    return table


def lognormal(rng, median, sigma, count):
    return np.ceil(rng.lognormal(np.log(median), sigma, count)).astype(np.int64)


def vision_mix(count, capacity, seed=0):
    """Chats, single images, pages, videos and long reasoning. Those that don't fit a row are left out."""
    rng = np.random.default_rng(seed)
    chat, image, pages, video, reasoning = np.eye(5, dtype=bool)[
        rng.choice(5, count, p=[0.35, 0.42, 0.13, 0.05, 0.05])
    ].T
    text = np.select(
        [chat, reasoning],
        [lognormal(rng, 600, 1, count), lognormal(rng, 8000, 0.6, count)],
        lognormal(rng, 250, 0.8, count),
    )
    each = np.select(
        [image, pages],
        [rng.integers(250, 1301, count), rng.integers(1800, 4097, count)],
        rng.integers(120, 301, count),
    )
    pictures = np.select([image, pages, video], [1, rng.integers(1, 4, count), rng.integers(8, 49, count)])
    table = records(text + each * pictures, 4 * each * pictures, pictures * (4.0 * each) ** 2)
    table = table[table["width"] <= capacity]
    table["sample"] = np.arange(len(table))
    return table


def share_of(table, **asked):
    totals = (int(table[name].sum(dtype=np.int64)) for name in ("width", "tokens", "trained_tokens"))
    return Share(len(table), len(table), *totals, **asked)


def plan_of(*tables, weights=None, repetitions=None, seed=0, epochs=None, first_epoch=0, **settings):
    shares = [
        share_of(table, weight=weights and weights[n], repetitions=repetitions[n] if repetitions else 1)
        for n, table in enumerate(tables)
    ]
    settings.setdefault("least_packed_items", 2000)
    return Plan(
        window_maker(Lengths(np.concatenate(tables)), shares, seed=seed, **settings),
        epochs=epochs,
        first_epoch=first_epoch,
    )
