"""Launchers' variables, start methods, and what a worker must leave alone."""

import gc
import io
import multiprocessing
import os
import re
import signal
import struct
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import pytest
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe import system
from shardpipe.writing.engines import LocalWorkers
from tests.helpers import numbered

# What each launcher gives the second process on a node, in a job of 8 a node unless it says otherwise.
TORCHRUN = "RANK=1 LOCAL_RANK=1 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8"
DEEPSPEED = "RANK=1 LOCAL_RANK=1 WORLD_SIZE=16 LOCAL_SIZE=8 CROSS_SIZE=2"
LIGHTNING = "LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=16"
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=8"
)
MPICH = "PMI_RANK=1 PMI_SIZE=16 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=8"
SBATCH = (
    "SLURM_NTASKS=16 SLURM_NTASKS_PER_NODE=8 SLURM_TASKS_PER_NODE=8(x2) SLURM_PROCID=0 "
    "SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_CPUS_ON_NODE=64 SLURM_CPUS_PER_TASK=8"
)
SRUN = (
    "SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_PROCID=1 "
    "SLURM_LOCALID=1 SLURM_NODEID=0 SLURM_CPUS_ON_NODE=64"
)
ONE_TASK = f"{SBATCH} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1"
TASK_A_NODE = f"{SBATCH} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 12)


@pytest.fixture
def launch(monkeypatch):
    def launch(variables, *, cores=64, gpus=8):
        for name in list(os.environ):
            if re.match("SLURM_|OMPI_|PMI_|MPI_|LOCAL_|RANK$|WORLD_SIZE$", name):
                monkeypatch.delenv(name)
        for setting in variables.split():
            monkeypatch.setenv(*setting.split("="))
        monkeypatch.setattr(system, "usable_cores", lambda: cores)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(os, "isatty", lambda _: False)

    return launch


@pytest.mark.parametrize(
    ("variables", "machine", "ranks", "workers"),
    [
        ("", {}, 1, 16),
        (TORCHRUN, {}, 8, 7),
        (DEEPSPEED, {}, 8, 7),
        (LIGHTNING, {}, 8, 7),
        (f"{LIGHTNING} WORLD_SIZE=4", {}, 4, 15),
        (f"{LIGHTNING} WORLD_SIZE=8", {"gpus": 0}, 8, 7),
        ("RANK=1 WORLD_SIZE=16", {"gpus": 0}, 1, 16),  # one in each container
        (OPEN_MPI, {}, 8, 7),
        (MPICH, {}, 8, 7),
        (SBATCH, {}, 1, 16),
        (ONE_TASK, {"cores": 8}, 1, 7),
        (SRUN, {}, 8, 7),
        (SRUN, {"cores": 8}, 8, 7),  # bound to cores of its own
        (f"{SRUN} SLURM_CPUS_PER_TASK=8", {}, 8, 7),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=16 WORLD_SIZE=16", {"gpus": 1}, 8, 7),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2(x3),4,6 SLURM_NODEID=3", {}, 4, 15),
        *[
            (f"{outer} {inner}", {}, 8, 7)
            for outer in (SBATCH, TASK_A_NODE)
            for inner in (TORCHRUN, DEEPSPEED, LIGHTNING, OPEN_MPI, MPICH)
        ],
        ("LOCAL_WORLD_SIZE=x SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=?", {}, 1, 16),
    ],
)
def test_ranks_share_the_cores_under_any_launcher(data, launch, variables, machine, ranks, workers):
    launch(variables, **machine)

    assert (system.ranks_on_node(), sp.Loader(sp.Stream(data)).num_workers) == (ranks, workers)


@pytest.mark.parametrize("variables", [TORCHRUN, DEEPSPEED, LIGHTNING, OPEN_MPI, MPICH, SRUN])
def test_the_innermost_launcher_gives_the_local_rank(launch, variables):
    launch(f"{SBATCH} {variables}")

    assert system.local_rank() == 1


def test_ranks_that_start_after_the_loader_is_made_are_counted(data, launch, monkeypatch):
    launch("", cores=4, gpus=0)
    stream = sp.Stream(data, batch_size=12, rank=0, world_size=1)
    loaders = sp.Loader(stream), sp.Loader(stream, num_workers=2), sp.Loader(stream)
    loaders[2].num_workers = 0
    assert loaders[0].num_workers == 4

    launch("LOCAL_RANK=0", cores=4, gpus=0)  # all that Lightning's ddp_spawn sets
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    for loader in loaders:
        with loader:
            list(loader)
    assert [loader.stats()["num_workers"] for loader in loaders] == [1, 2, 0]


@pytest.mark.parametrize("variables", [SRUN, OPEN_MPI, MPICH, f"{ONE_TASK} {OPEN_MPI}"])
def test_tasks_without_a_group_are_refused_and_told_how_to_split(data, launch, variables):
    launch(variables)
    stream = sp.Stream(data, batch_size=4)  # a group may yet come
    for batches in (sp.Loader(stream, num_workers=0), DataLoader(stream, None)):
        with pytest.raises(sp.ShardpipeError, match=r"one of 16 .* would read every") as caught:
            next(iter(batches))

    advice = re.search(r"(rank=\S+) and (world_size=\S+)\. ", str(caught.value))
    options = eval(f"dict({advice[1]}, {advice[2]})")
    assert options == {"rank": 1, "world_size": 16}
    (batch,) = sp.Stream(data, batch_size=4, **options)
    assert batch["__key__"] == ["s1"]
    with pytest.raises(sp.ShardpipeError, match="no process group"):
        sp.gather(batch, batch["number"])
    assert len(list(sp.Stream(data, world_size=1))) == 12


def test_a_dataloaders_worker_refuses_too(data, launch):
    launch(SRUN)
    batches = iter(DataLoader(sp.Stream(data), None, num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(sp.ShardpipeError, match="one of 16"):
        next(batches)
    batches._shutdown_workers()


@pytest.mark.parametrize(
    "variables",
    [SBATCH, ONE_TASK, f"{SRUN} {TORCHRUN}", f"{SRUN} WORLD_SIZE=1", f"{MPICH} PMI_SIZE=1"],
)
def test_one_process_or_one_that_knows_its_rank_is_not_refused(data, launch, variables):
    launch(variables)

    assert list(sp.Loader(sp.Stream(data), num_workers=0)) and list(sp.Stream(data))


def test_a_process_group_or_an_interactive_shell_is_not_refused(data, launch, monkeypatch):
    launch(SRUN)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stream = sp.Stream(data)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert len(list(stream)) == 12
    finally:
        dist.destroy_process_group()

    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert len(list(stream)) == 12 and system.ranks_on_node() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems spawn")
@pytest.mark.parametrize("default", ["fork", "forkserver"])  # before Python 3.14, and from then on
def test_a_progress_bars_lock_does_not_choose_the_start_method(monkeypatch, default):
    context = multiprocessing.context._default_context
    monkeypatch.setattr(context, "_default_context", multiprocessing.get_context(default))
    monkeypatch.setattr(context, "_actual_context", None)
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: [default, "spawn"])

    multiprocessing.get_context()  # what making a lock begins with
    assert multiprocessing.get_start_method(allow_none=True) == default
    assert system.process_context().get_start_method() == "fork"
    assert system.process_context("forkserver").get_start_method() == "forkserver"
    multiprocessing.set_start_method("spawn", force=True)
    assert system.process_context().get_start_method() == "spawn"


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
def test_a_python_without_memfd_create_shares_memory_all_the_same(data, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda's
    file = system.SharedFile(name="probe")

    assert "memfd:probe" in os.readlink(f"/proc/self/fd/{file.fd}")
    assert not os.get_inheritable(file.fd)
    assert len(list(sp.Loader(sp.Stream(data), num_workers=1))) == 12


UNGUARDED = """
import functools, multiprocessing, sys
if __name__ != "__main__":  # fail as the work below would, but without importing torch first
    multiprocessing.get_context("spawn").Process().start()
import shardpipe as sp
from shardpipe import system
from shardpipe.writing.engines import LocalWorkers

def load(method, function):
    stream = sp.Stream(sp.open(sys.argv[1]), transform=function)
    list(sp.Loader(stream, num_workers=1, multiprocessing_context=method))

def convert(method, function):
    system.process_context = lambda: multiprocessing.get_context(method)
    list(LocalWorkers(2).map(function, [{}, {}]))

large = functools.partial(dict, more_than_a_pipe_holds=bytes(2 << 20))
for work in (load, convert):
    for case in (("spawn", dict), ("forkserver", large)):
        try:
            work(*case)
        except sp.ShardpipeError as error:
            print(error)
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_of_it(tmp_path):
    numbered(tmp_path / "data", 2)
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "data"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.stdout.count('under `if __name__ == "__main__":`') == 4, done.stderr


class Garbage:
    """Stands for a CUDA tensor in a cycle that the trainer has not collected yet."""

    def __init__(self):
        self.cycle = self


def collect(_):
    gc.collect()
    return {"collecting": gc.isenabled()}


@pytest.mark.parametrize("engine", ["loader", "conversion"])
def test_a_forked_worker_never_frees_its_parents_garbage(data, tmp_path, monkeypatch, engine):
    fork, parent = os.fork, os.getpid()

    def freed():
        if os.getpid() != parent:
            (tmp_path / "freed").touch()

    def fork_with_garbage():
        weakref.finalize(Garbage(), freed)
        child = fork()
        if not child and gc.isenabled():  # any allocation may start a collection
            gc.collect()
        return child

    monkeypatch.setattr(os, "fork", fork_with_garbage)
    monkeypatch.setattr(system, "process_context", lambda *_: multiprocessing.get_context("fork"))
    if engine == "loader":
        with sp.Loader(sp.Stream(data.take([0, 1]), transform=collect), num_workers=2) as loader:
            results = list(loader)
    else:
        results = list(LocalWorkers(2).map(collect, range(2)))

    assert results == [{"collecting": True}] * 2 and gc.isenabled()
    assert not (tmp_path / "freed").exists()


@pytest.mark.slow
def test_a_worker_that_dies_in_mid_reply_is_an_error():
    def send_half(self, data):
        os.write(self.fileno(), struct.pack("!i", 2 * len(data)) + bytes(data))
        os.kill(os.getpid(), signal.SIGKILL)

    def work(number):
        if number:
            Connection._send_bytes = send_half

    with pytest.raises(sp.ShardpipeError, match="A worker was killed"):
        list(LocalWorkers(2).map(work, range(2)))


def test_workers_print_although_a_progress_bar_was_drawing_at_the_fork():
    def work(number):
        signal.alarm(20)
        print(number)
        return number

    console = Console(file=io.StringIO(), force_terminal=True)
    with Progress(console=console), ThreadPoolExecutor(1) as drawing:
        drawing.submit(console._lock.acquire).result()
        try:
            assert list(LocalWorkers(2).map(work, range(2))) == [0, 1]
        finally:
            drawing.submit(console._lock.release)


def test_workers_compute_a_property_that_a_thread_was_computing_at_the_fork():
    class Lazy:
        def __init__(self, compute):
            self.compute = compute

        @system.cached_property
        def value(self):
            return self.compute()

    def work(number):
        signal.alarm(20)
        return Lazy(lambda: number).value

    both = threading.Barrier(2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: Lazy(lambda: (both.wait(), both.wait())).value)
        both.wait()
        try:
            assert list(LocalWorkers(2).map(work, range(2))) == [0, 1]
        finally:
            both.wait()
