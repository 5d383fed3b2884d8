"""Conversions that are killed, interrupted, run again, or shared among parts."""

import dataclasses
import itertools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pytest

import shardpipe as sp
from shardpipe.format.encode import encode_sample
from shardpipe.storage import locate
from shardpipe.writing.conversion import convert
from shardpipe.writing.engines import LocalWorkers
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Facts, Item, SegmentList, Source
from tests.corpora import contents, librispeech_tree
from tests.helpers import eventually, is_running
from tests.interruptions import before_step


def read_word(word):
    sample = {"text": word, "values": np.arange(4, dtype=np.int32)}
    return [encode_sample(word[0], sample, ())]


def words(version, read=read_word, **facts):
    """Three shards, whose sizes are the same in every version."""
    items = [Item(1, word, word) for word in (letter + version for letter in "abc")]
    return Source(name="words", items=items, read=read, facts=Facts(**facts))


def run(source, out, part=(0, 1), **options):
    return convert(source, locate(out), Settings(1, LocalWorkers(1), part=part, **options))


def opens_as(out):
    """The version that the folder holds, after reading all of it; None if it holds no dataset."""
    if not (out / "shardpipe.json").exists():
        return None
    data = sp.open(out)
    (version,) = {data[position]["text"][1:] for position in range(3)}
    return version


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    for version in ("old", "new"):
        run(words(version), folder / version)
    return {version: contents(folder / version) for version in ("old", "new")}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_the_last_part_with_a_shard_commits(tmp_path, expected, order, overwrite):
    if overwrite:
        run(words("old"), tmp_path)
    left = {0, 1, 2}  # part 3 has no shard
    for part in order:
        summary = run(words("new"), tmp_path, (part, 4), overwrite=overwrite)
        left.discard(part)
        if left:
            assert (summary.manifest, summary.missing_shards) == (None, len(left))
            assert opens_as(tmp_path) == ("old" if overwrite else None)
    assert contents(tmp_path) == expected["new"]


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("others", [[(1, 2)], [(0, 1)]], ids=str)
def test_other_parts_may_run_between_any_two_steps_of_one(tmp_path, expected, others, overwrite):
    out = tmp_path / "out"

    def other_parts():
        for part in others:
            run(words("new"), out, part, overwrite=overwrite)

    for number in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if overwrite:
            run(words("old"), out)
        if number % 2:
            run(words("new"), out, (1, 2), overwrite=overwrite)  # so that both may commit
        with pytest.MonkeyPatch.context() as patch:
            reached = before_step(patch, number, other_parts)
            try:
                run(words("new"), out, (0, 2), overwrite=overwrite)
            except sp.ShardpipeError as error:
                if others == [(1, 2)] or "Another run has just written" not in str(error):
                    raise
        if not reached and number % 2:
            break
        if reached:
            # A part that starts after the commit with --overwrite begins the next replacement.
            found = {k: v for k, v in contents(out).items() if not overwrite or k[0] != "."}
            assert found == expected["new"], number
    assert number > 20


def test_a_slow_part_of_another_source_never_spoils_a_dataset(tmp_path, expected):
    out = tmp_path / "out"

    def read_slowly(word):
        if word == late:
            run(words("new"), out)
        return read_word(word)

    for late in ("aold", "cold"):  # noqa: B007
        shutil.rmtree(out, ignore_errors=True)
        with pytest.raises(sp.ShardpipeError, match="Another run has just written"):
            run(words("old", read_slowly), out, (0, 2))
        assert contents(out) == expected["new"]


@pytest.mark.parametrize(
    "other", [words("old"), words("new", options={"x": 1}), words("new", info={"classes": []})]
)
def test_parts_of_another_source_or_options_do_not_join(tmp_path, expected, other):
    run(other, tmp_path, (0, 2))
    summary = run(words("new"), tmp_path, (1, 2))
    assert (summary.manifest, summary.missing_shards, summary.foreign_shards) == (None, 2, 2)
    assert run(words("new"), tmp_path, (0, 2)).redone_shards == 2
    assert contents(tmp_path) == expected["new"]


def segments(start):
    return SegmentList("values", 2, lambda: [pa.table({"row": [0], "start": [start]})])


def reading(columns=None, **fields):
    """Read the same tar bytes, with another index or other fields."""

    def read(word):
        (record,) = read_word(word)
        if word[0] == "c":
            record = dataclasses.replace(record, columns={**record.columns, **(columns or {})})
        return [dataclasses.replace(record, fields={**record.fields, **fields})]

    return read


def test_only_the_same_dataset_is_already_there(tmp_path):
    part = 0, 1
    text = read_word("a")[0].fields["text"]
    first = words("new", reading({"score": 1, "odd": float("nan")}), segments=segments(0))
    run(first, tmp_path)
    before = contents(tmp_path)
    assert run(first, tmp_path, part).unchanged
    for change in (
        {"facts": Facts(segments=segments(1))},
        {"facts": Facts()},
        {"facts": Facts(kind="speech", segments=segments(0))},
        {"items": first.items[:2]},
        {"read": reading()},
        {"read": reading({"score": 1.5, "odd": float("nan")})},
        {"read": reading({"score": 1, "odd": float("nan"), "more": 1})},
        {"read": reading({"score": 1, "odd": float("nan")}, copy=text)},
    ):
        with pytest.raises(sp.ShardpipeError, match="already holds another dataset"):
            run(dataclasses.replace(first, **change), tmp_path, part)
    assert contents(tmp_path) == before
    (tmp_path / "index-00000.parquet").unlink()
    with pytest.raises(sp.ShardpipeError, match=r"index-00000\.parquet is missing"):
        run(first, tmp_path, part)


@pytest.fixture
def libri(tmp_path, run_cli):
    """A corpus, the arguments that convert it to `out`, and the bytes that they should give."""
    corpus = librispeech_tree(tmp_path / "src")
    command = ["convert", "librispeech", tmp_path / "src", "--shard-size", "15kB"]
    run_cli(*command, tmp_path / "whole", "--workers", 1)
    return corpus, [*command, tmp_path / "out"], contents(tmp_path / "whole")


def start(*arguments, program=("-m", "shardpipe")):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.slow
def test_parts_at_once_give_the_bytes_of_one_run(libri, tmp_path, run_cli):
    _, command, whole = libri
    for process in [start(*command, "--part", f"{part}/3") for part in range(3)]:
        messages = process.communicate()[1]
        assert process.returncode == 0, messages
    assert contents(tmp_path / "out") == whole
    assert "already there" in run_cli(*command, "--part", "1/3")
    assert contents(tmp_path / "out") == whole


def test_parts_and_overwriting_work_in_a_bucket(libri, bucket, minio, run_cli):
    _, command, whole = libri
    command[-1] = f"{bucket}/out"
    for options in (["--audio", "wav"], ["--overwrite"]):
        assert "this part is done" in run_cli(*command, *options, "--part", "1/2", "--workers", 1)
        assert "written in" in run_cli(*command, *options, "--part", "0/2", "--workers", 2)
    assert minio.contents(f"{bucket}/out") == whole


@pytest.mark.parametrize("part", ["2/2", "1", "-1/2", "0/0", "a/b"])
def test_a_bad_part_is_a_usage_error(run_cli, part):
    assert "0/4" in run_cli("convert", "librispeech", "a", "b", "--part", part, status=2)


# The command line, but whoever reads the file in STUCK waits for good.
STUCK = """
import os, time
from shardpipe.cli import main
from shardpipe.storage.local import LocalLocation as Local
def read(self, status, read=Local.read_unchanged):
    if str(self) == os.environ["STUCK"]:
        open(os.environ["STUCK"] + ".reached", "w").close()
        time.sleep(600)
    return read(self, status)
Local.read_unchanged = read
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_a_stopped_conversion_leaves_no_process_and_goes_on(
    libri, tmp_path, run_cli, monkeypatch, how
):
    corpus, command, whole = libri
    last = list(corpus.values())[-1].flac
    monkeypatch.setenv("STUCK", str(last))
    process = start(*command, "--workers", 2, program=("-c", STUCK))
    try:
        assert eventually(last.with_suffix(".flac.reached").exists, 60)
        workers = psutil.Process(process.pid).children(recursive=True)
        if how == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        messages = process.communicate(timeout=30)[1]
    finally:
        process.kill()
    assert len(workers) == 2 and eventually(lambda: not any(map(is_running, workers)))
    assert not (tmp_path / "out/dev-clean/shardpipe.json").exists()
    if how == "Ctrl-C":
        assert (process.returncode, messages.strip()) == (130, "")
        assert not list((tmp_path / "out").rglob("*.tmp"))
    assert "shards kept from an earlier run" in run_cli(*command)
    assert contents(tmp_path / "out") == whole


def test_a_changed_transcript_redoes_only_its_shard(libri, tmp_path, run_cli):
    corpus, command, _ = libri
    run_cli(*command, "--part", "0/2")
    first = next(iter(corpus.values()))
    first.transcript.write_text(first.transcript.read_text().replace(first.text, "CHANGED", 1))
    messages = run_cli(*command)
    assert "options changed: 1" in messages and "shards kept" in messages
    assert sp.open(tmp_path / "out/dev-clean").get(first.key)["text"] == "CHANGED"
