"""`open`: from paths, URLs and patterns to a `Dataset`."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from typing import Any

import braceexpand

from shardpipe.dataset.dataset import Dataset
from shardpipe.dataset.store import Store
from shardpipe.dataset.view import Part, View
from shardpipe.errors import DataError, StorageError, UsageError
from shardpipe.format.manifest import CODECS, MANIFEST_NAME, WORK_FOLDER, read_manifest
from shardpipe.storage import Location, locate

Url = str | os.PathLike[str]
MAX_EXPANSION = 1_000_000


def open(url: Url | Iterable[Url], **remote: Any) -> Dataset:
    """Open a dataset, or several as one: a list, or a pattern such as `shards/{train,dev}`.

    Only manifests are read here; the index follows when it is needed.
    """
    return Dataset(view_of_stores([open_store(locate(each, **remote)) for each in expand(url)]))


def view_of_stores(stores: list[Store]) -> View:
    """Return a view of all samples and of the fields that are not optional."""
    parts, first = [], 0
    for store in stores:
        fields = {name: each for name, each in store.manifest.fields.items() if not each.optional}
        parts.append(Part(store, fields, first))
        first += store.size
    return View(parts)


def expand(url: Url | Iterable[Url]) -> list[str]:
    """Expand brace patterns. A local path that exists is taken as it is."""
    given = list(url) if isinstance(url, Iterable) and not isinstance(url, str) else [url]
    urls: list[str] = []
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise UsageError(
                f"Expected a path, a URL or a list of them, not {type(each).__name__}."
            )
        text = os.fspath(each)
        try:
            found = [text] if os.path.exists(text) else braceexpand.braceexpand(text, escape=False)
            urls += itertools.islice(found, MAX_EXPANSION + 1)
        except ValueError:
            raise UsageError(f"The braces in {locate(text)} do not pair up.") from None
        if len(urls) > MAX_EXPANSION:
            raise UsageError(
                f"{locate(text)} makes more than the limit of {MAX_EXPANSION:,} names."
            )
    if not urls:
        raise UsageError("The list of datasets is empty.")
    return urls


def open_store(folder: Location) -> Store:
    """Open one dataset by its folder or its manifest."""
    if folder.name == MANIFEST_NAME:
        folder = folder.parent
    manifest = read_manifest(folder)
    if manifest is None:
        raise DataError(f"There is no dataset at {folder}: {_why_not(folder)}")
    for name, field in manifest.fields.items():
        if field.codec not in CODECS:
            raise DataError(
                f"{folder} stores {name!r} with the codec {field.codec!r}, which this version "
                "does not know. Upgrade shardpipe."
            )
    return Store(folder, manifest)


def _why_not(folder: Location) -> str:
    with contextlib.suppress(StorageError):  # not every store can list
        if (folder / WORK_FOLDER).files():
            return "its conversion has not finished. Run it again to finish it."
    if folder.path is not None:
        if not folder.path.exists():
            return "there is no such folder. Check the path."
        if inside := sorted(each.parent.name for each in folder.path.glob(f"*/{MANIFEST_NAME}")):
            names = inside[0] if len(inside) == 1 else f"{{{','.join(inside)}}}"
            return f"its subfolders hold datasets. Open {folder}/{names} instead."
    return f"it has no {MANIFEST_NAME}. Make a dataset with `shardpipe convert`."
