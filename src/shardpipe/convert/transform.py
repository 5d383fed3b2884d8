"""Run a transform once, during a conversion, as a `Stream` would run it in every epoch."""

import contextlib
import dataclasses
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
from msgspec.structs import replace

from shardpipe.dataset import calls
from shardpipe.dataset.codecs import decode_fields
from shardpipe.dataset.opening import trusting
from shardpipe.dataset.sample import Batching, Context, Sample
from shardpipe.errors import Skip, TransformError, UsageError
from shardpipe.format.encode import encode_sample
from shardpipe.format.index import DERIVED_COLUMNS
from shardpipe.format.manifest import Field
from shardpipe.format.record import Record
from shardpipe.plan.draws import derive


class OfflineTransform:
    """The transform named `MODULE:NAME`, from a stored record to others. Workers import it anew."""

    def __init__(self, name: str, *, trust_pickle: bool) -> None:
        self._name = name
        self._folder = os.getcwd()
        self._trust_pickle = trust_pickle
        self._function: Callable[[Any], Any] | None = load_transform(self._name, self._folder)
        self.options: dict[str, Any] = {"transform": name}
        if dataclasses.is_dataclass(self._function):
            self.options["transform_repr"] = re.sub(r" at 0x[0-9a-f]+", "", repr(self._function))
        # Shards that an earlier version of the module made must not be kept on resuming.
        file = Path(getattr(sys.modules[name.partition(":")[0]], "__file__", None) or "")
        code = file.read_bytes() if file.is_file() else b""
        self.stamp = f"{xxhash.xxh3_64_hexdigest(code)}/{trust_pickle}"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_function": None}

    def __call__(self, record: Record, position: int) -> list[Record]:
        """Return the records that one becomes, or raise ValueError if it does not decode."""
        sample = Sample(__key__=record.key, __index__=position, __filler__=False)
        fields = trusting(record.fields) if self._trust_pickle else record.fields
        decode_fields(fields, record.members.get, sample)
        batching = {name: Batching(field.layout, field.pad) for name, field in fields.items()}
        if self._function is None:
            self._function = load_transform(self._name, self._folder)
        function = self._function

        made: list[Record] = []  # what a generator has yielded stays, even if it then skips

        def make(sample: Sample) -> None:
            returned = function(sample)
            several = isinstance(returned, list | Iterator)
            for number, result in enumerate(returned if several else [returned]):
                # Encoded at once, since a generator may yield one dict again and again.
                made.append(_encoded(result, record, fields, batching))
                if several and made[-1].key == record.key:
                    made[-1].key = f"{record.key}-{number}"

        with calls.generators_kept(), calls.one_thread(), contextlib.suppress(Skip):
            calls.call(
                make,
                sample,
                Context(derive(0, position), 0, 0.0, batching),
                seed=True,
                describe=lambda: f"The transform {self._name} failed on sample {record.key!r}",
                on_sample=True,
            )
        return made


def _encoded(
    result: Any, source: Record, fields: Mapping[str, Field], batching: Mapping[str, Batching]
) -> Record:
    if not isinstance(result, Mapping):
        raise TransformError(
            f"it returned a {type(result).__name__}, not a dict. Return a sample or a list of them, "
            "or raise shardpipe.Skip."
        )
    try:
        made = encode_sample(str(result.get("__key__", source.key)), result)
    except ValueError as error:
        raise TransformError(f"{error}. Change the transform.") from None
    made.fields = {
        name: _declared(field, result.get(name), batching.get(name), fields.get(name))
        for name, field in made.fields.items()
    }
    kept = {name: value for name, value in source.columns.items() if name not in DERIVED_COLUMNS}
    made.columns = {**kept, **_measured(result, kept), **made.columns}
    return made


def load_transform(name: str, folder: str) -> Callable[[Any], Any]:
    """Import the transform `MODULE:NAME`, looking in `folder` first."""
    module, _, path = name.partition(":")
    if not (module and path):
        raise UsageError(f"--transform takes MODULE:NAME, such as mine:crop, not {name}.")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        found: Any = importlib.import_module(module)
        for part in path.split("."):
            found = getattr(found, part)
        if inspect.isclass(found):
            with calls.generators_kept():  # it may draw, say, a projection
                context = Context(derive(1, 0), 0, 0.0, {})
                found = calls.call(
                    lambda make: make(), found, context, seed=True, describe=lambda: path
                )
    except Exception as error:
        raise UsageError(
            f"Cannot load --transform {name}: {type(error).__name__}: {error}. Name a "
            "function, an object or a class without arguments, in a module that is installed "
            "or in the working directory."
        ) from None
    if not callable(found):
        raise UsageError(f"--transform {name} is a {type(found).__name__}, no function.")
    function: Callable[[Any], Any] = found
    return function


def _declared(field: Field, value: Any, batching: Batching | None, old: Field | None) -> Field:
    """Give a field the layout that it would have in a `Stream` with this transform."""
    if old is not None:
        field = replace(field, optional=old.optional)
    if batching is None or not field.shape:
        return field
    rows = len(value) if batching.layout == "stack" else None
    return replace(field, layout=batching.layout, pad=batching.pad, shape=(rows, *field.shape[1:]))


def _measured(sample: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, int]:
    """Bring the index columns that describe an image up to date."""
    columns = {}
    shape: Any = getattr(sample.get("image"), "shape", ())
    if len(shape) == 3 and shape[0] in (1, 3):
        columns["height"], columns["width"] = shape[1:]
    if hasattr(sample.get("boxes"), "shape"):
        columns["num_boxes"] = len(sample["boxes"])
    return {name: value for name, value in columns.items() if name in known}
