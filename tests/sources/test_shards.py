"""`convert shards` keeps every byte, or stores just what a transform makes."""

import bz2
import gzip
import json
import lzma
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
import webdataset as wds
from msgspec.structs import replace

import shardpipe as sp
from shardpipe.format.encode import encode_sample
from shardpipe.storage import locate
from shardpipe.writing.conversion import convert
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Facts, Item, SegmentList, Source
from tests.helpers import numbered, plain
from tests.tars import labelled, picture, sound, stock, tar_bytes, write_tar

TRANSFORMS = """
import random, torch, shardpipe as sp
def noisy(sample):
    return {**sample, "noise": torch.rand(2), "more": random.random() + sp.context().rng.random()}
def kind(sample):
    return {"kind": type(sample["pyd"]).__name__}
def crop(sample):
    return {"image": sample["image"][:, :2, :3]}
def broken(sample):
    return 1 / 0
def nothing(sample):
    pass
def copies(sample):
    if sample["cls"] % 3 == 0:
        raise sp.Skip
    return [{"n": sample["cls"], "copy": copy} for copy in range(sample["cls"] % 3)]
def named(sample):
    for copy in "ab":
        sample.update(__key__=f"{copy}{sample['cls']}", draw=random.random())
        yield sample
def none(sample):
    return []
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "my_transforms.py").write_text(TRANSFORMS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_transforms", None)


@pytest.fixture
def rewrite(run_cli):
    return lambda *given, status=0: run_cli(
        "convert", "shards", *given, "--workers", 1, status=status
    )


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def manifest(folder):
    return json.loads((folder / "shardpipe.json").read_text())


def test_the_real_compressed_shard_equals_stock_webdataset(shared, tmp_path, rewrite):
    file = shared / "webdataset/sample.tgz"
    with pytest.raises(sp.ShardpipeError, match="convert shards"):
        sp.open(file)
    rewrite(file, tmp_path, "--shard-size", "50kB")
    copied = stock(*sorted(tmp_path.glob("*.tar")), decode=False)
    assert [(s["png"], s["cls"]) for s in copied] == [
        (s["png"], s["cls"]) for s in stock(file, decode=False)
    ]
    expected = wds.WebDataset(str(file), shardshuffle=False).decode("rgb8")
    for ours, theirs in zip(sp.open(tmp_path), expected, strict=True):
        assert (ours["__key__"], ours["cls"]) == (theirs["__key__"], theirs["cls"])
        assert np.array_equal(ours["image"].permute(1, 2, 0), theirs["png"])


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_and_piped_shards_give_the_bytes_of_plain_ones(here, rewrite, suffix, module):
    source = labelled(here / "plain")
    for file in source.iterdir():
        (here / f"{file.name}.{suffix}").write_bytes(module.compress(file.read_bytes()))
    rewrite(source, "a")
    rewrite(f"part-*.tar.{suffix}", "b")
    rewrite(f"pipe:cat part-{{0..2}}.tar.{suffix} # secret", "c")
    assert contents(here / "a") == contents(here / "b") == contents(here / "c")
    assert [sample["cls"] for sample in sp.open("c")] == list(range(15))

    file = here / f"part-1.tar.{suffix}"
    for data in (file.read_bytes()[:-3], module.compress(tar_bytes([("a.cls", b"1")])[:1024])):
        file.write_bytes(data)
        message = rewrite(f"part-*.tar.{suffix}", "cut", status=1)
        assert file.name in message and "cut" in message and not (here / "cut").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [("cat part-0.tar; exit 3", "status 3"), ("exit 4", "status 4"), ("yes", "not a tar file")],
)
def test_a_failing_command_is_an_error_that_does_not_show_it(here, rewrite, command, cause):
    labelled(here)
    message = rewrite(f"pipe:TOKEN=secret; {command}", "out", status=1)
    assert cause in message and "secret" not in message and not (here / "out").exists()


def test_only_convert_shards_runs_a_command(here, run_cli):
    run_cli("index", "pipe:touch ran", status=2)
    with pytest.raises(sp.ShardpipeError):
        sp.open("pipe:touch ran")
    assert not (here / "ran").exists()


@pytest.mark.slow
def test_a_dataset_keeps_its_content_without_torch(here):
    old = numbered("old", 40, info={"classes": ["a"]}, shard_size="8kB")
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from shardpipe.cli import main; main()"
    command = [sys.executable, "-c", script, "convert", "shards", "old", "new", "--workers", "1"]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b"False\n"
    new = sp.open("new")
    assert plain(list(new)) == plain(list(old)) and new.index == old.index
    for key in ("fingerprint", "fields", "info", "length", "kind"):
        assert manifest(here / "new")[key] == manifest(here / "old")[key]
    assert len(manifest(here / "new")["shards"]) == 1


def test_segments_and_optional_fields_are_kept(here, rewrite):
    def read(n):
        record = encode_sample(f"k{n}", {"features": np.arange(8.0)[:, None] + 10 * n, "raw": b"x"})
        record.fields["raw"] = replace(record.fields["raw"], optional=True)
        return [record]

    pairs = SegmentList("features", 2, lambda: [pa.table({"row": [1, 0], "start": [3, 5]})])
    items = [Item(1, str(n), n) for n in range(2)]
    source = Source(
        name="pairs", items=items, read=read, facts=Facts(kind="features", segments=pairs)
    )
    convert(source, locate("old"), Settings())
    rewrite("{old,old}", "new")
    assert [sample["features"][0].item() for sample in sp.open("new")] == [13, 5, 13, 5]
    assert "raw" not in sp.open("new")[0] and sp.open("new").select_fields("raw")[3]["raw"] == b"x"
    assert "--max-errors" in rewrite("old", "other", "--max-errors", 1, status=2)


def test_the_source_is_never_the_output(here, rewrite):
    before = contents(labelled(here / "old"))
    (here / "alias").symlink_to("old")
    for source in ("old", "old/part-0.tar"):
        assert "another OUT" in rewrite(source, "alias", "--overwrite", status=2)
    assert contents(here / "old") == before


def test_a_damaged_sample_is_not_given_a_fresh_checksum(here, rewrite):
    sp.write([{"text": "first"}, {"text": "second"}], "old")
    shard = here / "old/shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"first", b"worst"))
    assert "sample '0': the checksum" in rewrite("old", "new", status=1)
    rewrite("old", "new", "--max-errors", 1)
    assert [sample["text"] for sample in sp.open("new")] == ["second"]


def test_samples_with_other_extensions_are_an_error_with_a_remedy(here, rewrite):
    write_tar(here / "old/0.tar", [("a.cls", b"1"), ("a.txt", b""), ("b.cls", b"2")])
    assert "sample 'b': it lacks 'txt'" in rewrite("old", "new", status=1)
    rewrite("old", "new", "--fields", "cls")
    assert [sample["cls"] for sample in stock(here / "new/shard-000000.tar")] == [1, 2]


@pytest.mark.slow
def test_random_transforms_give_the_same_bytes_for_any_workers(here, rewrite, cli):
    labelled(here / "old")
    options = "--transform", "my_transforms:noisy", "--shard-size", "8kB"
    rewrite("old", "one", *options)
    cli("convert", "shards", "old", "two", *options, "--workers", 2)
    assert contents(here / "one") == contents(here / "two")
    assert len({sample["noise"][0].item() for sample in sp.open("one")}) == 15


def test_stored_features_batch_as_those_of_a_stream(here, rewrite):
    samples = [{"flac": sound(n), "text": "a", "speaker": "s"} for n in (1600, 4000)]
    old = sp.write(samples, "old", columns=["speaker"], info={"language": "en"})
    rewrite("old", "new", "--transform", "shardpipe.speech:LogMel")
    new = sp.open("new")
    (ours,) = sp.Stream(new, max_batch_length=0.5)
    (theirs,) = sp.Stream(old, max_batch_length=0.5, transform=sp.speech.LogMel())
    assert plain(ours) == plain(theirs)
    kept = old.index.drop_columns("channels")  # features have none
    assert new.info == old.info and new.index.select(kept.column_names) == kept
    assert "n_mels=80" in manifest(here / "new")["options"]["transform_repr"]


def test_the_index_describes_the_transformed_image(here, rewrite):
    old = sp.write([{"png": picture("PNG")}], "old")
    rewrite("old", "new", "--transform", "my_transforms:crop")
    assert sp.open("new").index.select(["width", "height"]).to_pylist() == [
        {"width": 3, "height": 2}
    ]
    assert torch.equal(sp.open("new")[0]["image"], old[0]["image"][:, :2, :3])


@pytest.mark.parametrize(("options", "kind"), [([], "bytes"), (["--trust-pickle"], "list")])
def test_a_transform_sees_pickles_only_on_request(here, rewrite, options, kind):
    write_tar(here / "old/0.tar", [("a.pyd", pickle.dumps([1]))])
    rewrite("old", "new", "--transform", "my_transforms:kind", *options)
    assert sp.open("new")[0]["kind"] == kind


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("my_transforms", 2, "MODULE:NAME"),
        ("my_transforms:absent", 2, "no attribute 'absent'"),
        ("my_transforms:broken", 1, "sample 'k0': ZeroDivisionError"),
        ("my_transforms:nothing", 1, "returned a NoneType"),
        ("my_transforms:none", 1, "no samples"),
    ],
)
def test_a_bad_transform_gets_one_message(here, rewrite, name, status, message):
    labelled(here / "old")
    assert message in rewrite("old", "new", "--transform", name, "--max-errors", 9, status=status)


@pytest.mark.parametrize("shard_size", ["1kB", "1MB"])
def test_a_transform_can_skip_a_sample_or_return_several(here, rewrite, shard_size):
    labelled(here / "old")
    said = rewrite("old", "new", "--transform", "my_transforms:copies", "--shard-size", shard_size)
    expected = [(f"k{n}-{copy}", n, copy) for n in range(15) for copy in range(n % 3)]

    assert [(s["__key__"], s["n"], s["copy"]) for s in sp.open("new")] == expected
    assert "samples that the transform skipped: 5" in said
    assert len(stock(*sorted((here / "new").glob("*.tar")))) == len(expected)


def test_a_generators_samples_keep_their_own_keys_and_are_seeded(here, rewrite):
    labelled(here / "old")
    for out in ("new", "again"):
        rewrite("old", out, "--transform", "my_transforms:named")
    samples = list(sp.open("new"))

    assert [s["__key__"] for s in samples] == [f"{c}{n}" for n in range(15) for c in "ab"]
    assert len({s["draw"] for s in samples}) == 30
    assert contents(here / "new") == contents(here / "again")
