"""Datasets to change, and transforms that commands can name."""

import io
import json

import numpy as np
import torch
from PIL import Image

import shardpipe as sp
from tests.helpers import plain
from tests.tars import write_tar


def clip(n):
    return {
        "__key__": f"k{n}",
        "features": np.full((3 + n % 5, 2), n, np.float32),
        "text": f"Text {n}",
        "speaker": f"s{n % 4}",
        "score": n / 2,
    }


def clips(url, numbers=range(20), **options):
    return sp.write(map(clip, numbers), url, shard_size="20kB", **options)


def captioned_shard(file, numbers):
    """A shard as img2dataset writes it."""
    members = []
    for n in numbers:
        Image.new("RGB", (8, 6), (n, 0, 0)).save(photo := io.BytesIO(), "JPEG")
        facts = json.dumps({"similarity": n / 100, "lang": "en" if n % 3 else "de"}).encode()
        own = {"jpg": photo.getvalue(), "txt": f"Caption {n}".encode(), "json": facts}
        members += [(f"{n:05d}.{member}", data) for member, data in own.items()]
    file.parent.mkdir(parents=True, exist_ok=True)
    return write_tar(file, members)


def held(data, without=()):
    kept = (each for each in data if each["__key__"] not in without)
    return [plain({n: v for n, v in each.items() if n != "__index__"}) for each in kept]


def delete(run_cli, url, keys, folder, how="--keep-bytes", **options):
    (folder / "gone.csv").write_text("key\n" + "\n".join(keys))
    return run_cli("update", url, "--delete", folder / "gone.csv", how, **options)


def embed(sample):
    source = sample["image"] if "image" in sample else sample["features"]
    return {"embedding": source.float().mean() * torch.ones(4), "norm": float(source.sum())}


def lower_in_place(sample):
    sample["text"] = sample["text"].lower()
    return sample


def change_the_odd(sample):
    for name in ("audio", "image", "input_ids") if sample["n"] % 2 else ():
        if name in sample:
            sample[name][..., 0] = -100 if name == "input_ids" else 0
    return sample
