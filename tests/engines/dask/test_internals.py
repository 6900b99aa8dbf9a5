"""The adapter's use of what Dask does not promise to keep."""

from tests.engines.support import ROOT, need

need("dask", "dask.dataframe", "distributed")

import ast
import subprocess
import sys

import pytest

from shuffled.engines.dask import versions
from tools.floors import floors


@pytest.mark.parametrize(
    ("version", "verdict"), [("2099.1.0", "newer"), ("2024.12.1", "older"), ("2026.11.9", None)]
)
def test_a_dask_that_was_not_tested_is_named_in_a_warning(version, verdict):
    program = f"import dask, distributed; dask.__version__ = {version!r}; import shuffled.dask"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"dask {version} is {verdict} than" in errors if verdict else "tested" not in errors


def test_the_oldest_tested_release_is_the_floor():
    floor = ".".join(map(str, versions.OLDEST_TESTED))
    assert f"dask[dataframe,distributed]=={floor}" in floors(["dask"])


def test_one_module_has_all_private_names():
    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            return "._" in node.module or "dask_expr" in node.module
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            is_documented = node.attr.endswith("__") or node.attr == "_constructor"  # by pandas
            return node.attr.startswith("_") and not is_documented
        return False

    modules = (ROOT / "shuffled" / "engines" / "dask").glob("*.py")
    found = [m.name for m in modules if any(map(is_private, ast.walk(ast.parse(m.read_text()))))]
    assert found == ["internals.py"]
