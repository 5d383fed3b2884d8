"""Measure the memory and time of converting annotations the size of COCO's train2017."""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from benchmarks import command

IMAGES, BOXES = 118_000, 860_000
TARGET_BYTES = 3e9
_LINKS = 30_000  # per file; ext4 allows 65,000


def build(folder: Path, images: int, boxes: int) -> Path:
    """Write links to a tiny JPEG, and annotations in no order with train2017's bytes per box."""
    choices, file = random.Random(0), folder / "instances.json"
    (folder / "images").mkdir()
    entries = []
    for id in range(images):
        original = folder / f"{id // _LINKS}.jpg"
        if id % _LINKS == 0:
            Image.new("RGB", (64, 48)).save(original)
        name = f"{id:012d}.jpg"
        (folder / "images" / name).hardlink_to(original)
        entries.append({"id": id, "file_name": name, "width": 64, "height": 48})

    def numbers(count: int, top: int) -> list[float]:
        return [round(choices.uniform(1, top), 2) for _ in range(count)]

    polygons = [json.dumps(numbers(2 * choices.randint(4, 45), 640)) for _ in range(1000)]
    categories = [{"id": id, "name": f"class {id}"} for id in range(1, 81)]
    with file.open("w") as out:
        out.write(json.dumps({"images": entries, "categories": categories})[:-1])
        out.write(', "annotations": [')
        for id in range(boxes):
            out.write(
                f'{"," * bool(id)}{{"segmentation": [{choices.choice(polygons)}], '
                f'"area": {choices.uniform(1, 999)}, "iscrowd": 0, '
                f'"image_id": {choices.randrange(images)}, "bbox": {numbers(4, 24)}, '
                f'"category_id": {choices.randint(1, 80)}, "id": {id}}}'
            )
        out.write("]}")
    return file


def peak_memory(arguments: list[str]) -> tuple[int, int]:
    """Run a command; return the peaks of its processes together (PSS) and of any one (RSS).

    A sum of RSS would count the pages that forked workers share once for each of them.
    """
    process, peak, largest = psutil.Popen(arguments), 0, 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            sizes = [each.memory_full_info() for each in family]
            peak = max(peak, sum(each.pss for each in sizes))
            largest = max(largest, *(each.rss for each in sizes))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return peak, largest


def main() -> None:
    """Build the corpus, convert it, check the counts, and print the figures."""
    import shardpipe

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="the size, as a share of train2017")
    parser.add_argument("--workers", type=command.positive, default=8)
    # The images are tiny, so this gives a shard about as many samples as 256 MB of real ones.
    parser.add_argument("--shard-size", default="10MB")
    options = parser.parse_args()
    images, boxes = round(IMAGES * options.scale), round(BOXES * options.scale)
    with tempfile.TemporaryDirectory(prefix="shardpipe-annotations-") as scratch:
        file, out = build(Path(scratch), images, boxes), f"{scratch}/out"
        arguments = [sys.executable, "-m", "shardpipe", "convert", "coco", str(file), out]
        arguments += ["--images", f"{scratch}/images", "--workers", str(options.workers)]
        started = time.perf_counter()
        peak, largest = peak_memory([*arguments, "--shard-size", options.shard_size])
        seconds = time.perf_counter() - started
        counts = shardpipe.open(out).index["num_boxes"].to_pylist()
        if (len(counts), sum(counts)) != (images, boxes):
            sys.exit(f"The dataset has {len(counts):,} images and {sum(counts):,} boxes.")
        row = {
            "images": f"{images:,}",
            "boxes": f"{boxes:,}",
            "JSON, MB": f"{file.stat().st_size / 1e6:.0f}",
            "seconds": f"{seconds:.0f}",
            "largest process, GB": f"{largest / 1e9:.2f}",
            "all processes, GB": f"{peak / 1e9:.2f}",
            "target, GB": f"{TARGET_BYTES / 1e9:.0f}",
        }
    command.print_table(f"convert coco --workers {options.workers}", [row])


if __name__ == "__main__":
    main()
