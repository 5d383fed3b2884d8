"""Make Lightning resume a Loader exactly.

From a checkpoint at an epoch's boundary, Lightning 2.6 can end the next epoch after one batch, or
miscount so that later resumes skip the Loader's state. It also counts batches that were taken but
not trained on, and keeps its old count when the batch size or world size has changed. And it sets
the epoch of a Loader, but not that of a stream by itself or under a `DataLoader`.

Every program that uses `lightning` or `pytorch_lightning` loads this module through an entry point.
It therefore imports nothing heavy, and changes only runs that train on a shardpipe stream.
"""

import importlib
from typing import Any

from shardpipe.errors import UsageError


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    # Use the base class itself. A module's `configure_callbacks` replaces the trainer's callbacks
    # that are of the same classes as its own.
    callback = importlib.import_module(f"{package}.callbacks").Callback()
    callback.on_load_checkpoint, run = _correct_counters, _Run()
    for hook in ("train_start", "train_epoch_start", "train_batch_end", "save_checkpoint"):
        setattr(callback, f"on_{hook}", getattr(run, hook))
    callback.on_validation_end = _rewind_validation
    return callback


class _Run:
    """Remembers the position at the latest optimizer step, and checks the first one after a resume."""

    def __init__(self) -> None:
        self._stepped: tuple[int, dict[str, Any], list[Any]] | None = None
        self._is_unchecked = False

    def train_start(self, trainer: Any, _module: Any) -> None:
        self._stepped, self._is_unchecked = None, trainer.ckpt_path is not None
        if trainer.fit_loop.restarting:
            _recount(trainer)
            _set_epochs(trainer, None)
            self._note(trainer)

    def train_epoch_start(self, trainer: Any, _module: Any) -> None:
        _set_epochs(trainer, 0 if trainer.ckpt_path else None)
        self._note(trainer, done=0)

    def train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._is_unchecked:
            self._is_unchecked = False
            _check_stock_loader(trainer)
        if not trainer.fit_loop._should_accumulate():  # noqa: SLF001
            self._note(trainer)

    def save_checkpoint(self, trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        """Leave out the batches since the latest optimizer step, as their gradients are not saved."""
        loop = (checkpoint.get("loops") or {}).get("fit_loop")
        if loop is None or self._stepped is None or self._stepped[0] != trainer.global_step:
            return
        _, counts, states = self._stepped
        batches = loop["epoch_loop.batch_progress"]
        is_behind = batches["total"]["ready"] > counts["total"]
        if is_behind or (trainer.interrupted and states != _states(trainer)):
            loop["state_dict"]["combined_loader"] = states
            batches.update({n: dict.fromkeys(batches[n], counts[n]) for n in counts})
            batches["is_last_batch"] = False

    def _note(self, trainer: Any, done: int | None = None) -> None:
        if any(_stream_of(each) is not None for each in _loaders(trainer)):
            progress = trainer.fit_loop.epoch_loop.batch_progress
            current = progress.current.ready if done is None else done
            counts = {"total": progress.total.ready, "current": current}
            self._stepped = trainer.global_step, counts, _states(trainer)


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)  # noqa: SLF001


def _states(trainer: Any) -> list[Any]:
    return [each.state_dict() for each in _loaders(trainer) if hasattr(each, "load_state_dict")]


def _stream_of(loader: Any) -> Any:
    """Return the stream that a loader runs or is, or None."""
    stream = getattr(loader, "dataset", loader)
    is_stream = any(kind.__module__ == "shardpipe.stream.stream" for kind in type(stream).__mro__)
    return stream if is_stream else None


def _is_loader(value: Any) -> bool:
    return type(getattr(value, "sampler", None)).__module__.startswith("shardpipe.")


def _set_epochs(trainer: Any, step: int | None) -> None:
    """Move streams to Lightning's epoch, except one that the user has restored."""
    epoch = trainer.fit_loop.epoch_progress.current.processed
    for loader in _loaders(trainer):
        if _is_loader(loader):
            # Its sampler never rewinds a restored Loader, as a cycled one needs.
            if step is not None:
                loader.set_epoch(epoch, step)
        elif (stream := _stream_of(loader)) is not None and (
            trainer.ckpt_path or not stream._cursors.own.restored  # noqa: SLF001
        ):
            stream.set_epoch(epoch, step)


def _rewind_validation(trainer: Any, _module: Any) -> None:
    """Have the next validation start afresh, although this one stopped early, as a sanity check does."""
    for loader in trainer._active_loop._combined_loader.flattened:  # noqa: SLF001
        if not _is_loader(loader) and (stream := _stream_of(loader)) is not None:
            stream.set_epoch(stream.epoch)


def _recount(trainer: Any) -> None:
    """Count a resumed epoch's steps at the present sizes, so that it ends when the Loader does."""
    loaders = _loaders(trainer)
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    for loader in filter(_is_loader, loaders):
        saved, done = loader.state_dict()["step"], len(loader) - loader.sampler.steps_left()
        if not current.ready or done == saved:
            continue
        if len(loaders) > 1 or done < 0 or trainer.num_training_batches != len(loader):
            raise UsageError(
                "The checkpoint is from within an epoch with another batch size or world size, and "
                "Lightning cannot count the rest of that epoch. Finish it with the sizes it had."
            )
        shift = done - current.ready
        vars(current).update({name: count + shift for name, count in vars(current).items()})


def _check_stock_loader(trainer: Any) -> None:
    """Raise if a DataLoader of a stream has not come back to where the checkpoint was taken."""
    loader, *others = _loaders(trainer)
    stream = _stream_of(loader)
    if others or stream is None or _is_loader(loader) or getattr(loader, "batch_size", None):
        return
    state, done = stream.state_dict(), trainer.fit_loop.epoch_loop.batch_idx + 1
    if state["step"] != done:
        raise UsageError(
            f"Lightning has resumed at step {done - 1} of its epoch, but the Stream at step "
            f"{state['step'] - 1}, so samples would be lost or repeated. "
            "Train on shardpipe.Loader(stream), whose position Lightning saves."
        )


def _steps_in(state: Any) -> list[int]:
    """Find the steps of shardpipe's states, also within those of a `StatefulDataLoader`."""
    if not isinstance(state, dict):
        return []
    if "plan_version" in state:
        return [state["step"]]
    return [step for each in state.values() for step in _steps_in(each)]


def _correct_counters(_trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
    """Rewrite the loaded counters to values from which Lightning resumes correctly."""
    loop = (checkpoint.get("loops") or {}).get("fit_loop") or {}
    states = loop.get("state_dict", {}).get("combined_loader") or []
    steps = [step for each in states for step in _steps_in(each)]
    if not steps:
        return
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"]:  # go on at the start of the next epoch
        for counts in epochs.values():
            done = counts["started"]
            # Under max_epochs, a Loader's state is loaded only if some epoch is unfinished.
            ready = done + (counts["processed"] < done)
            counts.update(ready=ready, processed=done, completed=done)
        total, epoch_loop = batches["total"], loop["epoch_loop.state_dict"]
        epoch_loop["_batches_that_stepped"] += total["ready"] - total["completed"]
        total.update(dict.fromkeys(total, total["ready"]))
        batches.update(current=dict.fromkeys(total, 0), is_last_batch=False)
    elif batches["current"]["ready"] in set(steps) - {0}:  # the run stopped within the epoch
        for counts in epochs.values():
            done = counts["started"] - 1
            counts.update(ready=done + 1, processed=done, completed=done)
