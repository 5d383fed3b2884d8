"""`write` with `read`, and with Pillow images and several media in a sample."""

import functools
import json
import os
import random
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shardpipe as sp
from tests.corpora import contents
from tests.media_corpora import decoded, picture, recording, stored


def read_sized(sizes):
    if not sizes:
        raise sp.Skip
    for size in sizes:
        draws = [random.random(), np.random.rand(), torch.rand(1).item(), sp.context().rng.random()]
        yield {"blob": bytes(size), "draws": draws}


def read_logged(log, fail_at, item):
    with log.open("a") as file:
        file.write(f"{item}\n")
    if item == fail_at and log.with_name("broken").exists():
        return 1 / 0
    return {"blob": bytes(3000), "item": item}


def reads(log):
    found = list(map(int, log.read_text().split()))
    log.unlink()
    return found


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(st.lists(st.sampled_from([0, 900, 30_000]), max_size=4), max_size=30),
    st.integers(2, 3),
)
def test_the_bytes_are_the_same_for_any_workers_and_parts(tmp_path_factory, items, count):
    folder, items = tmp_path_factory.mktemp("items"), [*items, [5]]
    write = functools.partial(sp.write, items, read=read_sized, shard_size=20_000)
    data = write(folder / "one", workers=1)
    write(folder / "many", workers=count)
    parts = [write(folder / "parts", workers=1, part=(n, count)) for n in reversed(range(count))]

    assert contents(folder / "one") == contents(folder / "many") == contents(folder / "parts")
    assert len(parts[-1]) == len(data) == len(write(folder / "one"))
    expected = [(f"{n}-{m}", size) for n, sizes in enumerate(items) for m, size in enumerate(sizes)]
    assert [(each["__key__"], len(each["blob"])) for each in data] == expected
    assert len({draw for each in data for draw in each["draws"].tolist()}) == 4 * len(data)
    shards = json.loads((folder / "one/shardpipe.json").read_text())["shards"]
    assert all(each["bytes"] <= 20_000 or each["samples"] == 1 for each in shards)
    assert [each["path"] for each in shards] == sorted(
        each.name for each in folder.glob("one/*.tar")
    )


@pytest.mark.parametrize("shard_size", ["40kB", "1GB"])
def test_each_item_is_read_once_and_workers_share_even_one_shard(tmp_path, shard_size):
    def read(item):
        return read_logged(tmp_path / "log", None, item) | {"process": os.getpid()}

    data = sp.write(iter(range(300)), tmp_path / "out", read=read, workers=2, shard_size=shard_size)
    assert sorted(reads(tmp_path / "log")) == data.index["item"].to_pylist() == list(range(300))
    processes = set(data.index["process"].to_pylist()[20:])
    assert len(processes) > 1 and os.getpid() not in processes


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rerun_gives_what_read_gives_by_now(tmp_path, workers):
    labels = dict.fromkeys(range(80), 0)  # which lacks the last item

    def write(name):
        options = {"workers": workers, "shard_size": "40kB"}
        return sp.write(range(81), tmp_path / name, read=read, **options)

    def read(item):
        return {"blob": bytes(3000), "label": labels[item]}

    with pytest.raises(sp.ShardpipeError, match="item 80"):
        write("out")
    labels |= {50: 1, 80: 1}

    assert write("out").index["label"].to_pylist() == list(labels.values())
    write("fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("first", "second", "join"),
    [
        (lambda: 1, lambda: 2, False),
        (lambda: np.ones(9), lambda: np.ones(9) * 1.1, False),
        (lambda: np.ones(9), lambda: np.ones(9) + 1e-7, True),
        (lambda: 0.5, lambda: 0.5 + 1e-9, True),
        (lambda: os.urandom(9), lambda: os.urandom(9), True),
    ],
    ids=["labels", "scale", "rounded arrays", "rounded numbers", "noise"],
)
def test_parts_join_unless_read_has_changed_between_them(tmp_path, first, second, join):
    def write(part, value):
        options = {"workers": 1, "shard_size": "8kB", "part": part}
        return sp.write(range(30), tmp_path, read=lambda _: {"value": value()}, **options)

    assert write("0/2", first) is None
    assert (write("1/2", second) is not None) == join


@pytest.mark.slow
@pytest.mark.parametrize("draw", ["0", "__import__('torch').rand(1).item()"])
def test_parts_in_other_processes_agree_and_only_read_imports_torch(tmp_path, draw):
    script = (
        "import sys, shardpipe as sp\n"
        "items = [{f'{n}{c}' for c in 'abcdef'} for n in range(30)]\n"
        f"read = lambda item: dict(text=min(item), draw={draw})\n"
        "sp.write(items, 'out', read=read, shard_size=9000, part=sys.argv[1], workers=1)\n"
        f"assert ('torch' in sys.modules) == {draw != '0'}"
    )
    for part in ("0/2", "1/2"):
        subprocess.run([sys.executable, "-c", script, part], cwd=tmp_path, check=True)
    here = sp.write(range(30), tmp_path / "here", read=lambda _: {"draw": eval(draw)}, workers=1)
    assert sp.open(tmp_path / "out").index["draw"] == here.index["draw"]


@pytest.mark.slow
def test_a_write_in_the_background_and_the_main_thread_leave_each_other_s_draws_alone(tmp_path):
    write = functools.partial(sp.write, [[9, 9]] * 40, read=read_sized, workers=1, shard_size=9000)
    write(tmp_path / "main")
    random.seed(1)
    draws = []
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write, tmp_path / "background")
        while not wait([writing], 0.001).done:
            draws.append(random.random())
        writing.result()

    assert contents(tmp_path / "background") == contents(tmp_path / "main")
    reference = random.Random(1)
    assert draws and draws == [reference.random() for _ in draws]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("bad", "shard_size"), [(0, "1MB"), (70, "1MB"), (70, "20kB")])
def test_an_exception_names_its_item_and_keeps_its_traceback(
    tmp_path, caplog, workers, bad, shard_size
):
    (tmp_path / "broken").touch()
    read = functools.partial(read_logged, tmp_path / "log", bad)
    write = functools.partial(
        sp.write, range(80), tmp_path / "out", read=read, workers=workers, shard_size=shard_size
    )
    with pytest.raises(
        sp.ShardpipeError, match=f"item {bad}, {bad}: ZeroDiv.*max_errors=N"
    ) as caught:
        write()
    assert "return 1 / 0" in "".join(traceback.format_exception(caught.value))
    assert len(write(max_errors=1)) == 79 and f"Skipped: `read` failed on item {bad}" in caplog.text


def test_messages_spell_options_as_python_does(tmp_path):
    sp.write([{"n": 1}], tmp_path)
    for options, remedy in [({}, "overwrite=True"), ({"new_keys": True}, "append=True")]:
        with pytest.raises(sp.ShardpipeError, match=remedy) as caught:
            sp.write([{"n": 2}], tmp_path, **options)
        assert " --" not in str(caught.value)


def test_the_caller_s_generators_are_left_alone_and_items_are_copied(tmp_path):
    def items(row):
        for _ in range(50):
            row["draw"] = random.random()
            yield row

    random.seed(1)
    expected = [row["draw"] for row in items({})]
    random.seed(1)
    data = sp.write(items({}), tmp_path, read=dict, workers=1, shard_size="5kB")
    assert data.index["draw"].to_pylist() == expected


@pytest.mark.parametrize(
    ("items", "options", "cause"),
    [
        ([1], {"read": lambda _: None}, "it gave a NoneType"),
        ([lambda: 1], {"read": dict}, "Item 0 cannot be pickled"),
        ([[]], {"read": read_sized}, "holds no samples.*`read` skipped: 1"),
        ([1], {"read": "f"}, "Give a function"),
        ([1], {"read": dict, "part": (2, 2)}, "is not I/N"),
        ([1], {"read": dict, "engine": "spark"}, "'local' or 'ray'"),
    ],
)
def test_misuse_is_named(tmp_path, items, options, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.write(items, tmp_path, **options)


def test_pillow_images_come_back_exactly_and_unread_files_keep_their_bytes(tmp_path):
    file = picture(tmp_path / "a.jpg")
    flipped = Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    depth = Image.fromarray(np.arange(0, 60_000, 10_000, np.uint16).reshape(2, 3))
    lists = [[], [flipped, file.read_bytes()], []]
    images = [Image.open(file), flipped, flipped.convert("L")]
    samples = [
        {"image": a, "depth": depth, "frames": b} for a, b in zip(images, lists, strict=True)
    ]
    data = sp.write(samples, tmp_path / "out")

    assert stored(tmp_path / "out", "image")["0"] == file.read_bytes()
    for sample, image in zip(data, images, strict=True):
        assert np.array_equal(sample["image"].permute(1, 2, 0), image.convert("RGB"))
        assert np.array_equal(sample["depth"][0], depth)
    batch = next(iter(sp.Stream(data, batch_size=3)))
    assert list(map(len, batch["frames"])) == [0, 2, 0]
    assert torch.equal(batch["frames"][1][0], batch["frames"][1][1].flip(2))
    assert data.decode({"frames": "pil"})[1]["frames"][0].tobytes() == flipped.tobytes()
    stock = list(
        webdataset.WebDataset(str(tmp_path / "out/shard-000000.tar"), shardshuffle=False).decode(
            "pil"
        )
    )
    assert [len(each["frames.msg"]) for each in stock] == [0, 2, 0] and all(
        "jpg" in each for each in stock
    )


def test_several_recordings_in_a_sample_and_several_formats_in_a_field(tmp_path):
    wav, flac = (
        recording(tmp_path / f"a.{ending}", rate=8000).read_bytes() for ending in ("wav", "flac")
    )
    short = recording(tmp_path / "b.flac", 0.1).read_bytes()
    samples = [{"wav": wav, "noisy.flac": short}, {"flac": flac, "noisy.flac": flac}]
    data = sp.write(samples, tmp_path / "out", shard_size=1)

    collate = sp.Collate(lists=["audio", "noisy"])
    batch = next(iter(sp.Stream(data, batch_size=2, collate_fn=collate)))
    assert np.array_equal(batch["audio"][1], decoded(flac)[:, 0]) and batch["noisy.flac"] == [
        short,
        flac,
    ]
    assert np.array_equal(batch["noisy"][0], decoded(short)[:, 0])
    assert batch["noisy.sample_rate"].tolist() == [16000, 8000]
    with pytest.raises(sp.ShardpipeError, match=r"its 'noisy\.flac' is not a readable audio"):
        sp.write([samples[0], samples[1] | {"noisy.flac": b"?"}], tmp_path / "bad")
