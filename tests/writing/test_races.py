"""One writer is killed, or another acts, between any two of a writer's steps.

Whatever happens, the folder opens as some order of the calls would leave it, with every call that
reported success among them.
"""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest

import shardpipe as sp
from shardpipe.storage import locate
from shardpipe.writing.deleting import delete
from tests.corpora import contents
from tests.interruptions import before_step, killed_at
from tests.tars import stock


def write(word, out, **options):
    """Write a shard for each letter."""
    samples = [{"__key__": letter.lower(), "text": letter} for letter in word]
    return sp.write(samples, out, shard_size=1, **options)


def erase(letter, out):
    delete(locate(out), locate(out), where=f"key={letter}", erase=True)


#: Each call, and what it makes of the letters that the folder holds; None if it is then refused.
CALLS = {
    "write ab": (lambda out: write("ab", out), lambda old: "ab" if old in ("", "ab") else None),
    "write cde": (lambda out: write("cde", out), lambda old: None if old else "cde"),
    "overwrite f": (lambda out: write("f", out, overwrite=True), lambda _: "f"),
    "overwrite xyz": (lambda out: write("xyz", out, overwrite=True), lambda _: "xyz"),
    "append gh": (
        lambda out: write("gh", out, append=True),
        lambda old: old + "gh" * ("g" not in old),
    ),
    "append ji": (lambda out: write("ji", out, append=True), lambda old: old + "ji"),
    "update x": (
        lambda out: sp.update(out, [{"__key__": "x", "text": "X"}]),
        lambda old: old.replace("x", "X") if "x" in old.lower() else None,
    ),
    "erase y": (lambda out: erase("y", out), lambda old: old.replace("y", "") if old else None),
}


def letters(out):
    if not (out / "shardpipe.json").exists():
        return ""
    return "".join(each["text"] for each in sp.open(out))


def outcomes(start, names, succeeded):
    """What the folder may hold. A call that reported an error may yet have had its effect."""
    found = set()
    for count in range(len(names) + 1):
        for order in itertools.permutations(range(len(names)), count):
            state = start
            for name in map(names.__getitem__, order):
                state = None if state is None else CALLS[name][1](state)
            found |= {state} if set(succeeded) <= set(order) else set()
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "names"),
    [
        *(("", ["write ab", other]) for other in ("write ab", "write cde", "overwrite xyz")),
        *(("", ["append gh", other]) for other in ("append ji", "write ab")),
        *(("xyz", ["overwrite f", other]) for other in ("overwrite xyz", "append gh")),
        *(("xyz", ["append gh", other]) for other in ("append gh", "overwrite xyz", "erase y")),
        *(("xyz", ["erase y", other]) for other in ("append gh", "update x")),
        ("xyz", ["update x", "overwrite f"]),
    ],
    ids=str,
)
def test_a_call_that_succeeds_has_its_effect_whatever_comes_within_it(tmp_path, start, names):
    def call(number):
        with contextlib.suppress(sp.ShardpipeError):
            CALLS[names[number]][0](out)
            succeeded.append(number)

    before = write(start, tmp_path / "start") if start else None
    for step in itertools.count():
        out, succeeded = tmp_path / str(step), []
        if before:
            shutil.copytree(tmp_path / "start", out)
        with pytest.MonkeyPatch.context() as patch:
            reached = before_step(patch, step, lambda: call(1))
            call(0)
        if not reached:
            break
        assert succeeded and letters(out) in outcomes(start, names, succeeded), step
    assert step > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "name"),
    [("", "write ab"), ("xyz", "overwrite f"), *(("xyz", n) for n in ("append gh", "erase y"))],
)
def test_a_kill_leaves_the_old_or_the_new_and_a_second_run_finishes(tmp_path, start, name):
    (call, model), seen = CALLS[name], set()
    for step in itertools.count():
        out = tmp_path / str(step)
        if start:
            write(start, out)
        if not killed_at(step, lambda out=out: call(out)):
            break
        seen.add(letters(out))
        call(out)
        assert letters(out) == model(start), step
        assert sorted(each["txt"] for each in stock(*out.glob("*.tar"))) == sorted(model(start))
    assert seen == {start, model(start)}


def test_a_view_is_written_over_its_own_source(tmp_path):
    write("abc", tmp_path / "data")
    sp.update(tmp_path / "data", [{"__key__": "a", "text": "A"}])
    sp.write(sp.open(tmp_path / "data").take([2, 0]), tmp_path / "fresh")
    sp.write(sp.open(tmp_path / "data").take([2, 0]), tmp_path / "data", overwrite=True)

    assert letters(tmp_path / "data") == "cA"
    assert contents(tmp_path / "data") == contents(tmp_path / "fresh")


def test_a_commit_waits_for_no_upload_that_could_replace_its_shards(bucket, minio):
    write("ab", f"{bucket}/out", part=(0, 2))
    (locate(bucket) / "out/.unfinished/000001-another.receipt.uploading").write(b"")
    with pytest.raises(sp.ShardpipeError, match="Another conversion is writing"):
        write("ab", f"{bucket}/out", part=(1, 2))

    assert len(write("ab", f"{bucket}/out", overwrite=True)) == 2
    assert len(minio.contents(f"{bucket}/out")) == 4


def test_a_first_append_needs_no_hard_links(tmp_path, monkeypatch):
    write("ab", tmp_path / "plain")
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    write("ab", tmp_path / "appended", append=True)

    assert contents(tmp_path / "appended") == contents(tmp_path / "plain")


def test_a_commit_whose_link_is_made_but_reported_to_exist_stands(tmp_path, monkeypatch):
    def twice(*paths, link=os.link):  # as NFS does when an answer is lost
        link(*paths)
        link(*paths)

    write("ab", tmp_path)
    monkeypatch.setattr(os, "link", twice)
    assert write("cd", tmp_path, append=True).version == 2 and letters(tmp_path) == "abcd"
