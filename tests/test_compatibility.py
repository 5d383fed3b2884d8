"""Programs, datasets and states of earlier versions keep working. Never change a fixture."""

import json
import re
import shutil

import pytest

import shardpipe as sp
from tests import compatibility
from tests.project import ROOT

VERSIONS = sorted(compatibility.FIXTURES.glob("format-*"))


def test_the_public_names_and_signatures_are_the_listed_ones():
    """A line may gain an optional argument, and lines may be added. None may go."""
    assert compatibility.public_api() == compatibility.API.read_text().splitlines()


def test_the_reference_mentions_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = re.findall(r"^shardpipe\.(?:\w+\.)*(\w+)", compatibility.API.read_text(), re.MULTILINE)

    assert names and [name for name in names if not re.search(rf"\b{name}\b", reference)] == []


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_datasets_open_whole(folder, run_cli):
    for name, expected in json.loads((folder / "expected.json").read_text())["datasets"].items():
        assert compatibility.contents(folder / name) == expected, name
        run_cli("verify", folder / name, "--decode")


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_saved_states_resume_as_they_did(folder):
    saved = json.loads((folder / "expected.json").read_text())["states"]
    for name, loader in compatibility.resumable(folder, 1).items():
        loader.load_state_dict(saved[name]["state"])
        assert [batch["__key__"] for batch in loader] == saved[name]["rest"] != []


def test_converting_again_onto_the_first_release_s_speech_succeeds(tmp_path, run_cli):
    """Its index lacks the columns that recordings have since."""
    out = shutil.copytree(VERSIONS[0] / "speech", tmp_path / "out/speech")
    for sample in sp.open(out).decode({"audio": "bytes"}):
        speaker, chapter, _ = (key := sample["__key__"]).split("-")
        (folder := tmp_path / "speech" / speaker / chapter).mkdir(parents=True, exist_ok=True)
        (folder / f"{key}.flac").write_bytes(sample["audio"])
        with (folder / f"{speaker}-{chapter}.trans.txt").open("a") as lines:
            lines.write(f"{key} {sample['text']}\n")

    assert "already there" in run_cli("convert", "librispeech", tmp_path / "speech", out.parent)
    run_cli("convert", "librispeech", tmp_path / "speech", tmp_path / "new")
    old, new = (
        json.loads((f / "shardpipe.json").read_text()) for f in (out, tmp_path / "new/speech")
    )
    assert old["fingerprint"] == new["fingerprint"] and old["index"] != new["index"]
