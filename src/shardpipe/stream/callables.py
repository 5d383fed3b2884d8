"""Run users' functions: one at a time, with seeded generators, and without a trace on the caller."""

import contextlib
import os
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shardpipe.dataset.sample import CURRENT, Context
from shardpipe.errors import ShardpipeError, TransformError

_turn = threading.RLock()


def _renew_lock() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def is_users(function: object) -> bool:
    """Tell whether a function may draw from the global generators; built-in ones do not."""
    own = getattr(function, "__module__", None) or ""
    return not own.startswith("shardpipe.") or getattr(function, "_runs_users_code", False)


def call(
    function: Callable[[Any], Any],
    argument: Any,
    context: Context,
    *,
    seed: bool,
    describe: Callable[[], str],
) -> Any:
    """Call a function under a context; `describe` names its input if it raises."""
    if seed:
        random.seed(context._seed)
        np.random.seed(context._seed >> 32)
        # torch.manual_seed takes 25 times longer.
        torch.default_generator.manual_seed(context._seed)
    token = CURRENT.set(context)
    try:
        return function(argument)
    except Exception as error:
        if isinstance(error, ShardpipeError):
            error.args = (f"{describe()}: {error}",)
            raise
        raise TransformError(f"{describe()}: {type(error).__name__}: {error}") from error
    finally:
        CURRENT.reset(token)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Take this process's one turn at the global generators, and put them back afterwards."""
    with _turn:
        saved = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
        try:
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            torch.default_generator.set_state(saved[2])


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Compute as a worker does: the number of threads can change a sum's last bits."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
