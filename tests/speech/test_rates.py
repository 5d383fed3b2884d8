"""Several sample rates never reach one feature transform or one batch."""

import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe import speech
from shardpipe.codecs.files import audio
from shardpipe.format.parts import StoredTable

BOTH = "at 8,000 Hz and at 16,000 Hz"
MEL = speech.LogMel()  # shared, since each stream judges the rates afresh


def recordings(folder, rates):
    return sp.write([{"wav": audio.encode(np.zeros(r // 10), r, "wav")} for r in rates], folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recordings(tmp_path_factory.mktemp("rates"), [8000, 16000] * 2)


def at(data, rate):
    return data.where(pc.field("sample_rate") == rate)


def unchanged(sample):
    return sample


def resampled(sample):
    return speech.Resample()(sample)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        {"max_batch_length": 1, "transform": [speech.RandomCrop(99, "audio"), speech.Int16()]},
        {"batch_size": 2, "collate_fn": sp.Collate(drop="sample_rate")},
        {"transform": MEL},
        {"transform": [speech.SpeedPerturb(), speech.MFCC(), resampled]},
        {"batch_size": 1, "transform": speech.TensorFlowMFCC()},
        {"batch_size": 2, "group_by": "sample_rate", "device_transform": MEL},
    ],
)
def test_what_the_index_shows_is_refused_at_construction(data, options):
    for each in (data, sp.mix([(at(data, 8000), 1), (at(data, 16000), 1)])):
        with pytest.raises(sp.ShardpipeError, match=f"{BOTH}.*Resample"):
            sp.Stream(each, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 1},
        {"batch_size": 2, "group_by": "sample_rate"},
        {"batch_size": 2, "collate_fn": sp.Collate(lists=["audio"])},
        {"batch_size": 2, "collate_fn": list},
        {"batch_size": 2, "collate_fn": lambda samples: sp.Collate()([*map(resampled, samples)])},
        {"batch_size": 2, "transform": [speech.Resample(), MEL]},
        {"batch_size": 2, "transform": resampled, "device_transform": MEL},
    ],
)
def test_correct_jobs_on_several_rates_run(data, options):
    assert len(list(sp.Stream(data, **options))) == 4 // options.get("batch_size", 1)


def test_only_the_audio_that_is_read_and_decoded_counts(data):
    for each in (at(data, 8000), at(data, 16000), sp.weighted(data, [1, 0, 1, 0])):
        assert list(sp.Stream(each, batch_size=2, shuffle=True, transform=MEL))
    for each in (data.decode({"audio": "bytes"}), data.decode({"audio": "raw"})):
        assert list(sp.Stream(each, batch_size=2))
    assert list(sp.Stream(data.select_fields(["sample_rate"]), batch_size=2))


@pytest.mark.parametrize(
    "run",
    [
        lambda stream: pickle.loads(pickle.dumps(stream)),
        lambda stream: sp.Loader(stream, num_workers=2),
        lambda stream: DataLoader(stream, batch_size=None, num_workers=2),
        pytest.param(
            lambda stream: sp.Loader(stream, num_workers=2, multiprocessing_context="spawn"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_second_rate_is_refused_also_if_each_worker_meets_only_one(data, run):
    stream = sp.Stream(data.take([0, 1]), batch_size=1, transform=[unchanged, MEL])
    with pytest.raises(sp.ShardpipeError, match=f"LogMel would get audio {BOTH}"):
        list(run(stream))


def test_equal_transforms_may_each_have_a_rate_of_their_own(data):
    wide, narrow, halve = speech.LogMel(), speech.LogMel(), speech.Resample(8000)

    def both(sample):
        return [len(each["features"]) for each in (wide(sample), narrow(halve(sample)))]

    assert len(list(sp.Stream(at(data, 16000), transform=both))) == 2


def test_what_only_the_batches_show_is_refused(data):
    with pytest.raises(sp.ShardpipeError, match=f"One batch would hold audio {BOTH}"):
        list(sp.Stream(data, batch_size=2, transform=unchanged))
    grouped = sp.Stream(data, batch_size=2, group_by="sample_rate")
    with pytest.raises(sp.ShardpipeError, match=f"LogMel would get audio {BOTH}"):
        list(sp.Loader(grouped, num_workers=0, device_transform=MEL))


@pytest.mark.parametrize("name", ["LogMel", "MFCC", "LogSpectrogram", "PowerSpectrogram"])
def test_outside_a_stream_a_transform_keeps_to_its_first_rate(name):
    transform = getattr(speech, name)()
    transform({"audio": torch.zeros(1000), "sample_rate": 16000})
    with pytest.raises(sp.ShardpipeError, match=f"{name} would get audio {BOTH}"):
        transform({"audio": torch.zeros(1000), "sample_rate": 8000})


def test_a_very_large_index_is_only_sampled(tmp_path, small_limits, monkeypatch):
    recordings(tmp_path, [8000] * 600 + [16000] * 600)
    data = sp.open(tmp_path)
    monkeypatch.setattr(StoredTable, "scan", None)
    with pytest.raises(sp.ShardpipeError, match=BOTH):
        sp.Stream(data, batch_size=2)
