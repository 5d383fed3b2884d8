"""No silent loss: a damaged shard is an error that names shard and key."""

import io
import tarfile

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipe as sp
from tests.helpers import ending_workers, numbered, plain, real_keys
from tests.tars import write_tar

SHARD = "shard-000000.tar"


def members(folder, key):
    with tarfile.open(folder / SHARD) as archive:
        return [each for each in archive if each.name.startswith(f"{key}.")]


def flip(folder, offset):
    data = bytearray((folder / SHARD).read_bytes())
    data[offset] ^= 1
    (folder / SHARD).write_bytes(data)


def cut(folder, size):
    with (folder / SHARD).open("r+b") as file:
        file.truncate(size)


def spoil(folder, *keys):
    for key in keys:
        flip(folder, members(folder, key)[0].offset_data + 128)


READERS = {
    "map-style": lambda data: list(data),
    "columns": lambda data: list(sp.Stream(data, batch_size=4)),
    "samples": lambda data: list(sp.Stream(data, transform=dict)),
    "Loader": lambda data: list(sp.Loader(sp.Stream(data, batch_size=4), num_workers=2)),
    "DataLoader": lambda data: list(DataLoader(sp.Stream(data, batch_size=4), None, num_workers=2)),
}
FAULTS = {
    "cut at a header": lambda folder, first, second: cut(folder, first.offset),
    "cut between members": lambda folder, first, second: cut(folder, second.offset),
    "cut in a payload": lambda folder, first, second: cut(folder, first.offset_data + 130),
    "one byte changed": lambda folder, first, second: flip(folder, second.offset_data + 3),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("fault", FAULTS)
def test_damage_names_shard_and_key(tmp_path, fault, reader):
    data = numbered(tmp_path, 10)
    FAULTS[fault](tmp_path, *members(tmp_path, "s6"))
    with (
        pytest.raises(sp.ShardpipeError, match=f"{SHARD} is damaged at sample 's6'"),
        ending_workers(),
    ):
        READERS[reader](data)


def test_a_shard_cut_during_the_epoch_is_an_error_and_no_crash(tmp_path):
    batches = iter(sp.Stream(numbered(tmp_path, 10, lengths=[200_000] * 10), batch_size=5))
    next(batches)
    cut(tmp_path, 0)
    with pytest.raises(sp.ShardpipeError, match="'s5'"):
        next(batches)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.sampled_from([SHARD, "index-00000.parquet"]),
    st.floats(0, 1, exclude_max=True),
    st.booleans(),
)
def test_no_change_to_a_file_alters_a_sample_silently(tmp_path_factory, name, where, truncate):
    folder = tmp_path_factory.mktemp("damage")
    expected = plain(list(numbered(folder, 3, lengths=[90, 90, 90])))
    data = bytearray((folder / name).read_bytes())
    data[int(where * len(data))] ^= 0x10
    (folder / name).write_bytes(data[: int(where * len(data))] if truncate else data)
    try:
        outcome = plain(list(sp.open(folder)))
    except sp.ShardpipeError as error:
        outcome = str(error)
    assert outcome == expected or f"{name} is damaged" in outcome


def test_audio_shorter_than_its_header_says_is_an_error(tmp_path):
    buffer, noise = io.BytesIO(), np.random.default_rng(0).integers(-999, 999, 30000, np.int16)
    soundfile.write(buffer, noise, 16000, format="FLAC")
    data = sp.open(write_tar(tmp_path / SHARD, [("half.flac", buffer.getvalue()[:20000])]))
    with pytest.raises(sp.ShardpipeError, match=f"{SHARD}.*'half'.*30,000"):
        data[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_drops_and_logs_and_keeps_the_steps(tmp_path, caplog, workers):
    data = numbered(tmp_path, 8)
    spoil(tmp_path, "s2", "s3", "s7")
    loader = sp.Loader(sp.Stream(data, batch_size=2, max_errors=3), num_workers=workers)
    for _ in range(2):  # the allowance is per epoch
        batches = list(loader)
        assert real_keys(batches) == ["s0", "s1", "s4", "s5", "s6"]
        assert [batch["__filler__"].tolist() for batch in batches][1::2] == [[True], [False]]
    assert sum("'s3'" in record.message for record in caplog.records) == 2
    assert loader.stats()["damaged"] == 6

    with pytest.raises(sp.ShardpipeError, match=r"'s7'.*max_errors=2"):
        list(sp.Loader(sp.Stream(data, batch_size=2, max_errors=2), num_workers=workers))


def test_a_dataset_with_no_sound_sample_is_an_error_whatever_max_errors(tmp_path):
    data = numbered(tmp_path, 3)
    cut(tmp_path, 0)
    with pytest.raises(sp.ShardpipeError, match="No sound sample"):
        list(sp.Stream(data, batch_size=2, max_errors=99))


def test_unselected_fields_are_not_read(tmp_path):
    data = numbered(tmp_path, 4)
    spoil(tmp_path, "s0", "s1", "s2", "s3")
    (batch,) = sp.Stream(data.select_fields(["number"]), batch_size=4)

    assert batch["number"].tolist() == [0, 1, 2, 3] and "input_ids" not in batch
