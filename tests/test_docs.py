"""Run the examples of the README and of every page under docs/.

A page's `python` blocks, and the `shardpipe` lines of its `sh` blocks, run in order in one empty
folder and one namespace. `tests/doc_pages/<page>.py` first puts there what the page expects, in
`prepare(folder)`, which may return names for the namespace. A block that cannot run here has a
comment on the line before it: `<!-- not run here: the reason, or the test that runs it -->`.
"""

import importlib
import importlib.util
import re
import shlex

import pytest

from tests.project import BLOCK, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    blocks = BLOCK.findall(page.read_text())
    return [(language, code) for skipped, language, code in blocks if not skipped]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    namespace, module = (
        {"__name__": "example"},
        f"tests.doc_pages.{page.stem.lower().replace('-', '_')}",
    )
    if importlib.util.find_spec(module):
        namespace |= importlib.import_module(module).prepare(tmp_path) or {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("shardpipe "):
                run_cli(*shlex.split(line, comments=True)[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor
