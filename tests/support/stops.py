"""Stopping a job at a chosen step, as a kill would."""

import contextlib
import itertools
import os
from pathlib import Path

import pytest


@contextlib.contextmanager
def stopped_at(count):
    """The block ends early at its `count`th renaming or deletion of a file, from 0. Workers don't count."""
    steps, main = itertools.count(), os.getpid()

    def stopping(function):
        def step(path, *arguments, **options):
            if os.getpid() == main and os.path.exists(path) and next(steps) == count:
                raise KeyboardInterrupt
            return function(path, *arguments, **options)

        return step

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping(os.replace))
        patch.setattr(Path, "unlink", stopping(Path.unlink))
        yield
