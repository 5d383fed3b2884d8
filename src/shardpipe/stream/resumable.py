"""The methods with which a `Stream` and a `Loader` set, save and restore their position."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from shardpipe.stream.cursor import Cursor


class Resumable(ABC):
    @abstractmethod
    def _cursor_for(self, method: str, epoch: int | None = None) -> Cursor:
        """Return the cursor for a call, which may be to set an epoch, or refuse the call."""

    def _rolls_over(self) -> bool:
        """Tell whether the next epoch begins as the last batch is delivered, as in a Loader."""
        return True

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Choose where the next iteration starts.

        Call it before `iter()`. It also reaches a `DataLoader`'s persistent workers. Setting an
        unfinished epoch without a step starts it again, or from its restored position if it has one.

        Args:
            epoch: The epoch, counted from 0.
            step: The step to start at. It applies to the next iteration only.

        Raises:
            ShardpipeError: If the epoch is negative, or the step is outside the epoch.

        Example:
            >>> loader = sp.Loader(sp.Stream(data, batch_size=25), num_workers=0)
            >>> loader.set_epoch(3, step=1)
            >>> sum(1 for _ in loader), loader.epoch
            (3, 4)
        """
        self._cursor_for("set_epoch", epoch).seek(epoch, step)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered.

        It is a small dict that JSON can store, the same on every rank. Prefetched batches do not
        count.

        Raises:
            ShardpipeError: If a `DataLoader`'s workers reorder or regroup a stream's batches, or
                read it through another dataset, so that it cannot know which were delivered.

        Example:
            >>> stream = sp.Stream(data, batch_size=25)
            >>> first = next(iter(stream))
            >>> stream.state_dict()["step"]
            1
        """
        return self._cursor_for("state_dict").state(roll_over=self._rolls_over())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Resume, at any world size and batch size.

        The next iteration yields every remaining sample once, without reading the earlier ones.
        With unchanged sizes, the batches are identical too.

        Args:
            state: What `state_dict` returned, on any rank.
            strict: If false, a state from between two epochs gives its epoch even if the data or
                options differ. A mixture's sources then continue where they were.

        Raises:
            ShardpipeError: If the state is malformed, or has other data, `seed`, `shuffle`,
                `shuffle_window` or `virtual_ranks`; the message shows both values. With
                `virtual_ranks`, also if the sizes change within an optimizer step.

        Example:
            >>> loader = sp.Loader(sp.Stream(data, batch_size=60), num_workers=0)
            >>> first = next(iter(loader))
            >>> resumed = sp.Loader(sp.Stream(data, batch_size=20), num_workers=0)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [len(batch["label"]) for batch in resumed]
            [20, 20]
        """
        cursor = self._cursor_for("load_state_dict")
        cursor.restore(state, strict=strict, roll_over=self._rolls_over())
