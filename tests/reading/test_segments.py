"""Datasets whose samples are segments of stored arrays."""

import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import shardpipe as sp
from shardpipe.errors import DamagedSampleError
from tests.feature_corpora import (
    SIZE,
    WIDTH,
    assert_items,
    converted_segments,
    expected_batch,
    mels,
    pickle_converter,
)


@pytest.fixture
def convert(tmp_path, run_cli):
    return pickle_converter(run_cli, tmp_path)


@pytest.fixture
def segments(convert, tmp_path):
    return converted_segments(convert, tmp_path)


def test_items_are_the_pairs_in_every_view(segments):
    data, arrays, pairs = segments
    assert_items(data, arrays, pairs)
    assert_items(data, arrays, pairs)  # now from arrays that are already verified
    assert data.index.to_pylist() == [{"key": n, "length": SIZE, "start": s} for n, s in pairs]
    assert_items(data.where(pc.field("start") > 2), arrays, [p for p in pairs if p[1] > 2])
    assert_items(data.sort_by("key"), arrays, sorted(pairs, key=lambda pair: pair[0]))
    assert_items([data.get(pairs[0][0]), data[-1]], arrays, [pairs[0], pairs[-1]])
    assert_items(pickle.loads(pickle.dumps(data.take([3, 3]))), arrays, [pairs[3]] * 2)
    batch = next(iter(sp.Stream(data, max_batch_length=3 * SIZE)))
    assert batch["features"].shape == (3, SIZE, WIDTH) and "features_lengths" not in batch


def test_segment_batches_that_were_read_together_are_tensors_of_their_own(segments):
    data, *_ = segments
    batches = [batch["features"] for batch in sp.Stream(data, batch_size=4)]
    batches[0].mul_(2)

    assert all(each.untyped_storage().nbytes() == each.nbytes for each in batches)
    assert [each._version for each in batches[:2]] == [1, 0]


def test_lists_and_mixtures_of_segments_read_each_source(segments, convert, tmp_path):
    data, arrays, pairs = segments
    others = mels(seed=2)
    convert({k: {"features": v, "n": len(v)} for k, v in others.items()}, pairs, out="b")
    convert(others, pairs, out="c")
    assert sp.open(tmp_path / "b")[0]["n"] == len(others[pairs[0][0]])
    both = sp.open([tmp_path / "out", tmp_path / "c"])
    seen = []
    for batch in sp.Stream(both, batch_size=7, shuffle=True):
        for index, item in zip(batch["__index__"].tolist(), batch["features"], strict=True):
            name, start = pairs[index % 50]
            assert item.tolist() == (arrays, others)[index // 50][name][start:][:SIZE].tolist()
            seen.append(index)
    assert sorted(seen) == list(range(100))
    mixture = sp.mix([(data, 1), (sp.open(tmp_path / "b"), 1)])
    batches = sp.recipes.voice_conversion(mixture, train=True, batch_size=7)
    wanted = expected_batch(arrays, pairs, 1) + expected_batch(others, pairs, 1)
    assert sorted(torch.cat(list(batches)).tolist()) == sorted(wanted)


def test_a_damaged_array_costs_just_its_own_segments(segments, tmp_path):
    _, arrays, pairs = segments
    name = pairs[0][0]
    for shard in (tmp_path / "out").glob("*.tar"):
        shard.write_bytes(shard.read_bytes().replace(arrays[name][-1].tobytes(), bytes(4 * WIDTH)))
    data = sp.open(tmp_path / "out")
    with pytest.raises(DamagedSampleError, match=name):
        list(sp.recipes.voice_conversion(data, train=False, batch_size=10))
    batches = sp.recipes.voice_conversion(data, train=False, batch_size=10, max_errors=50)
    kept = [pair for pair in pairs if pair[0] != name]
    assert torch.cat(list(batches)).tolist() == expected_batch(arrays, kept, 1)


def test_segments_stream_from_a_bucket(segments, minio, bucket, tmp_path):
    _, arrays, pairs = segments
    data = sp.open(minio.upload(tmp_path / "out", f"{bucket}/out"), cache_dir=tmp_path / "cache")
    batches = sp.recipes.voice_conversion(data, train=True, batch_size=7)
    assert sorted(torch.cat(list(batches)).tolist()) == sorted(expected_batch(arrays, pairs, 1))


@pytest.mark.parametrize("longer", [0, 40], ids=["same size", "larger"])
@pytest.mark.parametrize("how", ["in place", "renamed"])
def test_segments_of_a_replaced_shard_are_never_delivered(
    segments, convert, tmp_path, monkeypatch, how, longer
):
    monkeypatch.setattr("shardpipe.system.descriptor_allowance", lambda: 2)  # files are reopened
    data, arrays, pairs = segments
    assert_items(data, arrays, pairs)
    convert(
        {k: np.ones((len(v) + longer, WIDTH), v.dtype) for k, v in arrays.items()}, pairs, out="b"
    )
    shard, other = (tmp_path / name / "shard-000000.tar" for name in ("out", "b"))
    shard.write_bytes(other.read_bytes()) if how == "in place" else other.replace(shard)
    loader = sp.Loader(sp.Stream(data, batch_size=5, max_errors=50), num_workers=0)

    assert not any((batch["features"] == 1).any() for batch in loader)
    assert 0 < loader.stats()["damaged"] < 50


def test_a_shard_that_was_only_touched_still_serves_its_segments(segments, tmp_path):
    data, arrays, pairs = segments
    assert_items(data, arrays, pairs)
    (tmp_path / "out/shard-000000.tar").touch()
    assert_items(data, arrays, pairs)
    with pytest.raises(sp.ShardpipeError, match="holds segments"):
        data.decode({"features": "bytes"})
