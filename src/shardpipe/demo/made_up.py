"""Small corpora of shapes and sentences in their usual layouts. Each is the same every time."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from shardpipe.extras import require

SHAPES = ["circle", "square", "triangle"]
#: A sentence has one word of each part, in this order.
_PARTS = [
    ["the"],
    ["quick", "lazy", "brown"],
    ["fox", "dog", "cat"],
    ["jumps", "runs"],
    ["over", "past"],
    ["a"],
    ["fence", "river", "wall"],
]
WORDS = ["<|endoftext|>", *(word for part in _PARTS for word in part)]

_IMAGES, _SENTENCES = 480, 2000


def make_class_folders(folder: Path) -> None:
    """Write images of one shape each, into a folder for each shape."""
    rng = random.Random(0)
    for number in range(_IMAGES):
        shape, image = SHAPES[number % len(SHAPES)], Image.new("RGB", (48, 48), "#222")
        _draw(image, shape, rng, within=range(48))
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{number}.jpg")


def make_coco(folder: Path) -> None:
    """Write `images/` with one or two shapes in each, and their boxes in `annotations.json`."""
    rng, images, annotations = random.Random(0), [], []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(_IMAGES):
        image = Image.new("RGB", (96, 48), "#222")
        for half in rng.sample([range(48), range(48, 96)], rng.randint(1, 2)):
            label = rng.randrange(len(SHAPES))
            box = _draw(image, SHAPES[label], rng, within=half)
            annotations.append({"image_id": number, "category_id": label, "bbox": box})
        image.save(folder / f"images/{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "width": 96, "height": 48})
    categories = [{"id": label, "name": shape} for label, shape in enumerate(SHAPES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))


def make_sentences(folder: Path) -> None:
    """Write `sentences.jsonl`, and a `tokenizer.json` with an id for each word."""
    tokenizers, rng = require("tokenizers", "The demo of text"), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    texts = (" ".join(map(rng.choice, _PARTS)) for _ in range(_SENTENCES))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    (folder / "sentences.jsonl").write_text("".join(lines))
    ids = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def _draw(image: Image.Image, shape: str, rng: random.Random, within: range) -> list[int]:
    """Draw a shape within some columns, and return its left, top, width and height."""
    side, pen = rng.randint(22, 34), ImageDraw.Draw(image)
    left, top = rng.choice(within[:-side]), rng.randrange(image.height - side)
    right, bottom = left + side - 1, top + side - 1
    colour = tuple(rng.randint(110, 255) for _ in "RGB")
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + side // 2, top)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), colour)
    return [left, top, side, side]
