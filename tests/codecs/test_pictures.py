"""New datasets deliver pictures as a viewer shows them, and stored ones keep their rule."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import shardpipe as sp
from shardpipe import vision
from tests.compatibility import THIRD, UPRIGHT
from tests.helpers import plain
from tests.tars import write_tar
from tests.vision.photos import distance, photo, without_the_rule

TURNED = photo(12, 8, "png", grain=2, orientation=6)
FLIP = vision.RandomFlip(1)


def tensor(picture):
    return torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1)


def stored(file):
    return tensor(Image.open(io.BytesIO(file)))


def shown(file):
    return tensor(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def requires(folder):
    return json.loads((folder / "shardpipe.json").read_text())["requires"]


def darken(sample):
    return {**sample, "image": sample["image"] // 2}


@pytest.mark.parametrize("size", [(320, 256), (324, 250), (319, 257)])
def test_crops_of_turned_files_are_those_of_the_upright_pictures(tmp_path, size):
    files = [photo(*size, orientation=n) for n in range(1, 9)]
    data = sp.write([{"jpg": each} for each in files], tmp_path)
    assert all(torch.equal(each["image"], shown(f)) for each, f in zip(data, files, strict=True))

    for crop, tolerance in [
        (vision.CenterCrop((61, 90)), 0),
        (vision.RandomResizedCrop(200), 0),
        (vision.RandomResizedCrop(30), 4),
        (vision.CenterCrop(28, resize=30), 4),
    ]:
        lazy, whole = (sp.Stream(data, transform=steps) for steps in (crop, [dict, crop]))
        for ours, theirs in zip(lazy, whole, strict=True):
            assert distance(ours["image"], theirs["image"]) <= tolerance


def test_photos_go_over_white_and_masks_never_do(tmp_path):
    clear = Image.new("RGBA", (4, 2), (7, 7, 7, 0))
    keyed, deep = Image.new("L", (4, 2), 7), Image.new("I;16", (4, 2), 7)
    keyed.info["transparency"] = deep.info["transparency"] = 7
    lists = {"frames": [clear, keyed, deep], "masks": [clear]}
    sample = sp.write([{"jpg": clear, "ids.png": keyed, **lists}], tmp_path)[0]

    assert {int(n) for each in (sample["image"], *sample["frames"]) for n in each.unique()} == {255}
    assert sample["ids"].unique().tolist() == sample["masks"][0].unique().tolist() == [7]


def test_a_pillow_image_keeps_its_orientation_whatever_was_done_to_its_pixels(tmp_path):
    kinds = "420", "two pictures", "420", "420", "png", "420"
    pictures = [Image.open(io.BytesIO(photo(12, 8, kind, orientation=6))) for kind in kinds]
    pictures[2].load()
    pictures[3:] = (
        pictures[3].convert("RGB"),
        pictures[4].copy(),
        ImageOps.exif_transpose(pictures[5]),
    )
    pictures[0].save(tiff := io.BytesIO(), "TIFF", exif=pictures[0].getexif())
    data = sp.write(
        [{"image": each} for each in (*pictures, Image.open(tiff).convert("L"))], tmp_path
    )
    assert [each["image"].shape[1:] for each in data] == [(12, 8)] * 7


def test_a_picture_that_a_dataset_gave_as_stored_is_written_as_it_was_given(tmp_path):
    old = sp.open(THIRD / "pictures").select_fields("image")
    copy = sp.write(old.decode({"image": "pil"}), tmp_path)
    assert plain([each["image"] for each in copy]) == plain([each["image"] for each in old])


def test_masks_lie_on_the_upright_image_whichever_way_they_were_drawn(tmp_path):
    picture = Image.fromarray(np.array(Image.open(io.BytesIO(TURNED))))
    masks = {
        "own_mask.png": TURNED,
        "stored_mask": picture,
        "upright_mask": ImageOps.exif_transpose(Image.open(io.BytesIO(TURNED))),
        "array_mask": stored(TURNED),
    }
    data = sp.write([{"png": TURNED, **masks}], tmp_path / "a")
    for name in masks:
        assert torch.equal(data[0][name.removesuffix(".png")], shown(TURNED))
    assert torch.equal(tensor(data.decode({"own_mask": "pil"})[0]["own_mask"]), shown(TURNED))

    with pytest.raises(sp.ShardpipeError, match="which way up its 'mask' was drawn"):
        sp.write([{"jpg": photo(12, 8, orientation=3), "mask": picture}], tmp_path / "b")


@pytest.mark.parametrize("name", ["FLIP", "darken"])
def test_masks_stay_on_the_image_through_a_stored_transform(tmp_path, run_cli, name):
    sp.write(
        [{"png": TURNED, "mask.png": Image.fromarray(np.array(Image.open(io.BytesIO(TURNED))))}],
        tmp_path / "a",
    )
    run_cli(
        "convert", "shards", tmp_path / "a", tmp_path / "b", "--transform", f"{__name__}:{name}"
    )
    expected = shown(TURNED).flip(2) if name == "FLIP" else shown(TURNED)
    assert torch.equal(sp.open(tmp_path / "b")[0]["mask"], expected)


def test_older_releases_are_kept_out_only_once_a_picture_would_differ(tmp_path):
    sp.write([{"jpg": photo(12, 8, orientation=1)}], tmp_path)
    assert requires(tmp_path) == []

    data = sp.write([{"png": TURNED}], tmp_path, append=True)
    (second,) = tmp_path.glob("versions/*.json")
    assert "upright" in json.loads(second.read_text())["requires"]
    assert torch.equal(data[1]["image"], shown(TURNED))
    assert requires(UPRIGHT / "pictures") == ["upright"]


@pytest.mark.parametrize("kind", ["new", "old", "adopted"])
def test_appends_updates_and_copies_keep_the_datasets_rule(tmp_path, run_cli, kind):
    folder, first = tmp_path / "data", photo(6, 4, "png")
    if kind == "adopted":
        write_tar(folder / "0.tar", [("0.png", first)])
        run_cli("index", folder)
    else:
        sp.write([{"png": first}], folder)
    if kind == "old":
        without_the_rule(folder)
    sp.write([{"__key__": "1", "png": TURNED}], folder, append=True)
    data = sp.update(folder, [{"__key__": key, "other.png": TURNED} for key in "01"])
    data = sp.update(folder, [{"__key__": "0", "image": TURNED}])
    run_cli("convert", "shards", folder, tmp_path / "fold")

    expected = (shown if kind == "new" else stored)(TURNED)
    for each in (data, sp.open(tmp_path / "fold"), sp.write(data, tmp_path / "copy")):
        assert all(torch.equal(s[name], expected) for s in each for name in ("image", "other"))
        assert each.index["height"].to_pylist() == [expected.shape[1]] * 2
        assert each.decode({"image": "bytes"})[1]["image"] == TURNED


@pytest.mark.parametrize("order", [1, -1])
def test_datasets_of_both_rules_give_their_own_pixels_together_and_in_a_copy(tmp_path, order):
    files = [each["image"] for each in sp.open(THIRD / "pictures").decode({"image": "bytes"})]
    for name in ("old", "new"):
        sp.write([{"jpg": each} for each in files], tmp_path / name)
    old, new = without_the_rule(tmp_path / "old"), sp.open(tmp_path / "new")
    both = sp.open([tmp_path / "old", tmp_path / "new"][::order])

    def pixels(*datasets):
        return plain([each["image"] for data in datasets for each in data])

    assert pixels(sp.open(THIRD / "pictures")) == pixels(old) != pixels(new)
    expected = pixels(*[old, new][::order])
    assert pixels(both) == pixels(sp.write(both, tmp_path / "copy")) == expected


@pytest.mark.parametrize("form", ["jpg", "png", "tif", "webp"])
def test_a_shrunk_picture_stays_upright(tmp_path, run_cli, form):
    picture = Image.open(io.BytesIO(photo(80, 40, orientation=6)))
    (tmp_path / "in/a").mkdir(parents=True)
    picture.save(tmp_path / f"in/a/1.{form}", exif=picture.getexif())
    run_cli("convert", "folder", tmp_path / "in", tmp_path / "out", "--max-side", 40)
    data = sp.open(tmp_path / "out")

    assert distance(data[0]["image"], tensor(ImageOps.exif_transpose(picture).resize((20, 40)))) < 8
    assert data.index["width"].to_pylist() == [20]
