"""The folder that keeps corpora, their conversions and the best worker counts between runs."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import trials, workloads


class Scratch:
    """The files of one workload at one scale, each made when first asked for."""

    def __init__(self, options: argparse.Namespace, workload: str, scale: float) -> None:
        """Choose the folder, and empty it under `--rebuild`."""
        self._work, self._scale = workloads.load(workload), scale
        self._workload = workload
        self._source = dict(options.source).get(workload, self._work.source).resolve()
        name = f"{workload}-x{scale:g}-{zlib.crc32(bytes(self._source)):08x}"
        self.folder: Path = options.scratch.resolve() / name
        if options.rebuild and self.folder.exists():
            shutil.rmtree(self.folder)

    def data(self, store: str | None = None) -> Path:
        """Return the folder of a store, or that of the corpus."""
        if store is None:
            return self._made(
                "corpus", lambda out: self._work.build(self._source, out, self._scale)
            )
        given = {"workload": self._workload, "store": store, "corpus": self.data()}
        return self._made(store, lambda out: trials.run(trials.build, out=out, **given))

    def conversion(self, store: str | None) -> trials.Result | None:
        """Return what the store took to make, at the time when it was made."""
        return json.loads((self.folder / f"{store}.done").read_text() or "null") if store else None

    def _made(self, name: str, make: Callable[[Path], Any]) -> Path:
        folder, done = self.folder / name, self.folder / f"{name}.done"
        if not (done.exists() and folder.exists()):
            print(f"making {folder}", file=sys.stderr)
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            done.write_text(json.dumps(make(folder)))
        return folder
