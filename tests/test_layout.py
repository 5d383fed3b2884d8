"""The suite's own rules: folders as in the source, and shared code in helper modules only."""

import ast
import re

import pytest

from tests.project import ROOT

TESTS = ROOT / "tests"
MODULES = sorted(TESTS.rglob("*.py"))
NOT_FOR_IMPORT = re.compile(r"\b(conftest|test_\w+)\b")
# A statement within a string, which may be a fragment or a template and so cannot be parsed.
IMPORT_IN_TEXT = re.compile(r"(?:^|;)\s*((?:from +[\w.]+ +)?import +(?:\([^)]*|[^;\n]*))", re.M)
# What `python -m`, `import_module` and `--transform` take.
DOTTED_NAME = re.compile(r"\btests(?:\.\w+)+")


def forbidden_imports(code):
    """The test modules and conftests that some code imports, itself or through a string."""
    mentions = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            mentions.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            mentions += IMPORT_IN_TEXT.findall(node.value) + DOTTED_NAME.findall(node.value)
    return {name for mention in mentions for name in NOT_FOR_IMPORT.findall(mention)}


def test_nothing_imports_a_test_module_or_a_conftest():
    """Move what is shared into a helper module."""
    found = {str(file.relative_to(ROOT)): forbidden_imports(file.read_text()) for file in MODULES}

    assert "tests/doc_pages/tokens.py" in found
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize("name", ["conftest", "test_plan"])
@pytest.mark.parametrize(
    "template",
    [
        "from tests.plan.{} import x",
        "from tests import helpers, {}",
        "from .{} import x",
        "def f():\n    import {} as other",
        "JOB = '''\nimport sys\nfrom tests import (\n    {},\n)\n'''",
        "run(['-c', f'import sys; from {} import x; x({{y}})'])",
        "importlib.import_module('tests.plan.{}')",
    ],
)
def test_each_way_to_import_is_noticed(template, name):
    assert forbidden_imports(template.format(name)) == {name}
    assert forbidden_imports(template.format("corpora")) == set()


def test_every_package_has_a_folder_of_tests():
    packages = {file.parent.name for file in ROOT.glob("src/shardpipe/*/__init__.py")}

    assert packages and packages <= {file.parent.name for file in TESTS.glob("*/test_*.py")}
    assert [file for file in MODULES if not file.with_name("__init__.py").exists()] == []
