"""Any history of changes, kills and races leaves a dataset with what a list of dicts would hold."""

import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import shardpipe as sp
from shardpipe.format import index, versions
from shardpipe.storage import locate
from shardpipe.writing import revision
from shardpipe.writing.deleting import delete
from tests.helpers import plain
from tests.interruptions import before_step, killed_at

FIELDS = "text", "speaker", "score", "features", "tag", "vector", "story"
changes = st.tuples(
    st.sampled_from(["append", "append", "new keys", "overwrite", "delete", "erase", *FIELDS]),
    st.integers(1, 4),
)


def secret(key):
    """Bytes that only the values of this sample have."""
    return f"<secret of {key}>"


def value(name, key, number):
    marked = np.frombuffer(secret(key).ljust(32).encode(), np.float32)
    arrays = {"vector": np.append(marked, np.float32(number)), "features": marked[:, None]}
    others = {"score": number + 0.25, "story": secret(key) + " long" * 300, **arrays}
    return others.get(name, f"é{number} {secret(key)}")


def sample(number):
    return {"__key__": (key := f"k{number}"), **{n: value(n, key, number) for n in FIELDS[:4]}}


def comparable(samples):
    return [
        {
            n: plain(v.tolist() if hasattr(v, "shape") else v)
            for n, v in s.items()
            if n != "__index__"
        }
        for s in samples
    ]


class History(RuleBasedStateMachine):
    def __init__(self, root, run_cli):
        super().__init__()
        self.root, self.run_cli, self.numbers = root, run_cli, itertools.count(8)
        self.url, self.model = f"{root}/0", [sample(n) for n in range(8)]
        self.gone, self.versions = set(), {}
        sp.write(self.model, self.url, shard_size="8kB", columns="speaker")

    def prepare(self, what, count):
        """Return a call, and a function that tells what it makes of a list of samples."""
        url, number = self.url, next(self.numbers)
        new = [sample(next(self.numbers)) for _ in range(count)]
        # The first sample stays, and so does the second unless it is deleted.
        keys = [each["__key__"] for each in self.model[1::count]][:3] or [self.model[0]["__key__"]]
        options = {"shard_size": "8kB", "columns": "speaker"}
        if what == "overwrite":
            return lambda: sp.write(new, url, overwrite=True, **options), lambda _: new
        if what == "new keys":
            known = [sample(int(key[1:])) for key in [*keys, *sorted(self.gone)]]
            options |= {"append": True, "new_keys": True}
            return lambda: sp.write(known + new, url, **options), lambda old: old + new
        if what == "append" or (what in ("delete", "erase") and len(self.model) < 5):
            return lambda: sp.write(new, url, append=True, **options), lambda old: old + new
        if what in ("delete", "erase"):
            table, folder = pa.table({"key": keys}), locate(url)
            return (
                lambda: delete(folder, folder, keys=table, erase=what == "erase"),
                lambda old: [each for each in old if each["__key__"] not in keys],
            )
        rows = {key: {"__key__": key, what: value(what, key, number)} for key in keys}
        return (
            lambda: sp.update(url, list(rows.values())),
            lambda old: [each | rows.get(each["__key__"], {}) for each in old],
        )

    def become(self, candidates, *whats):
        found = comparable(data := sp.open(self.url))
        model = next((each for each in candidates if comparable(each) == found), None)
        assert model is not None, (found, candidates)
        keys = {each["__key__"] for each in model}
        self.gone |= {each["__key__"] for each in self.model} - keys
        if "overwrite" in whats:
            self.gone = set()
        if {"overwrite", "erase"} & set(whats):
            self.versions = {}
        self.model = self.versions[data.version] = model

    def check_erased(self, keys):
        folder = locate(self.url)
        for name in folder.files(recursive=True):
            data = (folder / name).read()
            if name.endswith(".parquet"):
                data = str(index.decode_table(data).to_pylist()).encode()
            assert not [key for key in keys if secret(key).encode() in data], name

    @rule(change=changes, kill=st.none() | st.integers(0, 25))
    def change(self, change, kill):
        (call, effect), erases = self.prepare(*change), change[0] == "erase" and len(self.model) > 4
        if kill is not None and killed_at(kill, call):
            assert comparable(sp.open(self.url)) in map(
                comparable, [self.model, effect(self.model)]
            )
        call()
        before = set(self.gone)
        self.become([effect(self.model)], change[0])
        if erases:
            self.check_erased(self.gone - before)

    @rule(
        first=changes, second=changes.filter(lambda c: c[0] != "new keys"), step=st.integers(0, 60)
    )
    def race(self, first, second, step):
        if (first[0], second[0]) == ("new keys", "overwrite"):  # then no key is known
            return
        (calls, effects), succeeded = (
            zip(self.prepare(*first), self.prepare(*second), strict=True),
            set(),
        )

        def call(number):
            with contextlib.suppress(sp.ShardpipeError):
                calls[number]()
                succeeded.add(number)

        with pytest.MonkeyPatch.context() as patch:
            before_step(patch, step, lambda: call(1))
            call(0)
        assert succeeded
        candidates = []
        for order in (o for o in [(0,), (1,), (0, 1), (1, 0)] if succeeded <= set(o)):
            candidates.append(self.model)
            for number in order:
                candidates[-1] = effects[number](candidates[-1])
        self.become(candidates, first[0], second[0])

    @rule(by_command=st.booleans())
    def fold(self, by_command):
        old, self.url, self.versions = self.url, f"{self.root}/{next(self.numbers)}", {}
        if by_command:
            self.run_cli("convert", "shards", old, self.url, "--workers", 1)
        else:
            sp.write(sp.open(old), self.url)
        self.become([self.model])
        self.check_erased(self.gone)

    @invariant()
    def index_agrees(self):
        table = sp.open(self.url).index
        assert table["score"].to_pylist() == [each["score"] for each in self.model]
        assert table["length"].to_pylist() == [len(each["features"]) for each in self.model]

    def teardown(self):
        for number, model in self.versions.items():
            assert comparable(sp.open(self.url, version=number)) == comparable(model)
        self.run_cli("verify", self.url, "--decode", "--workers", 1)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "histories"), [("disk", 20), ("small parts", 12), ("bucket", 4)])
def test_a_dataset_holds_what_a_list_of_dicts_would(
    tmp_path, request, monkeypatch, run_cli, where, histories
):
    if where == "small parts":  # as in a large dataset, whose index is patched
        monkeypatch.setattr(index, "PART_ROWS", 6)
        monkeypatch.setattr(versions, "_WHOLE_BYTES", 0)
        monkeypatch.setattr(revision, "_PATCHED_FROM_BYTES", 0)
        monkeypatch.setattr(revision, "_MOST_PATCHED", 0.7)
    root = request.getfixturevalue("bucket") if where == "bucket" else tmp_path
    numbers = itertools.count()
    run_state_machine_as_test(
        lambda: History(f"{root}/{next(numbers)}", run_cli),
        settings=settings(max_examples=histories, stateful_step_count=8, phases=["generate"]),
    )
