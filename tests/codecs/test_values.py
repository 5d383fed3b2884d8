"""Values keep their size and their meaning when they are stored."""

import io
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import shardpipe as sp
from tests.compatibility import VALUES
from tests.helpers import plain
from tests.vision.photos import photo

IDS = np.array([[0, 1, 2], [2, 0, 1]], np.uint8)
ALL_BITS = torch.arange(-(1 << 15), 1 << 15).short()


def requires(folder):
    latest = max([*folder.glob("versions/*.json")] or [folder / "shardpipe.json"])
    return set(json.loads(latest.read_text())["requires"]) - {"versions"}


def palette():
    (mask := Image.fromarray(IDS).convert("P")).putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return mask


def unchanged(sample):
    return sample


def copies(data_folder, run_cli):
    """The dataset, and what each way of copying it gives."""
    yield sp.open(data_folder)
    yield sp.write(sp.open(data_folder), data_folder.with_name("copy"))
    options = "--transform", f"{__name__}:unchanged", "--workers", 1
    run_cli("convert", "shards", data_folder, data_folder.with_name("transformed"), *options)
    yield sp.open(data_folder.with_name("transformed"))


def test_every_bfloat16_takes_two_bytes_and_older_releases_are_kept_out(tmp_path):
    data = sp.write(
        [{"x": ALL_BITS.view(torch.bfloat16), "one": torch.tensor(3.0).bfloat16()}], tmp_path
    )

    assert torch.equal(data[0]["x"].view(torch.int16), ALL_BITS) and data[0]["one"] == 3
    assert len(data.decode({"x": "bytes"})[0]["x"]) == 128 + 2 * len(ALL_BITS)
    assert requires(tmp_path) == {"bfloat16"}


def test_bfloat16_is_packed_padded_and_cut_into_segments_by_value(tmp_path, run_cli):
    values = torch.randn(8).bfloat16()
    documents = [{"input_ids": np.arange(len(x)), "x": x} for x in values.split([3, 5])]
    data = sp.write(documents, tmp_path / "documents")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": values.reshape(4, 2)}))
    (tmp_path / "pairs.json").write_text('[["a", 1]]')
    options = "--index", tmp_path / "pairs.json", "--segment-size", 2
    run_cli("convert", "pickle", tmp_path / "a.pkl", tmp_path / "segments", *options)

    def batch(view, size=1):
        return next(iter(sp.Stream(view, batch_size=size)))

    assert torch.equal(batch(data.pack(8))["x"][0], values)
    assert torch.equal(batch(data, 2)["x"][1], values[3:])
    assert torch.equal(batch(sp.open(tmp_path / "segments"))["features"].ravel(), values[2:6])


def test_a_dataset_with_bfloat16_as_float32_keeps_that_form(tmp_path):
    folder, new = shutil.copytree(VALUES / "wide", tmp_path / "old"), torch.randn(2).bfloat16()
    sp.write([{"__key__": "new", "x": new}], folder, append=True)
    old = sp.update(folder, [{"__key__": "0", "x": -new}])
    sp.write([{"x": new * 2}], tmp_path / "new")
    expected = [-new, new, new * 2]

    assert requires(folder) == set() and plain([s["x"] for s in old]) == plain(expected[:2])
    for order in (1, -1):
        both = sp.open([folder, tmp_path / "new"][::order])
        for data in (both, sp.write(both, tmp_path / f"copy{order}")):
            found = [each["x"] for each in data]
            assert plain(found) == plain(expected if order == 1 else [new * 2, -new, new])


@pytest.mark.parametrize("streamed", [False, True])
def test_the_pictures_of_a_hugging_face_dataset_keep_their_files(tmp_path, streamed):
    import datasets

    jpeg = photo(12, 8, orientation=6)
    (path := tmp_path / "a.jpg").write_bytes(jpeg)
    Image.new("RGB", (2, 2), "red").save(other := io.BytesIO(), "TGA")  # which only Pillow reads
    cells = [{"bytes": jpeg, "path": None}, {"bytes": None, "path": str(path)}]
    cells.append({"bytes": other.getvalue(), "path": None})
    kinds = {"image": datasets.Image(), "frames": datasets.Sequence(datasets.Image())}
    columns = {"image": cells, "frames": [cells[:2], [], cells[2:]]}
    hub = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    data = sp.write(hub.to_iterable_dataset() if streamed else hub, tmp_path / "data")
    stored = data.decode({"image": "bytes", "frames": "bytes"})

    assert stored[0]["image"] == stored[1]["image"] == jpeg and stored[0]["frames"].count(jpeg) == 2
    assert [each["image"].shape[1:] for each in data] == [r["image"].size[::-1] for r in hub]

    small = hub.with_transform(lambda rows: {"image": [x.resize((1, 1)) for x in rows["image"]]})
    assert sp.write(small, tmp_path / "small")[0]["image"].shape == (3, 1, 1)


@pytest.mark.parametrize("how", ["one shard", "many shards", "append"])
def test_pictures_may_follow_any_number_of_empty_lists(tmp_path, run_cli, how):
    folder, picture = tmp_path / "data", photo(6, 4, "png")
    samples = [
        {"__key__": str(n), "text": "a", "images": [picture] * (n == 300)} for n in range(302)
    ]
    if how == "append":
        sp.write(samples[:3], folder)
        sp.write(samples[3:], folder, append=True)
    else:
        sp.write(iter(samples), folder, shard_size="200kB" if how == "many shards" else "1GB")

    run_cli("verify", folder, "--decode", "--workers", 1)
    for data in copies(folder, run_cli):
        (batch,) = sp.Stream(data.require("images"), batch_size=302)
        assert list(map(len, batch["images"])) == [0] * 300 + [1, 0]
    assert sp.write(sp.open(folder).take([0]), tmp_path / "first")[0]["images"] == []
    assert "empty" in requires(folder) and requires(tmp_path / "copy") == set()


def test_a_sample_s_own_length_is_what_a_budget_counts(tmp_path, run_cli):
    pairs = [{"chosen": np.arange(5), "rejected": np.arange(n), "length": n} for n in (50, 60, 70)]
    sp.write(pairs, tmp_path / "data")
    for data in copies(tmp_path / "data", run_cli):
        assert data.index["length"].to_pylist() == [50, 60, 70]
        assert max(b["rejected"].numel() for b in sp.Stream(data, max_batch_length=120)) <= 120


@pytest.mark.parametrize("name", ["input_ids", "features"])
def test_a_length_that_contradicts_the_main_sequence_is_refused(tmp_path, name):
    with pytest.raises(sp.ShardpipeError, match=f"'length' is 9.* 4 rows of its '{name}'"):
        sp.write([{name: np.arange(4), "length": 9}], tmp_path)


def test_a_palette_mask_gives_its_ids_as_a_grey_one_does(tmp_path, run_cli):
    folder, expected = tmp_path / "data", torch.from_numpy(IDS).expand(3, 2, 3)

    def sample(key, mask):
        masks = {"mask.png": mask, "label": mask, "masks": [mask]}
        return {"__key__": key, "image": palette(), "sketch": palette(), **masks}

    sp.write([sample("grey", Image.fromarray(IDS))], folder)
    sp.write([sample("palette", palette())], folder, append=True)
    for data in copies(folder, run_cli):
        for each in data:
            assert all(
                torch.equal(m, expected) for m in (each["mask"], each["label"], *each["masks"])
            )
            assert each["image"].unique().tolist() == each["sketch"].unique().tolist() == [0, 128]
    assert np.array_equal(data.decode({"mask": "pil"})[1]["mask"], IDS)
    assert "palette" in requires(folder)


def test_older_releases_can_read_masks_without_a_palette(tmp_path):
    sp.write([{"mask": Image.fromarray(IDS)}], tmp_path)
    assert requires(tmp_path) == set()


def test_stored_palette_masks_keep_their_colours_also_beside_new_ones(tmp_path):
    old = shutil.copytree(VALUES / "colours", tmp_path / "old")
    sp.write([{"__key__": "more", "mask": palette()}], old, append=True)
    sp.write([{"mask": palette()}], tmp_path / "new")
    for order in (1, -1):
        both = sp.open([old, tmp_path / "new"][::order])
        for data in (both, sp.write(both, tmp_path / f"copy{order}")):
            assert [each["mask"].max() for each in data] == [128, 128, 2][::order]


def test_odd_values_come_back(tmp_path):
    sample = {
        "features": torch.randn(5, 3),
        "half": torch.randn(7).half()[::2],
        "mask": np.array([[True], [False]]),
        "nothing": np.empty((0, 4), np.float32),
        "scalar": torch.tensor(2.5),
        "name": "",
        "count": np.int64(3),
        "huge": 2**70,
        "score": float("inf"),
        "flag": True,
        "none": None,
    }
    read = sp.write([sample], tmp_path)[0]

    as_tensors = {"count": 3}
    as_tensors |= {name: torch.from_numpy(sample[name]) for name in ("mask", "nothing")}
    assert plain(read) == plain({"__key__": "0", "__index__": 0, **sample, **as_tensors})


@pytest.mark.parametrize(
    ("sample", "measured"),
    [
        ({"mel": np.ones((500, 2)), "length": 5.0}, {"length": 5}),
        ({"mel": np.ones((80, 500)), "length": 500}, {"length": 500}),
        ({"input_ids": np.ones((1, 9), int)}, {"length": 9}),
        ({"image": np.ones((9, 9, 3)), "length": 2}, {"length": 2}),
        ({"embedding": np.ones(500), "length": 5}, {"length": 5}),
        ({"audio": np.ones((1, 8000)), "sample_rate": 16000, "duration": 500}, {"duration": 0.5}),
        ({"audio": np.ones((8000, 2)), "sample_rate": 16000.0}, {"duration": 0.5, "length": 8000}),
    ],
)
def test_the_index_has_measured_lengths_and_the_sample_its_own(tmp_path, sample, measured):
    data = sp.write([sample], tmp_path)
    assert data.index.select(list(measured)).to_pylist() == [measured]
    assert all(data[0][name] == sample[name] for name in measured if name in sample)


@pytest.mark.parametrize(
    "values",
    [
        [torch.eye(2).to_sparse()],
        [torch.zeros(2, dtype=torch.float8_e4m3fn)],
        [torch.zeros(2, device="meta")],
        [np.ones(2, np.longdouble)],
        [np.ma.array([1, 2], mask=[0, 1])],
        [2**53 + 1, 0.5],
        [np.datetime64(1, "ns")],
    ],
)
def test_a_value_that_would_not_come_back_is_refused(tmp_path, values):
    with pytest.raises(sp.ShardpipeError):
        sp.write(({"v": value} for value in values), tmp_path, shard_size=1)
