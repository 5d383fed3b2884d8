"""`write` and `open`: what goes in comes out, whole or not at all, and other tools read it."""

import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import webdataset
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipe as sp
from tests.helpers import numbered, plain


def files_of(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def flac(samples):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, 16000, format="FLAC")
    return buffer.getvalue()


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(
        st.text(max_size=200) | st.sampled_from(["a.b", "../x", "/", "a", "a~1", "__a__"]),
        min_size=1,
    )
)
def test_any_key_comes_back_and_stays_one_sample_for_webdataset(tmp_path_factory, keys):
    folder = tmp_path_factory.mktemp("keys")
    data = sp.write(({"__key__": key, "n": n} for n, key in enumerate(keys)), folder)

    assert [sample["__key__"] for sample in data] == keys == data.index["key"].to_pylist()
    assert data.get(keys[-1])["n"] == keys.index(keys[-1])
    shard = str(folder / "shard-000000.tar")
    stock = webdataset.WebDataset(shard, shardshuffle=False).decode()
    assert [sample["json"]["n"] for sample in stock] == list(range(len(keys)))
    with tarfile.open(shard) as archive:
        assert not any("/" in name or name.startswith((".", "-")) for name in archive.getnames())


def test_layouts_follow_from_the_whole_dataset_and_not_from_a_batch(tmp_path):
    samples = [
        {
            "fixed": np.ones(2),
            "rows": np.ones((n, 2)),
            "ragged": np.ones((1, n)),
            "x": x,
            "maybe": m,
        }
        for n, x, m in [(1, 1, 1), (1, 2, 2), (3, 0.5, None)]
    ]
    data = sp.write(samples, tmp_path, shard_size=1)
    batch = next(iter(sp.Stream(data, batch_size=2)))

    assert batch["fixed"].shape == (2, 2) and "fixed_lengths" not in batch
    assert batch["rows_lengths"].tolist() == [1, 1]
    assert isinstance(batch["ragged"], list)
    assert batch["x"].dtype == torch.float64
    assert batch["maybe"] == [1, 2]


@pytest.mark.parametrize("shard_size", [1, "1MB"])
@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"b": 1}, "lacks the field 'a'"),
        ({"a": np.ones(1), "b": 1}, "has the field 'b'"),
        ({"a": np.ones(1, np.int8)}, "array of int8"),
        ({"a": object()}, "holds a object"),
        ({"a": np.array(["x"])}, "not of numbers"),
        ({"a": {1: 2}}, "string-keyed"),
        ({"flac": b"no audio"}, "'flac' cannot be stored"),
    ],
)
def test_a_sample_that_does_not_fit_is_named_and_leaves_no_dataset(
    tmp_path, second, cause, shard_size
):
    with pytest.raises(sp.ShardpipeError, match=f"odd.*{cause}"):
        sp.write([{"a": np.ones(1)}, {"__key__": "odd", **second}], tmp_path, shard_size=shard_size)
    with pytest.raises(sp.ShardpipeError, match="no dataset"):
        sp.open(tmp_path)


def test_an_existing_dataset_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    numbered(tmp_path, 9, shard_size=1)
    before = files_of(tmp_path)

    numbered(tmp_path, 9, shard_size=1)
    for count in (8, 10):
        with pytest.raises(sp.ShardpipeError, match="already holds another dataset"):
            numbered(tmp_path, count, shard_size=1)
    assert files_of(tmp_path) == before

    with pytest.raises(ZeroDivisionError):
        sp.write(({"n": 1 / n} for n in (3, 2, 1, 0)), tmp_path, shard_size=1, overwrite=True)
    assert [sample["number"] for sample in sp.open(tmp_path)] == list(range(9))

    numbered(tmp_path, 2, prefix="new", shard_size=1, overwrite=True)
    replaced = files_of(tmp_path)
    numbered(tmp_path / "fresh", 2, prefix="new", shard_size=1)
    assert replaced == files_of(tmp_path / "fresh")


def test_other_tar_files_in_the_folder_are_never_overwritten_unasked(tmp_path):
    (tmp_path / "shard-000000.tar").write_bytes(b"theirs")
    with pytest.raises(sp.ShardpipeError, match="already holds tar files"):
        numbered(tmp_path, 1)
    assert files_of(tmp_path) == {"shard-000000.tar": b"theirs"}


def test_the_fingerprint_follows_content_and_not_sharding(tmp_path, monkeypatch):
    def fingerprint(name, **options):
        numbered(tmp_path / name, 20, **options)
        return json.loads((tmp_path / name / "shardpipe.json").read_text())["fingerprint"]

    whole = fingerprint("a")
    monkeypatch.setattr("shardpipe.format.index.PART_ROWS", 5)
    assert fingerprint("b", shard_size=5000) == whole
    assert fingerprint("c", prefix="t") != whole
    assert len(list((tmp_path / "b").glob("index-*.parquet"))) > 1
    assert plain(list(sp.open(tmp_path / "b"))) == plain(list(sp.open(tmp_path / "a")))


def test_patterns_and_lists_open_as_one_dataset(tmp_path):
    for name, count in (("a", 2), ("b", 3)):
        numbered(tmp_path / name, count, prefix=name)
    for url in (f"{tmp_path}/{{b,a}}", [tmp_path / "b", f"file://{tmp_path}/a/shardpipe.json"]):
        data = sp.open(url)
        assert [(each["__key__"], each["__index__"]) for each in data] == list(
            zip(["b0", "b1", "b2", "a0", "a1"], range(5), strict=True)
        )
    assert data[-1]["__key__"] == "a1"
    with pytest.raises(IndexError):
        data[5]
    with pytest.raises(KeyError):
        data.get("c0")
    with pytest.raises(sp.ShardpipeError, match=r"Open .*/\{a,b\} instead"):
        sp.open(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=2), "format version 2.*Upgrade"),
        (lambda m: m.update(requires=["zip"]), "requires.*zip.*Upgrade"),
        (lambda m: m["fields"]["number"].update(codec="exec"), "codec 'exec'"),
        (lambda m: m["shards"][0].update(path="../x.tar"), "outside"),
        (lambda m: m["index"][0].update(path="/etc/passwd"), "outside"),
        (lambda m: m["shards"].pop(), "not a valid manifest"),
        (lambda m: m.update(samples="3"), r"\$.samples"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(tmp_path, change, cause):
    numbered(tmp_path, 3, shard_size=1)
    file = tmp_path / "shardpipe.json"
    manifest = json.loads(file.read_text()) | {"from_a_later_version": 1}
    file.write_text(json.dumps(manifest), encoding="utf-8-sig")
    assert len(sp.open(tmp_path)) == 3
    change(manifest)
    file.write_text(json.dumps(manifest))
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.open(tmp_path)


def test_the_documented_format_is_enough_to_read_a_dataset(tmp_path):
    numbered(tmp_path, 12, shard_size=9000)
    manifest = json.loads((tmp_path / "shardpipe.json").read_text())
    rows = iter(
        [
            r
            for part in manifest["index"]
            for r in pq.read_table(tmp_path / part["path"]).to_pylist()
        ]
    )
    member, found = manifest["fields"]["input_ids"]["member"], []
    for shard in manifest["shards"]:
        data = (tmp_path / shard["path"]).read_bytes()
        assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (shard["bytes"], shard["xxh3"])
        for _, row in zip(range(shard["samples"]), rows, strict=False):
            payload = data[row[f"_offset:{member}"] :][: row[f"_size:{member}"]]
            assert xxhash.xxh3_64_intdigest(payload) == row[f"_xxh3:{member}"]
            found.append((row["key"], np.load(io.BytesIO(payload)).tolist()))

    assert found == [(s["__key__"], s["input_ids"].tolist()) for s in sp.open(tmp_path)]


@pytest.mark.slow
def test_tar_webdataset_and_hugging_face_read_the_shards(tmp_path):
    import datasets

    clips = [flac(np.full(100 + n, n, np.int16)) for n in range(7)]
    samples = [
        {"__key__": f"a.{n}", "flac": clip, "text": f"é {n}", "ids": np.arange(n + 1), "n": n}
        for n, clip in enumerate(clips)
    ]
    sp.write(samples, tmp_path / "data", shard_size=9000)
    shards = sorted(map(str, tmp_path.glob("data/*.tar")))
    expected = [(s["flac"], s["text"], s["ids"].tolist(), s["n"]) for s in samples]

    listed = [subprocess.run(["tar", "tf", s], capture_output=True, check=True) for s in shards]
    assert len(shards) > 1 and sum(len(done.stdout.split()) for done in listed) == 4 * 7
    stock = webdataset.WebDataset(shards, shardshuffle=False).decode()
    assert [(s["flac"], s["txt"], s["ids.npy"].tolist(), s["json"]["n"]) for s in stock] == expected
    options = {"split": "train", "streaming": True, "cache_dir": str(tmp_path / "cache")}
    rows = datasets.load_dataset("webdataset", data_files=shards, **options)
    assert isinstance(rows.features["flac"], datasets.Audio)
    undecoded = datasets.Features({**rows.features, "flac": datasets.Value("binary")})  # no FFmpeg
    rows = datasets.load_dataset("webdataset", data_files=shards, features=undecoded, **options)
    assert [(r["flac"], r["txt"], list(r["ids.npy"]), r["json"]["n"]) for r in rows] == expected


@pytest.mark.slow
def test_writing_and_opening_do_not_import_torch(tmp_path):
    code = (
        "import sys, shardpipe as sp; data = sp.write([{'n': 1}], sys.argv[1]);"
        "assert len(data) == len(data.index) == 1 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_column_of_two_types_across_datasets_is_text(tmp_path):
    for name, speaker in {"a": 19, "b": "abc"}.items():
        sp.write(
            [{"speaker": speaker, "ids": [2**53 + 1, 0.5]}], tmp_path / name, columns="speaker"
        )
    both = sp.open([tmp_path / "a", tmp_path / "b"])
    assert both.index["speaker"].to_pylist() == ["19", "abc"]
    assert (both[0]["speaker"], both[0]["ids"]) == (19, [2**53 + 1, 0.5])
