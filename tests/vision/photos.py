"""Image files of every kind, and the way that a stream hands one to its first transform."""

import io
import json

import numpy as np
from PIL import Image

import shardpipe as sp
from shardpipe.format.manifest import Field
from shardpipe.reading import calls
from shardpipe.reading.codecs import Encoded
from shardpipe.reading.sample import Context

KINDS = {
    "420": {},
    "422": {"subsampling": 1, "optimize": True},
    "444": {"subsampling": 0},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 3},
    "two pictures": {
        "format": "MPO",
        "save_all": True,
        "append_images": [Image.new("RGB", (8, 8))],
    },
    "grey": {"mode": "L"},
    "rgb": {"keep_rgb": True},
    "cmyk": {"mode": "CMYK"},
    "png": {"format": "PNG", "compress_level": 0},
}


def photo(width, height, kind="420", *, grain=40, seed=0, orientation=None):
    """A file of coloured blots that are `grain` pixels wide, so that any shift shows."""
    options = {"format": "JPEG", "quality": 92, **KINDS[kind]}
    if orientation:
        (exif := Image.Exif())[274] = orientation
        options["exif"] = exif
    blots = np.random.default_rng(seed).integers(
        0, 256, (height // grain + 2, width // grain + 2, 3)
    )
    image = Image.fromarray(blots.astype(np.uint8)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    image.convert(options.pop("mode", "RGB")).save(file := io.BytesIO(), **options)
    return file.getvalue()


def without_the_rule(folder):
    """Make a dataset deliver its pictures as stored, as those of earlier releases do."""
    manifest = json.loads((file := folder / "shardpipe.json").read_text())
    for field in manifest["fields"].values():
        field.pop("upright", None), field.pop("adjusted", None)
    file.write_text(json.dumps(manifest | {"requires": []}))
    return sp.open(folder)


def encoded(data):
    return Encoded(data, Field("jpg", "image"))


def seeded(transform, sample, seed=0):
    with calls.entered(Context(seed, 0, 0.0, {})):
        return transform(sample)


def distance(first, second):
    """The mean difference, of 255."""
    assert first.shape == second.shape
    return (first.float() - second.float()).abs().mean().item()
