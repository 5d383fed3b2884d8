"""What a deletion leaves of its samples, and what a small change costs."""

import json
import pickle
import shutil

import numpy as np
import pytest

import shardpipe as sp
from shardpipe.format import index, pieces
from tests.compatibility import SECOND
from tests.corpora import contents
from tests.growth_corpora import captioned_shard, clips, delete, held
from tests.tars import stock
from tests.text_corpora import jsonl


def test_erasing_rewrites_only_the_shards_of_the_samples_and_ends_earlier_versions(
    tmp_path, run_cli
):
    data, before = clips(url := tmp_path / "data", columns="speaker"), contents(url)
    expected = held(data, ["k1", "k2"])
    delete(run_cli, url, ["k1"], tmp_path)
    assert len(stock(*url.glob("*.tar"))) == 20
    delete(run_cli, url, ["k1", "k2"], tmp_path, "--erase")

    after = contents(url)
    assert held(sp.open(url)) == expected and len(stock(*url.glob("*.tar"))) == 18
    assert [n for n in before if n.endswith(".tar") and before[n] != after.get(n)] == [
        "shard-000000.tar"
    ]
    for version in (1, 2):
        with pytest.raises(sp.ShardpipeError, match="erased"):
            sp.open(url, version=version)
    assert "already there" in delete(run_cli, url, ["k2"], tmp_path, "--erase")
    for command in (["verify", "--decode"], ["info"], ["info", "--versions"]):
        run_cli(*command, url)
    run_cli("update", url, "--delete-where", "speaker=s3", "--erase")
    assert set(sp.open(url).index["speaker"].to_pylist()) == {"s0", "s1", "s2"}


def test_a_next_release_brings_back_no_one_who_withdrew(tmp_path, run_cli):
    clips(url := tmp_path / "data", range(4))
    delete(run_cli, url, ["k1"], tmp_path, "--erase")
    sp.write(sp.open(url), tmp_path / "folded")
    clips(tmp_path / "merged", [4])
    sp.write(sp.open(url), tmp_path / "merged", append=True)
    for each in (url, tmp_path / "folded", tmp_path / "merged"):
        data = clips(each, range(6), append=True, new_keys=True)
        assert sorted(data.index["key"].to_pylist()) == ["k0", "k2", "k3", "k4", "k5"]


def test_an_append_is_known_again_after_erasing_and_folding(tmp_path, run_cli):
    clips(url := tmp_path / "data", range(3), info={"of": 1})
    clips(url, range(3, 6), append=True)
    clips(url, range(6, 8), append=True)
    delete(run_cli, url, ["k1", "k4"], tmp_path)
    run_cli("update", url, "--delete-where", "score=2", "--erase")  # k4, which is gone already
    assert "Text 4" not in [each["txt"] for each in stock(*url.glob("*.tar"))]
    sp.write(sp.open(url), tmp_path / "folded")
    for each in (url, tmp_path / "folded"):
        assert len(clips(each, range(6, 8), append=True)) == 6
        for numbers in (range(3), range(3, 6)):
            with pytest.raises(sp.ShardpipeError, match="1 of them were deleted"):
                clips(each, numbers, append=True)


def test_deleted_samples_come_back_although_others_have_their_keys(tmp_path, run_cli):
    for week in (1, 2, 2):
        data = sp.write([{"week": week}] * 2, tmp_path, append=True)
        assert len(data) == 2 * week
        if week == 2:
            run_cli("update", tmp_path, "--delete-where", "week=2", "--keep-bytes")


def test_erasing_removes_what_a_killed_change_has_left(tmp_path, run_cli):
    clips(url := tmp_path / "data", range(3))
    sp.update(url, [{"__key__": "k0", "rank": 1}])
    for name in (
        "added/.fields-0123456789abcdef.tar.0a.tmp",
        ".shard-x0123456789ab-000000.tar.0a.tmp",
    ):
        (url / name).write_text("Text 1")
    delete(run_cli, url, ["k1"], tmp_path, "--erase")
    assert not any(b"Text 1" in each for each in contents(url).values())


def test_dense_documents_are_erased(tmp_path, run_cli):
    records = [{"id": f"d{n}", "input_ids": [1000 + n] * (4 + n * 50)} for n in range(30)]
    url = tmp_path / "data"
    run_cli("convert", "tokens", jsonl(tmp_path / "in.jsonl", records), url, "--dense")
    expected = held(sp.open(url), ["d3", "d29"])
    delete(run_cli, url, ["d3", "d29"], tmp_path, "--erase")
    data = sp.open(url)
    assert held(data) == expected
    assert not any(np.full(4, 1003, np.uint16).tobytes() in each for each in contents(url).values())
    rows = np.concatenate([row["input_ids"] for row in data.pack(64)])
    assert set(rows[rows >= 1000]) == {1000 + n for n in range(29) if n != 3}
    run_cli("verify", url, "--decode")


def test_the_segments_of_an_erased_array_go_with_it(tmp_path, run_cli):
    arrays = {name: np.full((6, 2), n + 0.3) for n, name in enumerate("abc")}
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(arrays))
    (tmp_path / "pairs.json").write_text(json.dumps([["c", 1], ["a", 2], ["b", 0], ["a", 0]]))
    options = "--index", tmp_path / "pairs.json", "--segment-size", 4
    run_cli("convert", "pickle", tmp_path / "in.pkl", url := tmp_path / "data", *options)
    delete(run_cli, url, ["a"], tmp_path, "--erase")
    assert [int(each["features"][0, 0]) for each in sp.open(url)] == [2, 1]
    assert not any(arrays["a"].tobytes() in each for each in contents(url).values())
    again = "convert", "pickle", tmp_path / "in.pkl", url, *options, "--append", "--new-keys"
    assert "does not work for segments" in run_cli(*again, status=2)


def test_what_an_earlier_release_deleted_can_be_erased(tmp_path, run_cli):
    url = shutil.copytree(SECOND / "changed", tmp_path / "data")
    expected = held(sp.open(url))
    delete(run_cli, url, ["d0", "d9"], tmp_path, "--erase")
    assert held(sp.open(url)) == expected and len(stock(*url.glob("*.tar"))) == len(expected)
    run_cli("verify", url, "--decode")


def test_other_writers_shards_are_never_erased(tmp_path, run_cli):
    captioned_shard(tmp_path / "data/0.tar", range(3))
    run_cli("index", url := tmp_path / "data")
    before = contents(url)
    assert "another writer's" in delete(run_cli, url, ["00001"], tmp_path, "--erase", status=1)
    assert contents(url) == before


@pytest.mark.slow
def test_a_small_change_costs_about_its_own_size(tmp_path, monkeypatch, run_cli):
    def grown():
        sizes.append(sum(map(len, contents(url).values())))
        return sizes[-1] - sizes[-2]

    monkeypatch.setattr(pieces, "PIECED_ROWS", 1000)
    monkeypatch.setattr(index, "PART_ROWS", 1 << 16)
    documents = [{"id": f"d{n}", "input_ids": [n % 999, 7], "n": n} for n in range(20_001)]
    url, sizes = tmp_path / "data", [0]
    run_cli("convert", "tokens", jsonl(tmp_path / "in.jsonl", documents[:-1]), url, "--dense")
    grown()
    assert (url / "index-00000.parquet").stat().st_size > 100_000
    run_cli(
        "convert",
        "tokens",
        jsonl(tmp_path / "in.jsonl", documents[-1:]),
        url,
        "--dense",
        "--append",
    )
    assert grown() < 40_000
    data = sp.update(url, [{"__key__": "d5", "input_ids": np.array([3, 4]), "tag": "new"}])
    assert grown() < 40_000
    batch = next(iter(sp.Stream(data.select_fields(["input_ids"]), batch_size=7)))
    assert batch["input_ids"][4:].tolist() == [[4, 7], [3, 4], [6, 7]] and data[5]["tag"] == "new"
    run_cli("verify", url)
