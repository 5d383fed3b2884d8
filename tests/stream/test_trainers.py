"""Real trainers on two processes, running the scripts of docs/distributed.md."""

import functools
import json
import re

import pytest
import torch

from tests.corpora import librispeech_tree
from tests.helpers import eventually, numbered
from tests.jobs import launched, torchrun
from tests.tars import write_tar
from tests.trainers.runs import EPOCHS, SAMPLES, STEPS

pytestmark = pytest.mark.slow

TRAINERS = {
    "ddp": "pytorch",
    "stateful, no workers": "pytorch",
    "stateful, workers": "pytorch",
    "stateful, persistent workers": "pytorch",
    "lightning": "lightning",
    "lightning, epoch end": "lightning",
    "lightning, before validation": "lightning",
    "lightning, after validation": "lightning",
    "lightning, max_steps, epoch end": "lightning",
    "lightning, max_epochs, steps": "lightning",
    "accelerate": "hugging_face",
    "trainer": "hugging_face",
    "trainer, accumulating": "hugging_face",
    "trainer, two methods": "hugging_face",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Both ranks' reports of a job, which is launched once as starting is slow."""

    @functools.cache
    def run(job):
        if job == "hugging_face":
            pytest.importorskip("transformers", minversion="5.25")  # for TrainerMixin
        folder = tmp_path_factory.mktemp(job)
        numbered(folder / "data", SAMPLES, shard_size="200kB")
        torchrun(folder, "tests.trainers.rank", job)
        return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]

    return run


@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_sample_comes_once_in_each_shuffled_epoch(reports, trainer):
    lanes = [report[trainer]["unbroken"]["batches"] for report in reports(TRAINERS[trainer])]
    assert [len(lane) for lane in lanes] == [EPOCHS * STEPS] * 2
    epochs = [
        [number for lane in lanes for batch in lane[start : start + STEPS] for number in batch]
        for start in range(0, EPOCHS * STEPS, STEPS)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS


@pytest.mark.parametrize("trainer", TRAINERS)
def test_resumed_runs_see_the_same_batches_and_reach_the_same_weights(reports, trainer):
    for report in reports(TRAINERS[trainer]):
        runs = report[trainer]
        assert len(runs) > 1 and all(runs["unbroken"]["weights"])
        for plan, run in runs.items():
            assert run == runs["unbroken"], plan


def test_evaluation_leaves_out_the_filler(reports):
    assert [report["evaluation"] for report in reports("pytorch")] == [[True, False, False]] * 2


def test_gather_gives_every_rank_each_sample_once(reports):
    for report, own in zip(reports("pytorch"), (["s0", "s1", "s2"], ["s3", "s4"]), strict=True):
        gathered = report["gathered"]
        for split, numbers in {"strided": [0, 2, 4, 1, 3], "contiguous": [0, 1, 2, 3, 4]}.items():
            assert gathered[split] == {
                "key": [f"s{number}" for number in numbers],
                "more": {"array": ["int64", [5], numbers]},
                "tensor": ["torch.int64", [5], [2 * number for number in numbers]],
                "rows": numbers,
            }
        assert gathered["own group"] == own
        assert "[[3, 1], [2, 2]]" in gathered["widths"] and "list(tensor)" in gathered["widths"]


def test_accelerate_is_refused_a_dataloader_in_every_mode(reports):
    first, second = (report["prepared"] for report in reports("hugging_face"))
    assert (len(first), len(second)) == (8, 4)
    for case, outcome in [*first.items(), *second.items()]:
        if case.startswith("shard") and case.endswith("batches"):
            # Accelerate itself fails on batch_size=None here, before it asks the stream.
            assert outcome.startswith("TypeError") and "NoneType" in outcome, case
        else:
            assert outcome.startswith("UsageError") and "Accelerate would split" in outcome, case


def test_accelerate_leaves_a_loader_alone(reports):
    assert all(report["passes through"] for report in reports("hugging_face"))


def test_the_demo_killed_mid_epoch_on_two_ranks_resumes_to_the_same_weights(tmp_path, run_cli):
    librispeech_tree(tmp_path, speakers=3, utterances=14, seconds=(0.8, 1.2))
    run_cli("convert", "librispeech", tmp_path, tmp_path / "shards", "--shard-size", "200kB")
    options = ["shards/dev-clean", "--epochs", 3, "--checkpoint-every", 1, "--checkpoint"]
    whole, killed = tmp_path / "whole.pt", tmp_path / "killed.pt"
    output = torchrun(tmp_path, "shardpipe.demo.train", *options, whole)
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    # 84 samples in batches of 8 are 6 steps for each of two ranks.
    assert last < first and torch.load(whole)["optimizer"]["state"][0]["step"] == 3 * 6

    with launched(tmp_path, "tests.trainers.stalling_demo", *options, killed) as job:
        assert eventually(killed.exists, 120)
        sockets = [each for p in (job, *job.children()) for each in p.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert torch.load(killed)["loader"]["step"] == 1
    assert "Resumed" in torchrun(tmp_path, "shardpipe.demo.train", *options, killed)
    expected, actual = (torch.load(each)["model"] for each in (whole, killed))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_dirty_image_text_shards_train_a_contrastive_step_and_resume(shared, tmp_path, run_cli):
    photos = [path.read_bytes() for path in sorted(shared.glob("coco/*2017/*.jpg"))]
    members, sound = [], []
    for n in range(106):  # 96 have a caption, which is six full steps of two ranks
        key, photo = f"{n:09d}", photos[n % len(photos)]
        captioned, cut, rejected = n % 10 != 9, n % 13 == 5, n % 7 == 3
        caption = b"x" if rejected else b"photo number %d here" % (n % len(photos))
        members += [(f"{key}.jpg", photo[: len(photo) // 2] if cut else photo)]
        members += [(f"{key}.json", json.dumps({"key": key, "status": "success"}).encode())]
        members += [(f"{key}.txt", caption)] if captioned else []
        sound += [key] if captioned and not cut and not rejected else []
    for shard, digits in enumerate(("012", "3456", "789")):
        own = [each for each in members if each[0][8] in digits]
        write_tar(tmp_path / f"laion/{shard:05d}.tar", own)
    run_cli("index", tmp_path / "laion")
    with launched(tmp_path, "tests.trainers.clip", "laion") as job:
        assert job.wait(240) == 0, (tmp_path / "log").read_text()
    ranks = [json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in range(2)]

    for whole, resumed in ranks:
        assert [len(set(keys)) for keys, _, _ in whole["steps"]] == [8] * 12
        assert resumed["steps"] == whole["steps"][3:]
        assert resumed["weights"] == whole["weights"] == ranks[0][0]["weights"]
    for epoch in (slice(6), slice(6, 12)):
        steps = [step for whole, _ in ranks for step in whole["steps"][epoch]]
        pairs = [pair for keys, fillers, _ in steps for pair in zip(keys, fillers, strict=True)]
        assert sorted(key for key, filler in pairs if not filler) == sound
        assert {key for key, _ in pairs} == set(sound)
    lost = {
        name: sum(whole["stats"][name] for whole, _ in ranks) for name in ("damaged", "skipped")
    }
    assert lost == {"damaged": 2 * 8, "skipped": 2 * (96 - 8 - len(sound))}
    assert "disagree" not in (tmp_path / "log").read_text()
