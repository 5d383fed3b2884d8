"""`Collate`: samples to a batch, with a layout per field that no batch's content can change."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.dataset.codecs import Encoded
from shardpipe.dataset.fetching import StoredArrays
from shardpipe.dataset.sample import LIST, STACK, Batching, batching_of
from shardpipe.errors import UsageError
from shardpipe.stream.joining import join


class Unjoined(NamedTuple):
    """A batch as the pipeline gives it to `Collate`."""

    columns: dict[str, Any]  # the fields that needed no work for each sample
    samples: Sequence[Mapping[str, Any]]  # hold the other fields; empty if there are none
    batching: Mapping[str, Batching]
    to_tensor: Callable[[NDArray[Any]], Any] = torch.from_numpy


class Collate:
    """The default collate, adjustable.

    Strings become lists, numbers and fixed shapes are stacked, and sequences are padded
    batch-first and get `<field>_lengths`. `pad` names further sequences, or other values to pad
    with; `lists` names fields to leave as lists, and `stack` those that your transform has given
    one shape; `drop` names keys to leave out of the batch.
    """

    def __init__(
        self,
        *,
        pad: Mapping[str, float] | None = None,
        lists: Iterable[str] = (),
        stack: Iterable[str] = (),
        drop: Iterable[str] = (),
    ) -> None:
        if not isinstance(pad, Mapping | None) or not all(
            isinstance(value, numbers.Real) for value in (pad or {}).values()
        ):
            raise UsageError('pad maps fields to numbers, as in Collate(pad={"labels": -100}).')
        self._chosen = {name: Batching("pad", value) for name, value in (pad or {}).items()}
        for names, batching in ((lists, LIST), (stack, STACK)):
            self._chosen |= dict.fromkeys([names] if isinstance(names, str) else names, batching)
        self._drop = frozenset([drop] if isinstance(drop, str) else drop)

    def __call__(self, samples: Sequence[Mapping[str, Any]] | Unjoined) -> Any:
        if not isinstance(samples, Unjoined):
            samples = Unjoined({}, samples, batching_of(samples[0]))
        columns, rest, declared, to_tensor = samples
        if rest:
            self._check_alike(rest)
            names = [name for name in rest[0] if name not in self._drop]
            columns = {n: columns[n] if n in columns else [s[n] for s in rest] for n in names}
        batch: dict[str, Any] = {}
        for name, values in columns.items():
            if name in self._drop:
                continue
            layout, pad = self._chosen.get(name) or declared.get(name, STACK)
            if layout == "list":
                batch[name] = _as_list(values)
                continue
            joined, lengths = join(name, values, pad if layout == "pad" else None)
            batch[name] = to_tensor(joined) if type(joined) is np.ndarray else joined
            if lengths is not None:
                label = f"{name}_lengths"
                if label not in self._drop and label not in columns:
                    batch[label] = to_tensor(np.array(lengths, np.int64))
        return batch

    def _check_alike(self, samples: Sequence[Mapping[str, Any]]) -> None:
        first = samples[0]
        for sample in samples:
            if not isinstance(sample, dict | Mapping):
                raise UsageError(
                    f"Collate needs dicts, but a sample is a {type(sample).__name__}. Return the "
                    "sample from your transform, or pass a collate_fn of your own."
                )
            if sample.keys() != first.keys() and (odd := unshared_fields(self, first, sample)):
                raise UsageError(
                    f"Samples {first.get('__key__')!r} and {sample.get('__key__')!r} differ in the "
                    f"fields {odd}. Keep the samples that have them with data.require(), or leave "
                    f"the fields out with Collate(drop={odd}) or select_fields()."
                )


def unshared_fields(collate: Collate, names: Iterable[str], others: Iterable[str]) -> list[str]:
    """List the fields that would keep two samples from sharing a batch."""
    return sorted(set(names).symmetric_difference(others) - collate._drop)  # noqa: SLF001


def _as_list(values: Any) -> list[Any]:
    if type(values) is StoredArrays:
        return [Encoded(payload, values.field).decode() for payload in values.payloads]
    return values.tolist() if type(values) is np.ndarray else list(values)
