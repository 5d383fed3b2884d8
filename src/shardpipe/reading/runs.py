"""Runs of values of a stored array field, as the slices of its members that a store is asked for."""

from typing import NamedTuple

from shardpipe.codecs.files import npy
from shardpipe.format import dense
from shardpipe.format.index import member_column
from shardpipe.format.manifest import Field
from shardpipe.plan.draws import Ints
from shardpipe.reading.store import Request, Slices, Store
from shardpipe.reading.tars import stored_types


class Runs(NamedTuple):
    rows: Ints  # of the index
    starts: Ints
    counts: Ints
    chains: Ints  # as in `Slices`


def can_slice(store: Store, field: Field) -> bool:
    """Tell whether the index alone shows where each of a field's values is."""
    if npy.row_shape(field) is None or field.dtype == "bfloat16":  # whose bits are no numbers
        return False
    return not field.mixed or bool(stored_types(store, slice(None), field)[0].all())


def array_lengths(store: Store, field: Field, rows: Ints) -> Ints:
    """Return the length of each row's array, which is negative if it has none."""
    types, headers = stored_types(store, rows, field)
    sizes = store.index[member_column(field.member, "size")][rows]
    lengths: Ints = (sizes - headers) // _widths(field, types)
    return lengths


def request_for(store: Store, field: Field, runs: Runs) -> tuple[Request, Ints]:
    """Return the request for some runs, and the `dense.type_code` of each."""
    types, headers = stored_types(store, runs.rows, field)
    widths = _widths(field, types)
    slices = Slices(headers + runs.starts * widths, runs.counts * widths, runs.chains << 16 | types)
    return Request(runs.rows, field.member, slices), types


def _widths(field: Field, types: Ints) -> Ints:
    values = npy.row_bytes(field) // npy.stored_dtype(field).itemsize
    widths: Ints = dense.value_bytes(types) * values
    return widths
