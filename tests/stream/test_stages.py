"""The stages after the collate, and decoding that the first transform takes over."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.dataset import codecs
from tests.helpers import numbered, plain


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 40, lengths=[3000] * 40)


def drawing(batch):
    draws = [random.random(), np.random.rand(), torch.rand(1).item(), sp.context().rng.random()]
    return {**batch, "draws": [*batch.get("draws", []), *draws]}


def test_batch_stages_are_seeded_apart_and_alike_under_every_executor(data):
    options = {"batch_transform": [drawing, drawing], "device_transform": drawing}
    stream = sp.Stream(data, batch_size=8, **options)
    random.seed(1)
    batches, after = list(stream), random.random()
    draws = [each for batch in batches for each in batch["draws"]]

    assert len(set(draws)) == 5 * 12 and after == random.Random(1).random()
    for executor in (sp.Loader(stream, num_workers=2), DataLoader(stream, None, num_workers=2)):
        assert plain(list(executor)) == plain(batches)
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
    monkeypatch.delitem(codecs._CODECS, "array")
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
