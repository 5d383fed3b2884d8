"""Another writer acts between any two steps of a change. Whoever succeeds has its samples there."""

import contextlib
import itertools
import os
from unittest import mock

import pytest

import shardpipe as sp
from shardpipe.format.encode import encode_sample
from shardpipe.format.manifest import WORK_FOLDER
from shardpipe.storage import locate
from shardpipe.writing import revision
from shardpipe.writing.append import append
from shardpipe.writing.conversion import convert
from shardpipe.writing.engines import LocalWorkers
from shardpipe.writing.settings import Settings
from shardpipe.writing.source import Piece, Source
from tests.corpora import contents
from tests.interruptions import before_step, killed_at

pytestmark = pytest.mark.usefixtures("no_waiting_for_the_disk")


def read_letter(key):
    return [encode_sample(key, {"text": key}, ())]


def write(letters, out, how=append, read=read_letter, part=(0, 1)):
    """Write a sample for each letter, in shards of equal size."""
    pieces = [Piece(1, letter, letter) for letter in letters]
    source = Source(name="letters", kind="samples", pieces=pieces, read=read)
    return how(source, locate(out), Settings(1, LocalWorkers(1), part=part), int)


def letters(out):
    return "".join(each["text"] for each in sp.open(out))


def at_each_step(folder, prepare, work, meanwhile):
    """Yield a dataset's folder after each way in which `meanwhile` can come within `work`."""
    for number in itertools.count():
        prepare(out := folder / str(number))
        with pytest.MonkeyPatch.context() as patch:
            reached = before_step(patch, number, lambda out=out: meanwhile(out))
            work(out)
        if not reached:
            return
        yield out


def trying(word, done):
    def work(out):
        with contextlib.suppress(sp.ShardpipeError):
            write(word, out)
            done.append(word)

    return work


def test_of_two_first_appends_each_is_there_or_has_failed(tmp_path):
    done, outcomes = [], set()
    for out in at_each_step(tmp_path, str, trying("ab", done), trying("cd", done)):
        assert letters(out) in map("".join, itertools.permutations(done))
        assert not (out / WORK_FOLDER).exists()
        outcomes.add(letters(out))
        done.clear()
    assert outcomes == {"ab", "abcd", "cdab"}


def test_of_two_appends_that_begin_alike_each_is_there_or_has_failed(tmp_path, monkeypatch):
    def stage_only(out):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr("shardpipe.writing.append.commit", stop)
            trying("ac", [])(out)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(revision, "_PIECES_NAMED", 1)
    done, outcomes = [], set()
    for out in at_each_step(tmp_path, lambda out: write("z", out), trying("ab", done), stage_only):
        assert letters(out) == "".join(["z", *done])
        outcomes.add(letters(out))
        done.clear()
    assert outcomes == {"z", "zab"}


def test_a_first_append_that_fails_or_is_killed_does_not_block_the_folder(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write("xy", tmp_path / "a", read=lambda key: [1 / 0])
    write("ab", tmp_path / "a")
    assert killed_at(5, lambda: write("ab", tmp_path / "b"))
    with pytest.raises(sp.ShardpipeError, match=r"first version .* delete .*/first-append"):
        write("cd", tmp_path / "b")
    write("ab", tmp_path / "b")

    write("ab", tmp_path / "plain", convert)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "plain")


def test_a_slow_second_run_of_a_conversion_does_not_undo_an_append(tmp_path):
    def slow(out):
        with contextlib.suppress(sp.ShardpipeError):
            write("ab", out, convert)

    def overtake(out):
        write("ab", out, convert)
        write("cd", out)

    outcomes = [letters(out) for out in at_each_step(tmp_path, str, slow, overtake)]
    assert len(outcomes) > 20 and set(outcomes) == {"abcd"}


def test_a_part_that_fails_keeps_the_folder_for_the_other_parts(tmp_path):
    write("ab", tmp_path, part=(0, 2))
    with pytest.raises(ZeroDivisionError):
        write("ab", tmp_path, read=lambda key: [1 / 0], part=(1, 2))
    with pytest.raises(sp.ShardpipeError, match="Another append"):
        write("cd", tmp_path)
    write("ab", tmp_path, part=(1, 2))
    assert letters(tmp_path) == "ab" and not (tmp_path / WORK_FOLDER).exists()


def test_a_first_append_needs_no_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    write("ab", tmp_path)
    assert letters(tmp_path) == "ab"


def test_a_commit_whose_link_is_made_but_reported_to_exist_stands(tmp_path, monkeypatch):
    def twice(*paths, link=os.link):  # as NFS does when an answer is lost
        link(*paths)
        link(*paths)

    write("ab", tmp_path)
    monkeypatch.setattr(os, "link", twice)
    assert write("cd", tmp_path).appended == 2 and letters(tmp_path) == "abcd"
