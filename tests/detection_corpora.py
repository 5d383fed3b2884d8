"""Small detection sets for tests: coloured rectangles on a gradient, in COCO's and VOC's layouts."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

COCO_CATEGORIES = {1: "person", 3: "car", 18: "dog"}
COLOURS = [(230, 40, 40), (40, 200, 60), (250, 230, 40)]


class Picture(NamedTuple):
    id: int | str
    file: Path
    width: int
    height: int
    boxes: list  # x1, y1, x2, y2 in pixels from 0
    names: list
    flags: list  # iscrowd or difficult


class CocoSet(NamedTuple):
    annotations: Path
    images: Path
    pictures: list


def draw(id, file, names, choices, *, empty=False):
    """Write an image with one to three rectangles, the third of them flagged."""
    width, height = choices.randint(64, 128), choices.randint(64, 128)
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[:] = np.linspace((20, 30, 90), (90, 90, 160), width)
    picture = Picture(id, file, width, height, [], [], [])
    for number in range(0 if empty else choices.randint(1, 3)):
        x, y = choices.randrange(width // 2), choices.randrange(height // 2)
        right, bottom = x + choices.randint(12, width // 2), y + choices.randint(12, height // 2)
        label = choices.randrange(len(names))
        pixels[y:bottom, x:right] = COLOURS[label % len(COLOURS)]
        picture.boxes.append([x, y, right, bottom])
        picture.names.append(names[label])
        picture.flags.append(number == 2)
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file, quality=95)
    return picture


def coco_set(folder, split="val2017", *, count=8, empty=(1,), seed=0):
    """Write `folder`/annotations/instances_SPLIT.json and `folder`/SPLIT/.

    The images at the positions `empty` have no boxes. Annotations are not grouped by image.
    """
    choices, names = random.Random(seed), list(COCO_CATEGORIES.values())
    ids, home = {name: id for id, name in COCO_CATEGORIES.items()}, Path(folder, split)
    pictures = [
        draw(id, home / f"{id:012d}.jpg", names, choices, empty=number in empty)
        for number, id in enumerate(choices.sample(range(1, 10 * count + 1), count))
    ]
    annotations = [
        {
            "image_id": picture.id,
            "category_id": ids[name],
            "bbox": [x, y, right - x, bottom - y],
            "area": (right - x) * (bottom - y),
            "iscrowd": int(crowd),
            "segmentation": {"counts": [picture.width * picture.height], "size": picture[3:1:-1]}
            if crowd
            else [[x, y, right, y, right, bottom, x, bottom]],
        }
        for picture in pictures
        for (x, y, right, bottom), name, crowd in zip(*picture[4:], strict=True)
    ]
    turns = {}
    annotations.sort(key=lambda each: next(turns.setdefault(each["image_id"], iter(range(3)))))
    content = {
        "info": {},
        "images": [
            {"id": each.id, "file_name": each.file.name, "width": each.width, "height": each.height}
            for each in pictures
        ],
        "annotations": [{"id": id, **each} for id, each in enumerate(annotations, 1)],
        "categories": [{"id": id, "name": name} for id, name in COCO_CATEGORIES.items()],
    }
    file = Path(folder, "annotations", f"instances_{split}.json")
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
    return CocoSet(file, home, pictures)


def voc_set(
    folder,
    name="VOCdevkit/VOC2007",
    *,
    splits=(("trainval", 8), ("test", 4)),
    classes=("car", "dog", "person"),
    seed=0,
):
    """Write a set to `folder`/`name`, with a list for one class too; return pictures by split."""
    choices, root, made, first = random.Random(seed), Path(folder, name), {}, 1
    for each in ("Annotations", "ImageSets/Main"):
        (root / each).mkdir(parents=True)
    for split, count in splits:
        ids = [f"{number:06d}" for number in reversed(range(first, first + count))]
        first += count
        made[split] = [draw(id, root / "JPEGImages" / f"{id}.jpg", classes, choices) for id in ids]
        for picture in made[split]:
            (root / "Annotations" / f"{picture.id}.xml").write_text(voc_xml(picture))
        lists = root / "ImageSets" / "Main"
        (lists / f"{split}.txt").write_text("".join(f"{id}\n" for id in ids))
        (lists / f"{classes[0]}_{split}.txt").write_text(
            "".join(f"{p.id} {1 if classes[0] in p.names else -1:2d}\n" for p in made[split])
        )
    return made


def voc_xml(picture):
    objects = "".join(
        f"<object><name>{name}</name><difficult>{int(flag)}</difficult><bndbox>"
        f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2 + 1}</xmax><ymax>{y2 + 1}</ymax>"
        "</bndbox></object>\n"
        for (x1, y1, x2, y2), name, flag in zip(*picture[4:], strict=True)
    )
    size = f"<size><width>{picture.width}</width><height>{picture.height}</height></size>"
    return f"<annotation>\n{size}\n{objects}</annotation>\n"
