"""What later versions must keep: the public names, and datasets and states that this one stored.

python -m tests.compatibility api       # after adding a name or an option
python -m tests.compatibility fixtures  # once for each new format or plan version
"""

import contextlib
import hashlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import typer

import shardpipe as sp
from shardpipe.cli import app
from shardpipe.format.manifest import FORMAT_VERSION
from shardpipe.plan.state import PLAN_VERSION
from tests.helpers import plain

FIXTURES = Path(__file__).parent / "fixtures"
API = FIXTURES / "public_api.txt"
SEAMS = {"lazy_fields"}  # between built-in stages and the pipeline, and not for users


def public_api():
    """A line for each public name with its arguments, and for each command with its options."""
    return [*_names("shardpipe", sp), *_commands("shardpipe", typer.main.get_command(app))]


def _names(prefix, module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from _names(path, value)
        elif value in (
            sp.Dataset,
            sp.Mixture,
            sp.ShardpipeError,
            sp.Skip,
        ):  # with no signature of note
            yield path
        else:
            yield path + _arguments(value)
        for member, each in inspect.getmembers(value) if inspect.isclass(value) else ():
            own = any(
                member in vars(c) for c in value.__mro__ if c.__module__.startswith("shardpipe")
            )
            if own and not member.startswith("_") and member not in SEAMS:
                if inspect.isfunction(each) or inspect.ismethod(each):
                    yield f"{path}.{member}{_arguments(each)}"
                elif hasattr(each, "__get__"):
                    yield f"{path}.{member}"


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def _commands(prefix, command):
    names = [
        each.opts[0] if each.opts[0][0] == "-" else each.name.upper() for each in command.params
    ]
    yield " ".join([prefix, *names])
    for name, each in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(f"{prefix} {name}", each)


def digest(value):
    return hashlib.sha256(
        json.dumps(plain(value), sort_keys=True, default=repr).encode()
    ).hexdigest()


def contents(folder):
    """Hashes of all that a program can read from a dataset."""
    data = sp.open(folder)
    every = data.select_fields(json.loads((folder / "shardpipe.json").read_text())["fields"])
    return {
        "keys": data.index["key"].to_pylist(),
        "samples": digest(list(every)),
        "batches": digest(list(sp.Stream(data, batch_size=2))),
        "index": digest(data.index.to_pylist()),
        "info": digest(data.info),
    }


def resumable(folder, world_size):
    """Rank 0's loaders over the fixtures, one for each way of planning."""
    data = sp.open(folder / "tokens")
    mixture = sp.mix([(data.take([0, 1]), 1), (data, 2)], epoch_size=16)
    cases = {
        "shuffled": (data, {"batch_size": 2, "shuffle": True}),
        "budget": (data, {"max_batch_length": 12, "shuffle": True, "seed": 5}),
        "sorted": (data.sort_by("length"), {"max_batch_length": 12}),
        "mixed": (mixture, {"batch_size": 2, "shuffle": True}),
    }
    return {
        name: sp.Loader(sp.Stream(each, rank=0, world_size=world_size, **options), num_workers=0)
        for name, (each, options) in cases.items()
    }


def _write_datasets(out, scratch):
    import pickle

    import webdataset

    from tests.corpora import librispeech_tree
    from tests.text_corpora import jsonl, tiny_tokenizer

    def run(*arguments):
        subprocess.run(
            [sys.executable, "-m", "shardpipe", *map(str, arguments), "--quiet"], check=True
        )

    librispeech_tree(scratch, ["speech"], speakers=1, chapters=1, seconds=(0.02, 0.04))
    run("convert", "librispeech", scratch, out)

    arrays = {f"p{n}.wav": np.arange(10 + 2 * n, dtype=np.float32).reshape(-1, 2) for n in range(2)}
    Path("train.pkl").write_bytes(pickle.dumps(arrays))
    Path("pairs.json").write_text('[["p1.wav", 2], ["p0.wav", 0], ["p1.wav", 0]]')
    run(
        "convert",
        "pickle",
        "train.pkl",
        out / "segments",
        "--index",
        "pairs.json",
        "--segment-size",
        4,
    )

    from PIL import Image

    Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3)).save("a.png")
    box = {
        "id": 1,
        "image_id": 7,
        "category_id": 3,
        "bbox": [1, 0.5, 2, 3],
        "segmentation": [[1, 1, 3, 1, 3, 3]],
    }
    images = [{"id": number, "file_name": "a.png", "width": 5, "height": 4} for number in (7, 8)]
    coco = {"images": images, "annotations": [box], "categories": [{"id": 3, "name": "cat"}]}
    Path("coco.json").write_text(json.dumps(coco))
    run("convert", "coco", "coco.json", out / "detection", "--images", ".")

    tokenizer = ["--tokenizer", tiny_tokenizer(Path("tokenizer.json"))]
    records = [{"input_ids": [4, 5, 6, 7, 5][: 1 + n * 3 % 5]} for n in range(14)]
    run(
        "convert",
        "tokens",
        jsonl(Path("ids.jsonl"), records),
        out / "tokens",
        "--shard-size",
        "12kB",
        *tokenizer,
    )
    page = {
        "url": "a",
        "doc_words": ["the", "cats", "sat"],
        "keyphrases": [["cats"]],
        "start_end_pos": [[[1, 1]]],
    }
    pages = jsonl(Path("openkp.train.json"), [page])
    run("convert", "keyphrase", pages, out / "keyphrase", "--model-class", "bert2joint", *tokenizer)

    (out / "adopted").mkdir()
    with webdataset.TarWriter(str(out / "adopted" / "0.tar"), mtime=0) as writer:
        for number in range(2):
            writer.write(
                {"__key__": f"a/{number}", "png": Path("a.png").read_bytes(), "cls": number}
            )
    run("index", out / "adopted")
    sp.write([{"x": np.ones((2, 2)), "text": "é", "n": 1.5, "blob": b"\0"}], out / "samples")


def write_fixtures():
    out = (FIXTURES / f"format-{FORMAT_VERSION}-plan-{PLAN_VERSION}").absolute()
    out.mkdir(parents=True)  # fails if it exists: fixtures are never made again
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write_datasets(out, Path(scratch))
    datasets, states = {each.name: contents(each) for each in sorted(out.iterdir())}, {}
    for (name, before), after in zip(
        resumable(out, 2).items(), resumable(out, 1).values(), strict=True
    ):
        before.set_epoch(1)
        next(iter(before))
        after.load_state_dict(before.state_dict())
        batches = iter(after)
        next(batches)
        states[name] = {
            "state": after.state_dict(),
            "rest": [batch["__key__"] for batch in batches],
        }
    (out / "expected.json").write_text(json.dumps({"datasets": datasets, "states": states}) + "\n")


if __name__ == "__main__":
    {"api": lambda: API.write_text("\n".join(public_api()) + "\n"), "fixtures": write_fixtures}[
        sys.argv[1]
    ]()
