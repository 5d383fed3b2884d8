"""`gather` in one process. tests/stream/test_trainers.py has it on two."""

from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardpipe as sp
from tests.helpers import numbered, plain

BATCH = {"__filler__": torch.tensor([False, True, False])}


def test_without_a_process_group_only_the_fillers_go():
    values = {"a": torch.arange(6.0, requires_grad=True).reshape(3, 2), "b": ["x", "y", "z"]}
    gathered = sp.gather(BATCH, values)

    assert plain(gathered) == plain({"a": torch.tensor([[0.0, 1], [4, 5]]), "b": ["x", "z"]})
    assert not gathered["a"].requires_grad
    assert sp.gather({"__filler__": [True]}, torch.ones(1, 4)).shape == (0, 4)


def test_a_single_sample_is_a_batch_of_one():
    assert [sp.gather({"__filler__": filler}, ["x"]) for filler in (False, True)] == [["x"], []]


def test_a_batch_whose_copies_share_their_contents_is_not_changed():
    class Batch(UserDict):
        def __copy__(self):  # as with any mapping that wraps a dict and does not define this
            return self

    batch = Batch(BATCH)
    sp.gather(batch, [1, 2, 3])

    assert batch["__filler__"] is BATCH["__filler__"]


@pytest.mark.parametrize(
    ("batch", "values", "message"),
    [
        ({"input_ids": torch.ones(3)}, [1, 2, 3], "needs the batch's '__filler__'"),
        (BATCH, {"loss": torch.tensor(1.0)}, r"values\['loss'\] has the shape \[\]"),
        (BATCH, [1, 2], r"values has the shape \[2\], and the batch has 3 samples"),
        (BATCH, "abc", "values is a str"),
    ],
)
def test_what_cannot_be_matched_to_samples_is_refused(batch, values, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.gather(batch, values)


def test_a_rank_without_its_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sp.ShardpipeError, match="only this rank's samples"):
        sp.gather(BATCH, [1, 2, 3])


def rebuilt(old):
    return {"x": old["number"] if "number" in old else old["x"]}


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("stage", ["transform", "batch_transform", "device_transform", "all"])
def test_fillers_stay_marked_when_a_transform_builds_a_new_dict(tmp_path, stage, workers):
    data, found = numbered(tmp_path, 5), []
    stages = ["transform", "batch_transform", "device_transform"] if stage == "all" else [stage]
    options = {"batch_size": 2, "world_size": 2, "split": "contiguous"}
    for rank in range(2):
        stream = sp.Stream(data, rank=rank, **options, **dict.fromkeys(stages, rebuilt))
        stock = DataLoader(stream, None, num_workers=1)
        for batch in stock if workers else sp.Loader(stream, num_workers=0, device="cpu"):
            found += sp.gather(batch, batch["x"]).tolist()
            torch.save(batch, tmp_path / "batch.pt")
            assert list(torch.load(tmp_path / "batch.pt")) == ["x"] + ["__filler__"] * (
                len(found) == 5 and len(batch["x"]) == 1
            )

    assert found == [0, 1, 2, 3, 4]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_nccl_carries_lists_and_tensors_from_either_device(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for device in ("cuda", "cpu"):
            batch = {"__filler__": BATCH["__filler__"].to(device)}
            gathered = sp.gather(batch, {"a": torch.arange(3, device=device), "b": list("xyz")})
            assert gathered["a"].is_cpu and gathered["a"].tolist() == [0, 2]
            assert gathered["b"] == ["x", "z"]
    finally:
        dist.destroy_process_group()
