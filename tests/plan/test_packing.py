"""Laying documents out in rows."""

import itertools

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from shardpipe.plan.draws import draws
from shardpipe.plan.packing import CutRows, FittedRows

LENGTHS = st.lists(st.integers(0, 90), min_size=1, max_size=60).filter(any).map(np.array)


def web_lengths(count):
    """Lengths with a long tail, made without NumPy's generators."""
    first, second = (draws(key, np.arange(count)) >> np.uint64(54) for key in (1, 2))
    return ((first + 8) * 300 // (second + 40)).astype(np.int64)


@pytest.mark.parametrize("layout", [CutRows, FittedRows])
@given(lengths=LENGTHS, length=st.integers(1, 40))
def test_every_token_is_in_one_row(layout, lengths, length):
    rows = layout(lengths, length)
    every = np.arange(rows.size)
    fragments = rows.fragments(every)

    tokens = [(d, s + n) for _, d, s, count in zip(*fragments, strict=True) for n in range(count)]
    expected = [(d, n) for d, count in enumerate(lengths) for n in range(count)]
    assert (tokens if layout is CutRows else sorted(tokens)) == expected
    filled = np.bincount(fragments.rows, fragments.counts)
    assert (filled == rows.num_tokens(every)).all() and 0 < filled.min() <= filled.max() <= length
    assert layout is FittedRows or (filled[:-1] == length).all()


@given(lengths=LENGTHS, length=st.integers(1, 100))
def test_a_document_is_split_only_as_often_as_its_length_demands(lengths, length):
    rows = FittedRows(lengths, length)
    parts = np.bincount(rows.fragments(np.arange(rows.size)).documents, minlength=len(lengths))

    assert (parts == -(-lengths // length)).all()


def test_whole_documents_fill_their_rows_from_their_neighbours():
    lengths = web_lengths(20_000)
    rows = FittedRows(lengths, 2048)
    fragments = rows.fragments(every := np.arange(rows.size))

    assert lengths.sum() / rows.size / 2048 > 0.995
    by_stretch = [
        fragments.documents[rows.stretches(every)[fragments.rows] == n] for n in range(1, 5)
    ]
    assert all(a.max() <= b.min() for a, b in itertools.pairwise(by_stretch))


@pytest.mark.parametrize(
    ("length", "digest"),
    [(16, "82b36bccf1e76145"), (2048, "681fd6238a39897c"), (8192, "3c1a2fcd4b46859a")],
)
def test_the_fitting_never_changes(length, digest):
    """Saved states refer to it."""
    rows = FittedRows(web_lengths(6000), length)
    layout = np.stack([*rows.fragments(every := np.arange(rows.size))]).astype("<i8")
    stretches = rows.stretches(every).astype("<i8")

    assert xxhash.xxh3_64_hexdigest(layout.tobytes() + stretches.tobytes()) == digest
