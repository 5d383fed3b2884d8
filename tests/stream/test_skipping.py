"""Dirty data: skipped and damaged samples, and the fillers that keep batches full."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipe as sp
from tests.helpers import length_of, numbered, plain, real_keys
from tests.tars import picture, write_tar


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 120, shard_size=30_000)


def skipping(numbers):
    def transform(sample):
        if sample["number"] in numbers:
            raise sp.Skip
        return {**sample, "draw": torch.rand(1).item()}

    return transform


limits = st.sampled_from([{"batch_size": 1}, {"batch_size": 7}, {"max_batch_length": 70}])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.sets(st.integers(0, 119), max_size=100),
    limits,
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_skips_change_no_step_and_no_other_sample(data, bad, limit, world, shuffle, drop, mixed):
    source = sp.mix([(data, 1), (data.take(range(9)), 1)], epoch_size=200) if mixed else data
    for rank in range(world):
        options = {
            "shuffle": shuffle,
            "drop_last": drop,
            "rank": rank,
            "world_size": world,
            **limit,
        }
        clean = list(sp.Stream(source, transform=skipping(()), **options))
        loader = sp.Loader(sp.Stream(source, transform=skipping(bad), **options), num_workers=0)
        lost = 0
        for ours, theirs in zip(loader, clean, strict=True):
            real, numbers = ~ours["__filler__"], ours["number"].tolist()
            kept = torch.tensor([n not in bad for n in theirs["number"].tolist()])
            lost += int((~kept & ~theirs["__filler__"]).sum())
            kept &= ~theirs["__filler__"]
            assert ours["number"][real].tolist() == theirs["number"][kept].tolist()
            assert ours["draw"][real].tolist() == theirs["draw"][kept].tolist()
            assert not bad.intersection(numbers)
            assert ours["input_ids"].numel() <= limit.get("max_batch_length", np.inf)
            if not drop:
                assert len(numbers) == max(1, int(kept.sum()))
            elif kept.any() or "batch_size" in limit:
                assert real.tolist() == kept.tolist()
        assert (loader.stats()["skipped"], loader.stats()["damaged"]) == (lost, 0)


@pytest.mark.slow
def test_fillers_are_the_same_under_every_executor_and_after_resuming(data):
    stream = sp.Stream(
        data, batch_size=8, shuffle=True, drop_last=True, transform=skipping(range(0, 120, 3))
    )
    expected = plain(list(stream))
    stream.set_epoch(0, step=0)
    with sp.Loader(stream, num_workers=2) as loader, sp.Loader(stream, num_workers=1) as resumed:
        stock = DataLoader(stream, None, num_workers=3, multiprocessing_context="fork")
        assert plain(list(stock)) == expected
        batches = iter(loader)
        assert plain([next(batches) for _ in range(4)]) == expected[:4]
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert plain(list(batches)) == expected[4:] == plain(list(resumed))
        assert loader.stats()["skipped"] == 40


def test_fillers_are_distinct_samples_of_the_same_rank(data):
    options = {"batch_size": 10, "shuffle": True, "drop_last": True, "rank": 1, "world_size": 2}
    own = set(real_keys(sp.Stream(data, **options)))
    batches = list(sp.Stream(data, transform=skipping(range(0, 120, 2)), **options))

    assert all(len(set(batch["__key__"])) == 10 for batch in batches)
    assert {key for batch in batches for key in batch["__key__"]} <= own
    assert len({key for batch in batches for key in batch["__key__"]}) > 20


def test_a_bucket_that_is_skipped_whole_gets_longer_samples_within_the_budget(data):
    short = {n for n in range(120) if length_of(n) < 20}
    options = {"max_batch_length": 46, "shuffle": True, "drop_last": True}
    batches = list(sp.Stream(data, transform=skipping(short), **options))

    assert {tuple(batch["input_ids"].shape[:1]) for batch in batches} == {(2,)}


def test_a_transform_that_skips_at_random_still_gives_full_batches(data):
    def coin(sample):
        if sp.context().rng.random() < 0.8:
            raise sp.Skip
        return sample

    batches = list(sp.Stream(data, batch_size=6, drop_last=True, transform=coin))
    assert [len(set(batch["__key__"])) for batch in batches] == [6] * 20


def test_the_only_sound_sample_is_repeated(data):
    stream = sp.Stream(data, batch_size=40, drop_last=True, transform=skipping(set(range(119))))
    batches = list(stream)

    assert [batch["number"].tolist() for batch in batches] == [[119] * 40] * 3
    assert real_keys(batches) == ["s119"]


@pytest.mark.parametrize(
    ("options", "workers"),
    [({}, 0), ({"batch_size": 4}, 1), ({"batch_size": 4, "drop_last": True}, 0)],
)
def test_an_epoch_of_nothing_but_skips_is_an_error(data, options, workers):
    stream = sp.Stream(data, transform=skipping(range(120)), max_errors=999, **options)
    with pytest.raises(sp.ShardpipeError, match=r"every sample that was tried .* was skipped"):
        list(sp.Loader(stream, num_workers=workers))


@pytest.mark.parametrize("transform", [None, dict], ids=["columns", "samples"])
def test_damaged_arrays_leave_full_batches_and_count_once(tmp_path, transform):
    data, shard = numbered(tmp_path, 24), tmp_path / "shard-000000.tar"
    content = shard.read_bytes()
    for number in (5, 6, 17):
        content = content.replace(np.full(2, number, np.int32).tobytes(), bytes(8))
    shard.write_bytes(content)
    options = {"batch_size": 4, "drop_last": True, "transform": transform}
    loader = sp.Loader(sp.Stream(data, max_errors=3, **options), num_workers=1)
    batches = list(loader)

    assert real_keys(batches) == [f"s{n}" for n in range(24) if n not in (5, 6, 17)]
    for batch in batches:
        assert len(batch["number"]) == 4 and batch["input_ids"][:, 0].equal(batch["number"].int())
        assert batch["input_ids_lengths"].tolist() == [length_of(n) for n in batch["number"]]
    assert (loader.stats()["damaged"], loader.stats()["skipped"]) == (3, 0)
    with pytest.raises(sp.ShardpipeError, match="max_errors=2"):
        list(sp.Stream(data, max_errors=2, **options))


def test_an_undecodable_image_is_damage_and_a_decoders_skip_is_not(tmp_path):
    def caption(data):
        if not data:
            raise sp.Skip
        return data.decode()

    good = picture("JPEG")
    samples = [(good, b"a"), (good[:-40], b"b"), (good, b""), (good, b"d")]
    members = [
        (f"{n}.{e}", v)
        for n, pair in enumerate(samples)
        for e, v in zip(("jpg", "txt"), pair, strict=True)
    ]
    data = sp.open(write_tar(tmp_path / "a.tar", members)).decode({"image": "pil", "txt": caption})
    loader = sp.Loader(sp.Stream(data, batch_size=4, max_errors=1), num_workers=0)

    assert [batch["txt"] for batch in loader] == [["a", "d"]]
    assert (loader.stats()["damaged"], loader.stats()["skipped"]) == (1, 1)


@pytest.mark.parametrize("option", ["collate_fn", "batch_transform", "device_transform"])
def test_a_whole_batch_cannot_be_skipped(data, option):
    def refuse(_):
        raise sp.Skip

    with pytest.raises(sp.ShardpipeError, match="only single samples"):
        list(sp.Stream(data, batch_size=4, **{option: refuse}))
