"""Keep a stream's position in the trainer's process while a stock `DataLoader`'s workers read it.

Workers run ahead of the trainer by an amount that depends on timing, so only the `DataLoader`'s
iterator knows what was delivered. A dataset is never given that iterator, but it is on the stack
when a worker starts. A `Relay` attaches to it there, tells the workers where to start, and moves
the cursors at each batch that the trainer takes.
"""

import functools
import os
import weakref
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch.utils.data import IterableDataset

from shardpipe import system
from shardpipe.errors import ShardpipeError, UsageError
from shardpipe.plan.state import Position
from shardpipe.stream.cursor import Cursors, Pass

_TORCH_LOADERS = ("torch.utils.data", "torchdata.stateful_dataloader")
#: Every stream of this process by its `id`, because a dataset of the user's may hold any of them.
_streams: weakref.WeakValueDictionary[int, Cursors] = weakref.WeakValueDictionary()
#: In a worker, the board of the iterator that started it.
_board: "_Board | None" = None


class _Report(NamedTuple):
    """A pass that the workers have begun."""

    start: Position | None  # None if it is the one that was posted
    is_counted: bool


#: The start of each stream's next pass, and the workers' reports.
_Board = system.SharedValue[tuple[dict[int, Position], dict[int, _Report]]]


class WorkerLink:
    """A stream's connection with its copies in workers."""

    def __init__(self, cursors: Cursors, name: int = 0, board: "_Board | None" = None) -> None:
        global _board
        self._cursors, self._name = cursors, name or id(cursors)
        self._fetcher: object = None
        _streams[id(cursors)] = cursors
        _board = board or _board

    def __reduce__(self) -> tuple[Any, ...]:
        if system.is_spawning() and (board := _attach()):
            return WorkerLink, (self._cursors, self._name, board)
        return WorkerLink, (self._cursors,)

    def begin_in_worker(self, fetcher: object, *, is_counted: bool) -> Pass:
        """Begin a worker's pass. Each `iter(DataLoader)` gives the worker a new `fetcher`."""
        cursor = self._cursors.own
        is_first, self._fetcher = fetcher is not self._fetcher, fetcher
        if _board is None:
            return cursor.begin()
        with _board.edit() as (starts, _):
            posted = starts.get(self._name) if is_first and cursor.set_by != os.getpid() else None
        if posted:
            cursor.move(posted)
        current = cursor.begin()
        # A StatefulDataLoader restores each worker by itself. The earliest step is the next batch.
        own = replace(current.start, step=min(current.steps.start, current.lane.stop))
        with _board.edit() as (_, reports):
            known = reports.get(self._name)
            if known and known.start:
                own = max(own, known.start, key=lambda each: (each.epoch, -each.step))
            if not (posted and known):
                reports[self._name] = _Report(None if posted else own, is_counted)
        return current


class _Relay:
    """The trainer's side. It wraps two methods of one `DataLoader` iterator."""

    def __init__(self, iterator: Any) -> None:
        self.board = _Board(({}, {}))
        self._iterator = weakref.ref(iterator)  # its workers end when it is deleted
        self._in_order = iterator._in_order  # noqa: SLF001
        self._passes: dict[int, Pass] = {}
        self._post()
        vars(iterator).update(
            _reset=functools.partial(self._reset, type(iterator)._reset),  # noqa: SLF001
            _next_data=functools.partial(self._next, type(iterator)._next_data),  # noqa: SLF001
        )
        weakref.finalize(iterator, self._close).atexit = False

    def _post(self) -> None:
        self._close()
        self._starts = {name: each.own.upcoming for name, each in list(_streams.items())}
        with self.board.edit() as (starts, reports):
            starts.update(self._starts)
            reports.clear()

    def _close(self) -> None:
        while self._passes:
            self._passes.popitem()[1].close()

    def _reset(self, method: Any, loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:  # persistent workers start again
            self._post()
        method(self._iterator(), loader, first_iter, **options)
        self._follow(only_restored=True)

    def _next(self, method: Any) -> Any:
        try:
            batch = method(self._iterator())
        except StopIteration:
            for each in self._follow():
                if not each.asked:  # an empty pass must not hide that the position was set too late
                    each.ask()
                each.end()
            raise
        except ShardpipeError:  # that worker has stopped, so going on would lose its batches
            for each in self._follow():
                each.close()
            raise
        for each in self._follow():
            each.ask()
            each.count()
        return batch

    def _follow(self, *, only_restored: bool = False) -> list[Pass]:
        """Begin here each pass that the workers have begun, and return all of them."""
        if any(each.is_counted for each in self._passes.values()):  # there can be no other
            return list(self._passes.values())
        with self.board.edit() as (_, reports):
            found = [(name, _streams.get(name), *each) for name, each in reports.items()]
        for name, cursors, start, is_counted in found:
            known = self._passes.get(name)
            is_new = known is None or (start is not None and start.epoch > known.start.epoch)
            if cursors is None or not is_new or (only_restored and start is None):
                continue
            cursor = cursors.own
            if start is not None:
                cursor.move(start)
            elif _place(cursor.upcoming) != _place(posted := self._starts[name]):
                raise UsageError(
                    f"The Stream's position was set after the DataLoader's workers had begun at epoch "
                    f"{posted.epoch}, step {posted.step}. Call set_epoch and load_state_dict before "
                    "iter(), or use shardpipe.Loader."
                )
            self._passes[name] = cursor.begin()
            self._passes[name].is_counted = is_counted and self._in_order
        return list(self._passes.values())


def _place(position: Position) -> Position:
    return position if position.has_begun else position.at(position.epoch)


def _attach() -> "_Board | None":
    """Return the board of the `DataLoader` iterator that is now starting a worker, if one is."""
    for module, frame in system.callers() if _streams else ():
        name = frame.f_code.co_name
        if name == "_bootstrap":  # the frames beyond are inherited from another process
            break
        if name == "__init__" and module.startswith(_TORCH_LOADERS):
            iterator = frame.f_locals["self"]
            if isinstance(getattr(iterator, "_dataset", None), IterableDataset):
                relay = vars(iterator).get("_shardpipe") or _Relay(iterator)
                return vars(iterator).setdefault("_shardpipe", relay).board  # type: ignore[no-any-return]
    return None


def _inherit() -> None:
    global _board
    _board = _attach()


os.register_at_fork(before=_attach, after_in_child=_inherit)
