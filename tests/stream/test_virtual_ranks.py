"""`virtual_ranks`: the same optimizer steps at any world size."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipe as sp
from tests import jobs
from tests.helpers import eventually, numbered, plain, real_keys
from tests.trainers import elastic


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 203)


def augment(sample):
    if sample["number"] % 11 == 0:
        raise sp.Skip
    return sample | {
        "draws": repr([random.random(), sp.context().rng.random(), sp.context().progress])
    }


def jitter(batch):
    return batch | {"noise": torch.rand(1), "progress": sp.context().progress}


def steps(data, world_size, state=None, count=None, **options):
    """Each optimizer step's batches, and the state after them."""
    lanes, each_rank = options["virtual_ranks"] // world_size, []
    for rank in range(world_size):
        stream = sp.Stream(
            data, rank=rank, world_size=world_size, batch_transform=jitter, **options
        )
        loader = sp.Loader(
            stream, num_workers=0, device_transform=lambda b: b | {"late": torch.rand(1)}
        )
        if state:
            loader.load_state_dict(state)
        each_rank.append(list(itertools.islice(loader, count and count * lanes)))
    starts = range(0, len(each_rank[0]), lanes)
    found = [[batch for own in each_rank for batch in own[at : at + lanes]] for at in starts]
    return found, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.slow
@settings(max_examples=15)
@given(
    kind=st.sampled_from(["plain", "mixed", "weighted", "packed"]),
    limits=st.sampled_from(
        [{"batch_size": 3}, {"batch_size": 4, "drop_last": True}, {"max_batch_length": 60}]
    ),
    shuffle=st.booleans(),
    sizes=st.lists(st.sampled_from([1, 2, 3, 6]), min_size=3, max_size=3),
)
def test_optimizer_steps_are_the_same_at_any_size_and_after_resuming(
    data, kind, limits, shuffle, sizes
):
    source = {
        "plain": data,
        "mixed": sp.mix([(data.take(range(9)), 1), (data, 3)]),
        "weighted": sp.weighted(data, "length"),
        "packed": data.pack(16),
    }[kind]
    options = {"virtual_ranks": 6, "shuffle": shuffle, **limits} | (
        {} if kind == "packed" else {"transform": augment}
    )
    whole, _ = steps(source, sizes[0], **options)
    first, state = steps(source, sizes[1], count=2, **options)
    rest, _ = steps(source, sizes[2], state, **options)

    assert plain(first + rest) == plain(whole) and len(json.dumps(state)) < 1000
    assert len(sp.Stream(source, rank=0, world_size=2, **options)) == 3 * len(whole)
    real = sp.Stream(
        source, rank=4, world_size=6, batch_transform=jitter, **options | {"virtual_ranks": None}
    )
    assert plain(list(real)) == plain(
        [{n: v for n, v in step[4].items() if n != "late"} for step in whole]
    )


def test_another_batch_size_too_gives_every_sample_once(data):
    first, state = steps(data, 2, count=3, virtual_ranks=4, batch_size=5, shuffle=True)
    second, state = steps(
        data, 4, state, count=2, virtual_ranks=4, max_batch_length=50, shuffle=True
    )
    rest, _ = steps(data, 1, state, virtual_ranks=4, batch_size=7, shuffle=True)

    assert sorted(real_keys(itertools.chain(*first, *second, *rest))) == sorted(
        data.index["key"].to_pylist()
    )


def test_workers_indices_and_a_stop_within_a_step(data):
    stream = sp.Stream(data, batch_size=4, shuffle=True, virtual_ranks=6, rank=1, world_size=2)
    expected = list(stream)
    stream.set_epoch(0, step=0)
    with sp.Loader(stream, num_workers=2) as loader:
        found = list(itertools.islice(loader, 4))
        loader.load_state_dict(state := loader.state_dict())
        assert plain(found + list(loader)) == plain(expected)

    stream.set_epoch(0)
    assert [stream.indices(n)[0].tolist() for n in range(len(stream))] == [
        b["__index__"].tolist() for b in expected
    ]
    options = {"batch_size": 4, "shuffle": True, "rank": 0}
    with pytest.raises(sp.ShardpipeError, match=r"after 1 of the 3 batches.*Resume on 2 ranks"):
        sp.Stream(data, virtual_ranks=6, world_size=3, **options).load_state_dict(state)
    with pytest.raises(
        sp.ShardpipeError,
        match="saved with virtual_ranks=6, and this stream has virtual_ranks=None",
    ):
        sp.Stream(data, world_size=2, **options).load_state_dict(state)
    with pytest.raises(
        sp.ShardpipeError, match=r"size 4 does not divide virtual_ranks=6.*1, 2, 3, 6\."
    ):
        sp.Stream(data, virtual_ranks=6, world_size=4, **options)


def test_one_rank_with_a_small_cache_fetches_each_byte_about_once(tmp_path, minio, bucket, proxy):
    sp.write(({"blob": np.full(25_000, n, np.int32)} for n in range(1600)), tmp_path / "data")
    data = sp.open(
        minio.upload(tmp_path / "data", f"{bucket}/data"),
        cache_dir=tmp_path / "cache",
        cache_size="64MB",
    )
    stream = sp.Stream(data, batch_size=4, shuffle=True, shuffle_window="16MiB", virtual_ranks=8)

    with sp.Loader(stream, num_workers=2) as loader:
        assert sorted(n for batch in loader for n in batch["blob"][:, 0].tolist()) == list(
            range(1600)
        )
    assert sum(request.sent for request in proxy.requests) < 1.1 * 1600 * 100_640


@pytest.mark.slow
def test_a_run_killed_on_four_ranks_and_on_two_ends_on_one_as_an_unbroken_run(tmp_path):

    numbered(tmp_path / "data", 403)
    for ranks, stop in ((4, 5), (2, 17)):
        with jobs.launched(tmp_path, elastic.__name__, stop, ranks=ranks) as job:
            saved = tmp_path / f"saved-{stop}"
            assert eventually(lambda: saved.exists() or job.poll() is not None, 200)  # noqa: B023
            assert job.poll() is None, (tmp_path / "log").read_text()

    resumed, unbroken = (
        elastic.train(tmp_path, start=start) for start in (tmp_path / "saved-17", None)
    )
    assert len(resumed["losses"]) == 3 * 13
    torch.testing.assert_close(resumed["losses"], unbroken["losses"], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(resumed["model"], unbroken["model"], atol=1e-5, rtol=1e-4)


def test_accelerate_on_one_process_is_not_refused(data):
    from accelerate.data_loader import DataLoaderShard

    stream = sp.Stream(data, batch_size=50, virtual_ranks=2)

    assert len(real_keys(DataLoaderShard(stream, batch_size=None))) == len(data)
