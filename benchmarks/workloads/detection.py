"""Detection: shuffled COCO JPEGs, antialiased to 300 x 300 uint8 with their boxes, in batches of 32."""

from __future__ import annotations

import io
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ours, peers
from benchmarks.limit import Limit
from benchmarks.peers import tuned
from benchmarks.peers.map_style import Lazy
from benchmarks.workloads import CORES, SHARED_DATA, Contender, Epochs, Tally, Workload

BATCH_SIZE = 32
IMAGES = 1152
SHARDS = 24
SIZE = 300

Sample = dict[str, Any]


def build(source: Path, out: Path, scale: float) -> None:
    """Repeat the images of a COCO folder under new ids, as copies that share no cached pages."""
    real, categories = [], []
    for file in sorted(source.glob("annotations/instances_*.json")):
        coco, boxes = json.loads(file.read_text()), defaultdict(list)
        for box in coco["annotations"]:
            boxes[box["image_id"]].append(
                {name: box[name] for name in ("bbox", "category_id", "iscrowd")}
            )
        folder, categories = source / file.stem.removeprefix("instances_"), coco["categories"]
        real += [
            (folder / image["file_name"], image, boxes[image["id"]]) for image in coco["images"]
        ]
    if not real:
        sys.exit(f"{source} holds no COCO annotations: name a folder with --source detection=DIR")
    (out / "images").mkdir()
    images, annotations = [], []
    for number, (path, image, boxes) in enumerate(
        islice(cycle(real), max(1, round(IMAGES * scale)))
    ):
        shutil.copyfile(path, out / "images" / f"{number}.jpg")
        images.append(
            {
                "id": number,
                "file_name": f"{number}.jpg",
                "width": image["width"],
                "height": image["height"],
            }
        )
        annotations += [
            {**box, "image_id": number, "id": len(annotations) + n} for n, box in enumerate(boxes)
        ]
    (out / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def items(corpus: Path) -> list[tuple[Path, Sample]]:
    """Return each image's file, and its `boxes` and `labels`."""
    coco = json.loads((corpus / "coco.json").read_text())
    labels = {id: rank for rank, id in enumerate(sorted(each["id"] for each in coco["categories"]))}
    found = [
        (corpus / "images" / i["file_name"], {"boxes": [], "labels": []}) for i in coco["images"]
    ]
    for box in coco["annotations"]:
        (x, y, width, height), target = box["bbox"], found[box["image_id"]][1]
        target["boxes"].append([x, y, x + width, y + height])
        target["labels"].append(labels[box["category_id"]])
    return found


def write_shardpipe(corpus: Path, out: Path) -> None:
    """Convert the annotations and images."""
    ours.convert("coco", corpus / "coco.json", out, "--images", corpus / "images")


def records(corpus: Path) -> Iterator[Sample]:
    """Yield the same JPEG bytes and boxes, for peers to store."""
    for path, target in items(corpus):
        yield {"jpg": path.read_bytes(), "json": json.dumps(target).encode()}


def stock_sample(jpeg: Any, target: Sample) -> Sample:
    """What peers do to a JPEG's path or file: Pillow."""
    from PIL import Image

    image = Image.open(jpeg)
    image = image if image.mode == "RGB" else image.convert("RGB")
    pixels = np.array(image.resize((SIZE, SIZE), Image.BILINEAR))
    return _sample(pixels.transpose(2, 0, 1), image.height, image.width, target)


def _tuned_sample(record: Sample) -> Sample:
    pixels = tuned.decode_jpeg(record["jpg"])
    return _sample(tuned.resize(pixels, SIZE), *pixels.shape[:2], json.loads(record["json"]))


def _sample(image: Any, height: int, width: int, target: Sample) -> Sample:
    import torch

    scale = torch.tensor([SIZE / width, SIZE / height] * 2)
    return {
        "image": torch.as_tensor(image),
        "boxes": torch.tensor(target["boxes"]).view(-1, 4) * scale,
        "labels": torch.tensor(target["labels"], dtype=torch.int64),
    }


def stock_collate(samples: list[Sample]) -> Sample:
    """Stack the images and list the rest."""
    images = tuned.stack([sample["image"] for sample in samples])
    return {"image": images, **{name: [s[name] for s in samples] for name in ("boxes", "labels")}}


def stream(folder: Path) -> Any:
    """Return shardpipe's stream."""
    import shardpipe as sp

    data = sp.open(folder).select_fields(["image", "boxes", "labels"])
    return sp.Stream(
        data, batch_size=BATCH_SIZE, shuffle=True, transform=sp.vision.Resize((SIZE, SIZE))
    )


def open_limit(folder: Path, workers: int) -> Epochs:
    """shardpipe's kernels on bytes in memory, with no checksums and no stacking."""
    import torch

    from shardpipe.codecs.files.image import decode
    from shardpipe.vision import Resize

    resize = Resize((SIZE, SIZE))

    def kernels(item: tuple[bytes, Sample]) -> Sample:
        return resize({"image": torch.from_numpy(decode(item[0])).permute(2, 0, 1), **item[1]})

    found = [
        (path.read_bytes(), {n: torch.tensor(v) for n, v in target.items()})
        for path, target in items(folder)
    ]
    return Limit(found, kernels, stock_collate, workers, items_per_task=8)


def tally(batch: Sample) -> Tally:
    """Weigh each image's edges, which antialiasing softens, by its boxes and labels."""
    images, checksum = batch["image"].float(), 0.0
    assert images.shape[1:] == (3, SIZE, SIZE)
    for image, boxes, labels in zip(images, batch["boxes"], batch["labels"], strict=True):
        detail = image[0].mean() + 10 * image.diff().abs().mean()
        checksum += (detail * (1 + boxes.sum() + labels.sum()).log()).item()
    return Tally(len(images), len(images), checksum)


TASK = peers.Task(
    batch_size=BATCH_SIZE,
    fields={"jpg": bytes, "json": bytes},
    records=records,
    decoder=lambda: lambda r: stock_sample(io.BytesIO(r["jpg"]), json.loads(r["json"])),
    samples=lambda corpus: Lazy(items(corpus), stock_sample),
    collate=stock_collate,
    per_shard=IMAGES // SHARDS,
)
PEERS = (*peers.GENERAL, "energon", "spdl")
WORKLOAD = Workload(
    unit="images",
    source=SHARED_DATA / "coco",
    build=build,
    stores={**peers.stores(TASK, PEERS), "shardpipe": write_shardpipe},
    contenders={
        **peers.contenders(TASK, PEERS),
        **tuned.contenders(TASK, "simplejpeg", decoder=lambda: _tuned_sample),
        **ours.contenders(stream),
        "limit": Contender(open_limit, worker_counts=(CORES,)),
    },
    count=lambda batch: len(batch["image"]),
    tally=tally,
    steady=True,
    tolerance=2e-3,
)
