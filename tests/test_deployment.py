"""The commands of the Compose file without containers, and the Slurm scripts without Slurm."""

import contextlib
import graphlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.corpora import contents, librispeech_tree
from tests.project import ROOT
from tests.remote import KEY, SECRET

pytestmark = pytest.mark.slow

# Two nodes, both of them this machine.
STAND_INS = {
    "scontrol": 'test "$*" = "show hostnames node[1-2]" && printf "127.0.0.1\\nnode2\\n"',
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        SLURM_NODEID=1 "$@" &
        SLURM_NODEID=0 "$@" && wait $!
    """,
}


@pytest.fixture
def run(tmp_path):
    """Run a command as on a node that has shardpipe, and return all that it printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = {
        "PATH": f"{tmp_path}/bin:{ROOT}/tests/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,  # torchrun's default for --master-port
    }

    def run(*command, status=0, **variables):
        with subprocess.Popen(
            list(map(str, command)),
            cwd=tmp_path,
            env=os.environ | settings | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=200)[0]
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks
        assert process.returncode == status, output
        return output

    return run


def test_the_compose_file_s_commands_train_from_a_bucket(run, minio, bucket):
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    needs = {name: service.get("depends_on", {}) for name, service in services.items()}
    server = services["minio"]["environment"]
    for name in graphlib.TopologicalSorter(needs).static_order():
        if name == "minio":
            continue
        variables = services[name]["environment"]
        assert variables["AWS_ACCESS_KEY_ID"] == server["MINIO_ROOT_USER"]
        assert variables["AWS_SECRET_ACCESS_KEY"] == server["MINIO_ROOT_PASSWORD"]
        here = {
            "AWS_ENDPOINT_URL": minio.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        output = run(*services[name]["command"], **variables | here)
    assert "epoch 2/2" in output
    assert "shardpipe.json" in minio.contents("s3://corpora/tones/train")


def test_the_slurm_scripts_convert_as_an_array_and_train_on_two_nodes(run, run_cli, tmp_path):
    librispeech_tree(tmp_path / "my corpus", utterances=4)
    arguments = ["librispeech", tmp_path / "my corpus", "--shard-size", "15kB"]
    run_cli("convert", *arguments, tmp_path / "whole")
    array = ROOT / "tools/convert.sbatch", *arguments, "out"
    run(*array, SLURM_ARRAY_TASK_ID=0, SLURM_ARRAY_TASK_MAX=1, SLURM_ARRAY_TASK_COUNT=2)
    alone = {"SLURM_ARRAY_TASK_ID": 1, "SLURM_ARRAY_TASK_MAX": 1, "SLURM_ARRAY_TASK_COUNT": 1}
    assert "PARTS must be set" in run(*array, **alone, status=2)
    run(*array, **alone, PARTS=2)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")

    (tmp_path / "bin").mkdir()
    for name, script in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_ID": 7}
    training = "-m", "shardpipe.demo.train", "out/dev-clean", "--epochs", 1
    output = run(ROOT / "tools/train.sbatch", *training, **job, RANKS_PER_NODE=1)
    assert output.count("epoch 1/1") == 1  # one job of two ranks, and not two of one
