"""Docstrings are the API reference, so they must be complete and their examples must run.

The examples of each `sp.NAME` and of its methods run in a fresh folder, with `sp`, `np`, `torch`
and `pc` imported, and with `data`, a dataset of 100 samples that is stored in the folder "shards".
"""

import doctest
import inspect
import re
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import shardpipe as sp
from tests import api_page

PUBLIC = api_page.public_objects()
TOP_LEVEL = [name for name in sp.__all__ if not inspect.ismodule(getattr(sp, name))]
WITH_EXAMPLES = [
    name
    for name, value in PUBLIC.items()
    if name.split(".")[0] in TOP_LEVEL and ">>>" in api_page.docstring(value)
]
NOT_CONSTRUCTED_BY_USERS = ["Dataset", "Mixture", "ShardpipeError", "Skip"]
OVERRIDES = "trainers.TrainerMixin."  # their arguments are those of Hugging Face's methods


def parameters(value):
    if not callable(value):  # a property
        return set()
    return set(inspect.signature(value).parameters) - {"self"}


def documented_arguments(text):
    """The names under `Args`. One entry may describe several, as in `low, high: ...`."""
    section = re.search(r"^Args:\n((?:(?: .*)?\n)*)", text + "\n", re.MULTILINE)
    entries = re.findall(
        r"^ {4}([*\w]+(?:, [*\w]+)*):", section[1] if section else "", re.MULTILINE
    )
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


def test_the_api_page_is_current():
    """Run `python -m tests.api_page` after changing a public name or a summary line."""
    assert api_page.PAGE.read_text() == api_page.render()


def test_every_public_docstring_starts_with_a_summary_of_one_line():
    summaries = {name: api_page.docstring(each).split("\n\n")[0] for name, each in PUBLIC.items()}

    assert [name for name, text in summaries.items() if "\n" in text or text[-1:] != "."] == []


def test_every_public_docstring_describes_exactly_its_parameters():
    wrong = {
        name: parameters(value) ^ documented_arguments(api_page.docstring(value))
        for name, value in PUBLIC.items()
        if name not in NOT_CONSTRUCTED_BY_USERS and not name.startswith(OVERRIDES)
    }

    assert {name: sorted(names) for name, names in wrong.items() if names} == {}


def test_every_top_level_name_has_an_example():
    example = re.compile(r"^Example:\n +>>> ", re.MULTILINE)

    assert [n for n in TOP_LEVEL if not example.search(api_page.docstring(PUBLIC[n]))] == []


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docstrings") / "shards"
    samples = (
        {
            "input_ids": np.arange(1, 2 + n % 20, dtype=np.int64),
            "label": n % 5,
            "speaker": f"speaker-{n // 10}",
        }
        for n in range(100)
    )
    sp.write(samples, folder, columns=["speaker"])
    return folder


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, shards, tmp_path, monkeypatch):
    shutil.copytree(shards, tmp_path / "shards")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example", "sp": sp, "np": np, "torch": torch, "pc": pc}
    example = doctest.DocTestParser().get_doctest(
        api_page.docstring(PUBLIC[name]), names | {"data": sp.open("shards")}, name, None, 0
    )
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []

    assert not runner.run(example, out=report.append).failed, "".join(report)
