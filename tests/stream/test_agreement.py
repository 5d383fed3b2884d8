"""Ranks that differ are stopped, and ranks that only do things of their own are not."""

import itertools
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardpipe as sp
from tests.helpers import numbered

RANKS = 3
#: What the last rank does differently, and what the error then names.
DIFFERENCES = {
    "seed": "seed is",
    "data": "data is",
    "batch_size": "batch_size is",
    "version": "version is",
    "epoch": "the epoch is",
    "two looks": "the first step is",
    "stock workers": "seed is",
    "second stream": "seed is",
    "no collectives": "seed is",
}
HARMLESS = ["nothing", "unused seed", "unsplit", "look", "preview", "own stream", "runs ahead"]


def make(data, **options):
    stream = sp.Stream(data, **{"batch_size": 2, "shuffle": True, **options})
    return sp.Loader(stream, num_workers=0)


def loop(case, odd, folder, meet):
    """Return an epoch's batches as a rank gets them, with whatever it does beside them."""
    data = sp.open(folder / "data", version=1 + (odd and case == "version"))
    data = data.take(range(odd, 59 + odd)) if case == "data" else data
    options = {
        "batch_size": {"batch_size": 2 + odd},
        "unused seed": {"shuffle": False, "seed": odd},
        "unsplit": {"world_size": 1, "seed": odd},
        **{name: {"seed": odd} for name in ("seed", "stock workers", "no collectives")},
    }
    if odd and case in ("preview", "runs ahead"):
        for _ in make(data.take(range(30)), batch_size=1):
            if case == "runs ahead":
                meet.wait(60)
    loader = make(data, **options.get(case, {}))
    loader.set_epoch(odd * (case == "epoch"))
    for _ in range(odd * {"look": 1, "two looks": 2}.get(case, 0)):
        next(iter(loader))
    if case == "second stream" or (odd and case == "own stream"):
        return zip(loader, make(data, seed=5 + odd), strict=True)
    return DataLoader(loader.dataset, None, num_workers=1) if case == "stock workers" else loader


def run_rank(rank, folder, meet, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    outcomes, odd = {}, int(rank == RANKS - 1)
    for case in [*DIFFERENCES, *HARMLESS]:
        steps, pending = 0, []
        try:
            for _ in itertools.islice(loop(case, odd, folder, meet), 10):
                steps += 1
                if case == "runs ahead":  # as under NCCL, where the host does not wait
                    pending.append(dist.all_reduce(torch.ones(1), async_op=True))
                    odd or meet.wait(60)
                else:
                    meet.wait(60) if case == "no collectives" else dist.barrier()
            outcomes[case] = steps, ""
        except sp.ShardpipeError as error:
            outcomes[case] = steps, str(error)
        dist.barrier()
    results.put(outcomes)
    dist.barrier()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    numbered(folder / "data", 60)
    sp.update(folder / "data", [{"__key__": "s0", "number": 9}])
    context = multiprocessing.get_context("fork")
    meet, results = context.Barrier(RANKS), context.Queue()
    ranks = [
        context.Process(target=run_rank, args=(n, folder, meet, results)) for n in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    try:
        return [results.get(timeout=120) for _ in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


@pytest.mark.slow
@pytest.mark.parametrize("case", DIFFERENCES)
def test_every_rank_raises_at_the_same_step_and_names_the_difference(outcomes, case):
    for steps, message in (each[case] for each in outcomes):
        assert steps == 2 and DIFFERENCES[case] in message


@pytest.mark.slow
@pytest.mark.parametrize("case", HARMLESS)
def test_a_correct_job_is_not_stopped(outcomes, case):
    assert [each[case] for each in outcomes] == [(10, "")] * RANKS
