"""Spans, intervals, and mixtures that are drawn a window at a time."""

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from shardpipe.plan import mixing
from shardpipe.plan.batches import FixedBatches, Sizing
from shardpipe.plan.buckets import make_buckets
from shardpipe.plan.mixing import Blend, Draw, Weighting
from shardpipe.plan.order import shuffled, without
from shardpipe.plan.spans import Spans


@pytest.mark.slow
@given(
    size=st.integers(1, 60_000),
    spans=st.builds(
        Spans, st.sampled_from([16, 256, 4096]), st.integers(1, 300), st.integers(1, 6)
    ),
    key=st.integers(0, 99),
)
def test_spans_are_a_permutation(size, spans, key):
    assert np.array_equal(np.sort(spans.shuffled(size, key).take(0, size)), np.arange(size))


@pytest.mark.slow
@pytest.mark.parametrize("sample_bytes", [3_000, 110_000, 2_000_000])
def test_a_billion_samples_in_class_order_are_mixed_and_a_lane_stays_near(sample_bytes):
    size = 10**9
    order = Spans.fitting(sample_bytes, 512 << 20, 1).shuffled(size, 1)
    lane = order.take(size // 2, size // 2 + 64 * 1000)
    full = shuffled(size, None, 1).take(0, len(lane))

    ours, theirs = (
        np.mean([len(set(batch)) for batch in (each // 10**6).reshape(-1, 64).tolist()])
        for each in (lane, full)
    )
    assert ours > 0.9 * theirs and len(np.unique(lane // 4096)) <= 2048


@given(
    size=st.integers(1, 200),
    sizing=st.builds(
        Sizing,
        st.integers(1, 7),
        st.integers(1, 9),
        st.none(),
        st.none(),
        st.booleans(),
        st.sampled_from(["strided", "contiguous"]),
    ),
    shuffle=st.booleans(),
    taken=st.integers(0, 30),
    stride=st.integers(1, 4),
)
def test_intervals_are_the_samples_that_are_left(size, sizing, shuffle, taken, stride):
    batches = FixedBatches(shuffled(size, None, 3), sizing, shuffle=shuffle)
    taken = min(taken, batches.steps)
    ours, listed = batches.rest(taken, size), without(batches.order, batches.consumed(taken), size)

    assert ours.size == listed.size
    assert ours.take(0, ours.size, stride).tolist() == listed.take(0, ours.size, stride).tolist()


@pytest.mark.slow
@given(
    sources=st.lists(st.tuples(st.integers(1, 50), st.floats(0.001, 9)), min_size=1, max_size=9),
    epoch_size=st.integers(1, 400),
    epoch=st.integers(0, 5),
    window=st.integers(1, 40),
)
def test_a_mixture_is_the_same_whatever_part_of_it_is_drawn_at_a_time(
    sources, epoch_size, epoch, window
):
    blend, shuffles = Blend(*zip(*sources, strict=True), epoch_size), [None] * len(sources)
    whole = blend.draw(Draw(epoch, 7, shuffles, None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixing, "_WINDOW", window)
        patch.setattr(mixing, "_WINDOW_PER_SOURCE", 0)
        parts = blend.draw(Draw(epoch, 7, shuffles, None))

    assert len(whole.edges) == 2 and parts.take(0, epoch_size).tolist() == whole.window(0).tolist()


@given(
    weights=st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 3, 50]), min_size=1, max_size=40).filter(
        any
    ),
    epoch_size=st.integers(1, 500),
    epoch=st.integers(0, 50),
)
def test_each_sample_gets_its_due_rounded_and_the_batches_fit_their_bounds(
    weights, epoch_size, epoch
):
    weighting, due = (
        Weighting(np.array(weights, float), epoch_size),
        np.array(weights) / sum(weights) * epoch_size,
    )
    buckets = make_buckets(np.arange(len(weights)) % 7 + 1, 12, 99, all_fill=False)
    drawn = weighting.draw(Draw(epoch, 1, [None], buckets)).take(0, epoch_size)

    counts = np.bincount(drawn, minlength=len(weights))
    assert counts.sum() == epoch_size and (np.abs(counts - due) < 1).all()
    batches = np.bincount(buckets.of[drawn], minlength=len(buckets.counts)) / buckets.batch_sizes
    assert np.ceil(batches).sum() <= weighting.batch_bound(buckets, drop_last=False)
    assert np.floor(batches).sum() >= weighting.batch_bound(buckets, drop_last=True)


def test_rounding_is_fair_and_differs_between_epochs():
    weighting = Weighting(np.array([1, 2, 3, 4, 10.0] * 4), 10)
    epochs = [weighting.draw(Draw(epoch, 1, None, None)).take(0, 10) for epoch in range(2000)]

    assert np.bincount(np.concatenate(epochs)) / 2000 == pytest.approx(
        [0.125, 0.25, 0.375, 0.5, 1.25] * 4, abs=0.04
    )
    assert len({tuple(sorted(each)) for each in epochs}) > 500


def test_the_new_plans_never_change():
    """Saved states refer to them."""
    orders = [
        Spans.fitting(110_000, 512 << 20, 1).shuffled(10**9 + 7, 5).take(10**8, 10**8 + 9000),
        Spans.fitting(300, 64 << 20, 8).shuffled(10**7, 5).take(10**7 - 9000, 10**7),
        Weighting(np.arange(50.0) ** 2, 120).draw(Draw(3, 5, [None], None)).take(0, 120),
    ]

    assert [xxhash.xxh32_hexdigest(each.astype("<i8").tobytes()) for each in orders] == [
        "07575414",
        "f66c83fd",
        "bf161715",
    ]
