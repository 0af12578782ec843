"""Checking that a loader resumes exactly."""

import dataclasses
import io
import itertools

import numpy as np
import torch


def same(ours, expected):
    if dataclasses.is_dataclass(ours):
        ours, expected = ({**vars(batch), "__restore_key__": None} for batch in (ours, expected))
    if isinstance(ours, dict):
        return ours.keys() == expected.keys() and all(same(ours[name], expected[name]) for name in ours)
    if isinstance(ours, list | tuple):
        return len(ours) == len(expected) and all(map(same, ours, expected))
    return np.array_equal(ours, expected)


def assert_resumes_exactly(new_loader, steps):
    """Save before each step, through a file as a trainer would, and compare all that follows."""
    loader, files, batches = new_loader(), [], []
    iterator = iter(loader)
    for _ in range(steps + 3):
        files.append(io.BytesIO())
        torch.save(loader.save_state_rank(), files[-1])
        batches.append(next(iterator))
    loader.close()
    assert not same(batches[0], batches[1])
    for step, file in enumerate(files[: steps + 1]):
        resumed = new_loader()
        resumed.restore_state_rank(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert same(list(itertools.islice(resumed, len(batches) - step)), batches[step:]), f"step {step}"
        resumed.close()
