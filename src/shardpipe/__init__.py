"""Plain WebDataset tar shards, with every guarantee of a map-style DataLoader.

Names load on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardpipe import recipes, speech, text, trainers, vision
    from shardpipe.dataset.dataset import Dataset
    from shardpipe.dataset.mixture import Mixture, mix, weighted
    from shardpipe.dataset.opening import open
    from shardpipe.dataset.sample import context
    from shardpipe.errors import ShardpipeError, Skip
    from shardpipe.growth.update import update
    from shardpipe.growth.write import write
    from shardpipe.stream.collate import Collate
    from shardpipe.stream.gathering import gather
    from shardpipe.stream.loader import Loader
    from shardpipe.stream.stream import Stream

__version__ = "0.3.0"
__all__ = [
    "Collate",
    "Dataset",
    "Loader",
    "Mixture",
    "ShardpipeError",
    "Skip",
    "Stream",
    "context",
    "gather",
    "mix",
    "open",
    "recipes",
    "speech",
    "text",
    "trainers",
    "update",
    "vision",
    "weighted",
    "write",
]

_HOMES = {
    "Collate": "stream.collate",
    "Dataset": "dataset.dataset",
    "Loader": "stream.loader",
    "Mixture": "dataset.mixture",
    "ShardpipeError": "errors",
    "Skip": "errors",
    "Stream": "stream.stream",
    "context": "dataset.sample",
    "gather": "stream.gathering",
    "mix": "dataset.mixture",
    "open": "dataset.opening",
    "update": "growth.update",
    "weighted": "dataset.mixture",
    "write": "growth.write",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shardpipe' has no attribute {name!r}")
    module = importlib.import_module(f"shardpipe.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
