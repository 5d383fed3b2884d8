"""The manual's example, on a disk and in a bucket, while a job of two ranks reads version 1."""

import json
import shlex

import pytest

import shardpipe as sp
from tests.doc_pages.changing import PAGE, prepare
from tests.helpers import eventually
from tests.jobs import launched, torchrun
from tests.project import BLOCK
from tests.trainers.steady import seen, stream


def test_a_job_is_not_disturbed_by_any_change(tmp_path, monkeypatch, minio, bucket, run_cli):
    monkeypatch.chdir(tmp_path)
    prepare(tmp_path)
    urls = ["laion", minio.upload(tmp_path / "laion", f"{bucket}/laion")]
    _, commands, program = (code for _, _, code in BLOCK.findall(PAGE.read_text())[:3])

    def run(lines):
        for url in urls:
            for line in lines:
                run_cli(*shlex.split(line.replace("laion", url))[1:])

    index, *changes = commands.splitlines()
    run([index])
    expected = [[], []]
    for rank, batches in enumerate(expected):
        own = stream(sp.open("laion"), rank=rank, world_size=2)
        for epoch in range(2):
            own.set_epoch(epoch)
            batches += [[seen(batch)] * 2 for batch in own]

    with launched(tmp_path, "tests.trainers.steady", *urls):
        assert eventually(lambda: len(list(tmp_path.glob("rank-*"))) == 2, 120)
        run(changes)
        (tmp_path / "changed").touch()
        assert eventually((tmp_path / "state.json").exists, 120)
    torchrun(tmp_path, "tests.trainers.steady", *urls)

    for rank, batches in enumerate(expected):
        lines = (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == batches
    for url in urls:
        exec(program.replace("laion", url), {})
        data = sp.open(url)
        assert data.index["key"].to_pylist() == [f"{n:05d}" for n in range(60) if n not in (7, 41)]
        assert data[3]["txt"] == "Corrected" and data[-1]["json"]["similarity"] == 0.59
        assert data.index["similarity"][-1].as_py() == 0.59
        assert data[30]["embedding"].tolist() == data[30]["image"].float().mean((1, 2)).tolist()
        with pytest.raises(sp.ShardpipeError, match="version=1"):
            stream(data).load_state_dict(json.loads((tmp_path / "state.json").read_text()))


@pytest.mark.parametrize("pattern", ["libri/*", "*/t*", "*/dev", "libri/{dev,t*}"])
def test_wildcards_match_the_same_datasets_in_a_bucket(tmp_path, minio, bucket, pattern):
    for name in ("libri/train", "libri/dev", "libri/test", "other/dev"):
        sp.write([{"__key__": name, "n": 1}], tmp_path / name)
    minio.upload(tmp_path, bucket)
    keys = [sp.open(f"{root}/{pattern}").index["key"].to_pylist() for root in (tmp_path, bucket)]
    assert keys[0] == keys[1] and len(keys[0]) > 1
