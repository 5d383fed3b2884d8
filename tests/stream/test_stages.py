"""The stages after the collate, and decoding that the first transform takes over."""

import functools
import json
import os
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from tests.helpers import numbered, plain


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 40, lengths=[3000] * 40)


def drawing(batch):
    draws = [random.random(), np.random.rand(), torch.rand(1).item(), sp.context().rng.random()]
    return {**batch, "draws": [*batch.get("draws", []), *draws]}


@pytest.mark.slow
def test_batch_stages_are_seeded_apart_and_alike_under_every_executor(data):
    options = {"batch_transform": [drawing, drawing], "device_transform": drawing}
    stream = sp.Stream(data, batch_size=8, **options)
    random.seed(1)
    batches, after = list(stream), random.random()
    draws = [each for batch in batches for each in batch["draws"]]

    assert len(set(draws)) == 5 * 12 and after == random.Random(1).random()
    for executor in (sp.Loader(stream, num_workers=2), DataLoader(stream, None, num_workers=2)):
        stream.set_epoch(0)
        assert plain(list(executor)) == plain(batches)
    stream.set_epoch(0)
    moved = sp.Loader(stream, num_workers=1, device="meta", device_transform=drawing)
    assert [batch["draws"][:12] for batch in moved] == [batch["draws"] for batch in batches]
    assert not set(draws) & {each for batch in moved for each in batch["draws"]}


@pytest.mark.parametrize(("device", "in_trainer"), [(None, False), ("cpu", False), ("meta", True)])
def test_only_a_device_transform_with_a_device_runs_in_the_trainer(data, device, in_trainer):
    stream = sp.Stream(
        data,
        batch_size=40,
        batch_transform=lambda batch: (batch["number"], os.getpid()),
        device_transform=lambda batch: (batch[0].device.type, batch[1], os.getpid()),
    )
    ((where, first, second),) = sp.Loader(stream, num_workers=1, device=device)

    assert where == (device or "cpu") and first != os.getpid()
    assert (second == os.getpid()) == in_trainer


def test_a_batch_transform_keeps_the_gather_of_whole_batches(data, monkeypatch):
    monkeypatch.setattr("shardpipe.codecs.array.Array.decode", None)
    stream = sp.Stream(data, batch_size=20, batch_transform=lambda batch: batch["input_ids"][:, 0])

    assert torch.cat(list(stream)).tolist() == list(range(40))


def test_what_a_batch_transform_keeps_is_never_overwritten(data):
    kept = []

    def remember(batch):
        kept.append(batch["input_ids"])
        return [int(each[0, -1]) for each in kept]

    stream = sp.Stream(data, batch_size=2, batch_transform=remember)
    assert list(sp.Loader(stream, num_workers=1))[-1] == list(range(0, 40, 2))


def test_a_subclass_of_collate_gets_a_list_of_samples(data):
    class Backwards(sp.Collate):
        def __call__(self, samples):
            samples.sort(key=lambda sample: -sample["number"])
            return super().__call__(samples)

    batch = next(iter(sp.Stream(data, batch_size=3, collate_fn=Backwards())))
    assert batch["number"].tolist() == [2, 1, 0] and "input_ids_lengths" in batch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_transform": dict}, "batch_transform needs batches"),
        ({"batch_size": 2, "batch_transform": 3}, "batch_transform is 3"),
        ({"batch_size": 2, "batch_transform": print}, "batch of 's0', 's1': it returned None"),
        (
            {"batch_size": 2, "batch_transform": lambda b: b["x"]},
            "batch_transform failed.*KeyError",
        ),
    ],
)
def test_mistakes_name_the_stage(data, options, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        list(sp.Stream(data, **options))


def test_a_crop_that_comes_first_decodes_only_its_rows(tmp_path):
    data = sp.write(({"features": torch.randn(500, 4)} for _ in range(3)), tmp_path)
    crop = sp.speech.RandomCrop(10)
    first, later = (list(sp.Stream(data, transform=each)) for each in (crop, [dict, crop]))

    assert plain(first) == plain(later)
    assert [s[0]["features"].untyped_storage().nbytes() for s in (first, later)] == [160, 8000]


def test_a_batch_transform_may_reuse_its_buffer(tmp_path):
    data, buffer = numbered(tmp_path, 400), torch.empty(4, dtype=torch.int64)
    stream = sp.Stream(data, batch_size=4, batch_transform=lambda b: buffer.copy_(b["number"]))
    with sp.Loader(stream, num_workers=1) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(400))


def test_a_function_that_wraps_a_built_in_gets_plain_samples(tmp_path):
    data, crop = numbered(tmp_path, 7, lengths=[9] * 7), sp.speech.RandomCrop(5, "input_ids")

    @functools.wraps(crop)
    def doubled(sample):
        return crop({**sample, "input_ids": sample["input_ids"] * 2})

    class Counting(sp.Collate):
        @functools.wraps(sp.Collate.__call__)
        def __call__(self, samples):
            return {**super().__call__(samples), "count": len(samples)}

    (batch,) = sp.Stream(data, batch_size=7, transform=doubled, collate_fn=Counting())
    assert batch["count"] == 7 and batch["input_ids"].tolist() == [[2 * n] * 5 for n in range(7)]


def test_a_repeated_segment_passes_an_in_place_transform_once(tmp_path, run_cli):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": np.full((9, 2), 100, np.float32)}))
    (tmp_path / "a.json").write_text(json.dumps([["a", start] for start in range(4)]))
    cut = "--index", tmp_path / "a.json", "--segment-size", 2
    run_cli("convert", "pickle", tmp_path / "a.pkl", tmp_path / "out", *cut)

    def only_one(sample):
        if sample["__index__"] != 2:
            raise sp.Skip
        sample["features"] += 1
        return sample

    (batch,) = sp.Stream(
        sp.open(tmp_path / "out"), batch_size=4, drop_last=True, transform=only_one
    )
    assert batch["features"].shape == (4, 2, 2) and batch["features"].unique().tolist() == [101]


def test_images_of_two_scales_are_not_stacked():
    with pytest.raises(sp.ShardpipeError, match="scales differ"):
        sp.Collate()([{"image": torch.ones(3, 2, 2)}, {"image": torch.ones(3, 2, 2).byte()}])
