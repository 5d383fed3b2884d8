"""Other writers' shards are read as tarfile and webdataset read them, and nothing is lost."""

import gzip
import io
import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipe as sp
from shardpipe.format.walk import Walk
from shardpipe.reading import shards
from tests.helpers import numbered, plain, real_keys
from tests.tars import array, labelled, picture, sound, stock, tar_bytes, write_tar
from tests.webserver import WebServer

NAMES = st.text("ab.é語/ -", min_size=1, max_size=130).filter(lambda name: name[-1] != "/")
MEMBERS = st.lists(st.tuples(NAMES, st.none() | st.binary(max_size=1100)), max_size=5)
FORMATS = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])


def keys(data):
    return [sample["__key__"] for sample in data]


def fields(sample):
    return {name: value for name, value in sample.items() if not name.startswith("__")}


@pytest.mark.slow
@settings(max_examples=150)
@given(MEMBERS, FORMATS, st.data())
def test_the_walk_agrees_with_tarfile_and_notices_any_cut(content, format, draw):
    data = tar_bytes(content, format)
    walk = Walk(io.BytesIO(data).read)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        expected = [(e.name, e.offset_data, tar.extractfile(e).read()) for e in tar if e.isfile()]
    assert [(e.name, e.offset, e.data) for e in walk if e.kind == "file"] == expected
    end = walk.end + 1024
    for size in (draw.draw(st.integers(0, end - 1)), *range(0, end, 512)):
        with pytest.raises(ValueError, match="cut short"):
            list(Walk(io.BytesIO(data[:size]).read))


def test_every_changed_byte_of_a_header_is_noticed():
    data = tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])
    for place in (*range(1024, 1024 + 154), *range(1024 + 156, 1536)):  # all but the sum's padding
        changed = bytearray(data)
        changed[place] ^= 1
        with pytest.raises(ValueError, match="byte 1,024 is damaged"):
            list(Walk(io.BytesIO(changed).read))


@pytest.mark.parametrize("name", ["compressed.tar", "mpdata.tar", "tendata.tar"])
def test_real_shards_equal_stock_webdataset(shared, tmp_path, run_cli, name):
    file = shared / "webdataset" / name
    expected = stock(file)
    run_cli("index", file, "--out", tmp_path)
    for data in (sp.open(file), sp.open(file, index=tmp_path)):
        assert keys(data) == keys(expected)
        for ours, theirs in zip(data, expected, strict=True):
            if "ten" in theirs:
                theirs = {"ten": [torch.tensor(each) for each in theirs["ten"]]}
            assert plain(fields(ours)) == plain(fields(theirs))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_odd_names_are_grouped_as_webdataset_groups_them(tmp_path, run_cli, format):
    long = "d" * 90 + "/" + "語" * 20
    content = [
        ("__meta__/a.txt", b"no sample"),
        ("v1.0", None),
        ("v1.0/README", b"no sample"),
        ("v1.0/a.CLS", b"1"),
        ("v1.0/a.left.txt", b""),
        ("./b.json", b'{"a": [1]}'),
        ("link.txt", (tarfile.SYMTYPE, "b.json")),
        (f"{long}.txt", b"long"),
        (f"{long}.unknown", b"\xff"),
    ]
    file = write_tar(tmp_path / "odd.tar", content, format)
    with pytest.raises(sp.ShardpipeError, match=r"odd.tar holds 1 symbolic links.*--dereference"):
        sp.open(file)
    report = run_cli("index", tmp_path)
    assert "without an extension left out: 1" in report and "samples without 'cls': 2" in report
    data, expected = sp.open(tmp_path), stock(file)
    assert keys(data) == keys(expected) == ["v1.0/a", "./b", long]
    assert list(map(fields, data)) == list(map(fields, expected))


def test_scattered_members_and_hard_links_are_kept(tmp_path):
    content = [("a.txt", b"A"), ("b.txt", (tarfile.LNKTYPE, "a.txt")), ("._a.txt", b"litter")]
    file = write_tar(tmp_path / "0.tar", [*content, ("b.cls", b"2"), ("a.cls", b"1")])
    assert list(map(fields, sp.open(file))) == [{"txt": "A", "cls": 1}, {"txt": "A", "cls": 2}]


GOOD = tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD[:1024], "cut short at byte 1,024"),
        (GOOD[:2048], "cut short at byte 2,048"),
        (b"", "cut short at byte 0"),
        (GOOD + GOOD, "goes on after an end marker"),
        (b"<html>" * 200, "not a tar file"),
        (gzip.compress(GOOD), "convert shards"),
        (tar_bytes([("a.txt", b"1"), ("a.TXT", b"2")]), "'a.TXT' twice"),
        (tar_bytes([(f"a.{n}.txt", b"") for n in range(300)]), "256 different extensions"),
        (tar_bytes([("README", b"")]), "no samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_shard_is_an_error_and_leaves_no_index(tmp_path, run_cli, data, message):
    (tmp_path / "0.tar").write_bytes(data)
    assert message in run_cli("index", tmp_path, status=1)
    assert [file.name for file in tmp_path.iterdir()] == ["0.tar"]
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.open(tmp_path)


def test_media_get_their_usual_names_and_index_columns(tmp_path):
    content = [("a.flac", sound(8000)), ("a.txt", b"one"), ("a.noise.wav", sound(80, "WAV", 8000))]
    content += [("b.wav", sound(4000, "WAV")), ("b.txt", b"two"), ("b.noise.wav", sound(8, "WAV"))]
    speech = sp.open(write_tar(tmp_path / "speech.tar", content))
    assert speech.index["duration"].to_pylist() == [0.5, 0.25]
    (batch,) = sp.Stream(speech, max_batch_length=1.0)
    assert batch["audio_lengths"].tolist() == [8000, 4000] and batch["text"] == ["one", "two"]
    assert batch["sample_rate"].tolist() == [16000] * 2 and batch["noise.wav"][0][1] == 8000

    content = [("a.seg.png", picture("PNG", 2, 2)), ("a.jpg", picture("JPEG"))]
    images = sp.open(write_tar(tmp_path / "i.tar", [*content, ("b.png", picture("PNG", 3, 4))]))
    assert images.index["width"].to_pylist() == [8, 3]
    assert [tuple(sample["image"].shape) for sample in images] == [(3, 6, 8), (3, 4, 3)]
    assert images[0]["seg.png"][:, 0, 0].tolist() == [200, 100, 0]


def test_arrays_are_padded_if_any_shard_has_another_length(tmp_path):
    for n in (1, 2):
        content = [("a.fixed.npy", array(np.ones(3, ">i4"))), ("a.npy", array(np.ones((n, 2))))]
        write_tar(tmp_path / f"{n}.tar", content)
    (batch,) = sp.Stream(sp.open(tmp_path), max_batch_length=4)
    assert batch["npy"].shape == (2, 2, 2) and batch["npy_lengths"].tolist() == [1, 2]
    assert batch["fixed.npy"].tolist() == [[1] * 3] * 2 and "fixed.npy_lengths" not in batch


def test_pickles_stay_bytes_unless_the_user_trusts_them(tmp_path, run_cli):
    saved = io.BytesIO()
    torch.save([1], saved)
    content = {"pyd": pickle.dumps([1]), "pth": saved.getvalue(), "npy": array(np.array([1], "O"))}
    write_tar(tmp_path / "0.tar", [(f"a.{name}", data) for name, data in content.items()])
    run_cli("index", tmp_path)
    assert fields(sp.open(tmp_path)[0]) == content
    assert [list(v) for v in fields(sp.open(tmp_path, trust_pickle=True)[0]).values()] == [[1]] * 3

    manifest = json.loads((tmp_path / "shardpipe.json").read_text())
    manifest["fields"]["pyd"]["codec"] = "webdataset+pickle"
    (tmp_path / "shardpipe.json").write_text(json.dumps(manifest))
    for url in (tmp_path, tmp_path / "0.tar"):
        with pytest.raises(sp.ShardpipeError, match="codec"):
            sp.open(url)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("txt.gz", gzip.compress(bytes(2000))),
        ("txt.gz", gzip.compress(b"cut")[:-4]),
        (
            "ten",
            (b"~TenBin~" + bytes(8)) * 3 + b"~TenBin~" + (-64).to_bytes(8, "little", signed=True),
        ),
        ("jpg", b""),
        ("cls", b"cat"),
        ("npy", array(np.ones(9))[:-1]),
    ],
    ids=range(6),
)
def test_a_member_that_does_not_decode_is_a_damaged_sample(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr("shardpipe.codecs.webdataset.MAX_UNPACKED_BYTES", 1000)
    opened = sp.open(write_tar(tmp_path / "0.tar", [(f"a.{name}", data), ("b.txt", b"")]))
    with pytest.raises(sp.ShardpipeError, match=r"0\.tar is damaged at sample 'a'"):
        opened[0]


@pytest.mark.slow
def test_the_index_is_the_same_for_any_workers_and_spelling(tmp_path, cli, run_cli):
    source = labelled(tmp_path / "shards")
    cli("index", source, "--out", tmp_path / "a", "--workers", 2)
    spellings = [f"{source}/*.tar"], [f"{source}/part-{{0..2}}.tar"], sorted(source.iterdir())
    for spelling in spellings:  # another index would need --overwrite
        assert "15 samples" in run_cli("index", *spelling, "--out", tmp_path / "a", "--workers", 1)
    assert "--overwrite" in run_cli(
        "index", source / "part-0.tar", "--out", tmp_path / "a", status=1
    )
    data = sp.open(source, index=tmp_path / "a")
    ranks = [sp.Stream(data, batch_size=4, shuffle=True, rank=r, world_size=2) for r in (0, 1)]
    assert sorted(real_keys([*ranks[0], *ranks[1]])) == sorted(keys(stock(*source.iterdir())))
    with pytest.raises(sp.ShardpipeError, match="index="):
        sp.open(tmp_path / "a")


@pytest.mark.parametrize("apart", [False, True])
def test_some_of_the_indexed_shards_give_just_their_samples(tmp_path, run_cli, monkeypatch, apart):
    source, index = labelled(tmp_path / "shards"), tmp_path / "index" if apart else None
    run_cli("index", source, "--workers", 1, *(["--out", index] if apart else []))
    monkeypatch.setattr(shards, "MAX_UNINDEXED_BYTES", 0)
    data = sp.open(f"{source}/part-{{2,0}}.tar", index=index)
    assert [sample["cls"] for sample in data] == [*range(10, 15), *range(5)]
    assert [sample["__index__"] for sample in data] == list(range(10))
    assert data.index["key"].to_pylist() == keys(data)
    with pytest.raises(sp.ShardpipeError, match="shardpipe index"):
        sp.open(write_tar(source / "new.tar", [("a.txt", b"")]), index=index)


def test_shards_in_several_folders_share_an_index(tmp_path, run_cli):
    labelled(tmp_path / "all/a", 1, 2), labelled(tmp_path / "all/b", 1, 3)
    run_cli("index", f"{tmp_path}/all/*/*.tar", "--out", tmp_path / "index", "--workers", 1)
    assert len(sp.open(tmp_path / "all", index=tmp_path / "index")) == 5
    assert len(list(sp.open(tmp_path / "all/b/part-0.tar", index=tmp_path / "index"))) == 3


def test_own_shards_are_opened_through_their_manifest(tmp_path, run_cli):
    whole = numbered(tmp_path, 20, shard_size="8kB")
    assert plain(list(sp.open(f"{tmp_path}/shard-*.tar"))) == plain(list(whole))
    second = sp.open(tmp_path / "shard-000001.tar")
    assert plain(fields(second[0])) == plain(fields(whole.get(second[0]["__key__"])))
    assert "of its own" in run_cli("index", tmp_path, "--overwrite", status=1)


@pytest.mark.parametrize("size", [1, 20_000])
def test_samples_added_after_indexing_are_not_lost_in_silence(tmp_path, run_cli, size):
    file = write_tar(tmp_path / "0.tar", [("a.txt", b"")])
    run_cli("index", tmp_path)
    write_tar(tmp_path / "1.tar", [("c.txt", b"")])
    write_tar(file, [("a.txt", b""), ("b.txt", bytes(size))])
    for url in (tmp_path, file):
        with pytest.raises(sp.ShardpipeError, match="changed since it was indexed"):
            sp.open(url)
    run_cli("index", tmp_path, "--overwrite", "--workers", 1)
    assert keys(sp.open(tmp_path)) == ["a", "b", "c"]


@pytest.mark.parametrize("apart", [False, True])
def test_only_tar_files_that_were_left_out_on_purpose_may_be_missing_from_an_index(
    tmp_path, run_cli, caplog, apart
):
    folder = tmp_path / "data"
    for name in ("x/train", "y/train", "y/val"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_tar(folder / f"{name}.tar", [(f"{name}.txt", b"")])
    index = tmp_path / "index" if apart else None
    command = "index", folder / "*/train*.tar", "--out", index or folder, "--workers", 1
    run_cli(*command)
    assert len(sp.open(folder, index=index)) == 2 and not caplog.text

    for name, count in [("y/train-2", 3), ("y/test", 3)]:  # the first is added, the second left out
        write_tar(folder / f"{name}.tar", [(f"{name}.txt", b"")])
        with pytest.raises(sp.ShardpipeError, match=f"not in its index: 1, such as {name}.tar"):
            sp.open(folder, index=index)
        assert len(sp.open(folder, index=index, version=1)) == 2
        run_cli(*command)
        assert len(sp.open(folder, index=index)) == count and not caplog.text

    (index or folder).joinpath("shardpipe-left-out.json").unlink()  # as earlier releases left it
    with pytest.raises(sp.ShardpipeError, match=r"not in its index: 2, such as y/test\.tar"):
        sp.open(folder, index=index)
    run_cli(*command)
    data = sp.open(folder, index=index)
    assert (len(data), data.version) == (3, 2)


def test_shards_indexed_on_the_spot_reach_workers(tmp_path):
    stream = sp.Stream(sp.open(labelled(tmp_path)), batch_size=4, shuffle=True)
    expected = plain(list(stream))
    loader = sp.Loader(pickle.loads(pickle.dumps(stream)), num_workers=2)
    assert plain(list(loader)) == expected
    loader.close()


def test_stock_stages_run_over_a_stream_in_every_epoch(tmp_path):
    stream = sp.Stream(sp.open(labelled(tmp_path)), shuffle=True)
    pipeline = wds.DataPipeline(
        stream,
        wds.map(lambda s: {**s, "twice": 2 * s["cls"]}),
        wds.to_tuple("twice"),
        wds.batched(4),
    )
    orders = []
    for epoch in range(2):
        stream.set_epoch(epoch)
        orders.append([int(value) for (batch,) in pipeline for value in batch])
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == [*range(0, 30, 2)]


def test_shards_in_a_bucket_are_indexed_and_converted(tmp_path, minio, bucket, cli, run_cli):
    expected = plain(list(sp.open(labelled(tmp_path / "local"))))
    url = minio.upload(tmp_path / "local", f"{bucket}/old")
    with pytest.raises(sp.ShardpipeError, match="shardpipe index"):
        sp.open(url)
    cli("convert", "shards", f"{url}/*.tar", tmp_path / "copy", "--workers", 2)
    cli("index", url, "--workers", 2)
    for data in (sp.open(url), sp.open(f"{url}/part-{{0..2}}.tar"), sp.open(tmp_path / "copy")):
        assert plain(list(data)) == expected
    assert "another OUT" in run_cli("convert", "shards", url, f"{url}/", status=2)


def test_shards_on_the_web_are_read_through_an_index_kept_here(tmp_path, run_cli, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    expected = plain(list(sp.open(labelled(tmp_path / "site"))))
    with WebServer(tmp_path) as server:
        url = f"http://127.0.0.1:{server.server_port}/site"
        run_cli("index", f"{url}/part-{{0..2}}.tar", "--out", tmp_path / "index", "--workers", 1)
        for each in (url, f"{url}/part-{{0..2}}.tar"):
            assert plain(list(sp.open(each, index=tmp_path / "index"))) == expected


def test_named_members_in_several_formats_are_one_field_unless_a_sample_has_both(tmp_path):
    members = [("a.image.jpg", picture("JPEG")), ("b.image.png", picture("PNG"))]
    data = sp.open(write_tar(tmp_path / "one.tar", members))
    assert len(next(iter(sp.Stream(data, batch_size=2)))["image"]) == 2
    both = sp.open(write_tar(tmp_path / "two.tar", [*members, ("b.image.jpg", picture("JPEG"))]))
    assert {"image", "image.png"} <= both[1].keys()
