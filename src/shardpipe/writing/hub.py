"""Take the files of a Hugging Face dataset as they are, where iterating it would decode them."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shardpipe.codecs.files import media


def class_names(samples: Any) -> dict[str, Any]:
    """Return the `info` that names the labels of a `datasets` object, which appends must match."""
    features = getattr(samples, "features", None)
    names = getattr(features.get("label"), "names", None) if isinstance(features, dict) else None
    return {"classes": list(names)} if names else {}


def with_files(samples: Iterable[Any]) -> Iterable[Any]:
    """Return the samples, with a `datasets` object's pictures still in their own formats."""
    datasets: Any = sys.modules.get("datasets")
    data: Any = samples
    kinds = tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset"))
    if not isinstance(data, kinds):
        return samples
    if getattr(data, "format", {}).get("type") or getattr(data, "_formatting", None):
        return samples  # a format or a transform of its own needs the pixels
    pictures = {}
    for name, feature in (data.features or {}).items():
        each = getattr(feature, "feature", feature)  # of a list
        if isinstance(each, datasets.Image) and each.decode and not each.mode:
            plain, pictures[name] = datasets.Image(decode=False), each
            data = data.cast_column(name, plain if each is feature else datasets.Sequence(plain))
    return _rows(data, pictures) if pictures else samples


def _rows(data: Any, pictures: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for row in data:
        for name in pictures.keys() & row.keys():
            if isinstance(cell := row[name], list):
                row[name] = [each and _picture(each, pictures[name]) for each in cell]
            elif cell:
                row[name] = _picture(cell, pictures[name])
        yield row


def _picture(cell: dict[str, Any], feature: Any) -> Any:
    """Return a cell's file, or its Pillow image if the file is elsewhere or of another format."""
    try:
        return media.measure("image", cell["bytes"] or Path(cell["path"]).read_bytes())
    except (OSError, ValueError):
        return feature.decode_example(cell)
