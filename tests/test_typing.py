"""What an editor, `help` and a type checker make of the public interface."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shuffled

SCRIPT = """
import shuffled

with shuffled.torch.init() as client:
    reveal_type(client)
    rows = client.dataset("rows", shards=1)
    reveal_type(rows.take([0]))
    for batch in rows.loader(8, seed=7).epoch(0):
        reveal_type(batch)
        print(batch["x"], batch.num_rows, len(batch))
    reveal_type(next(rows.loader(8, seed=7, transform=len).epoch(0)))
    reveal_type(next(client.shuffle("s", maps=1, partitions=1).read_many([0])))
    client.shuffle("s", maps="1", partitions=1)
    rows.writ(0, {})
shuffled.tourch


async def main() -> None:
    reveal_type(await (await shuffled.aio.connect()).dataset("rows"))
"""


def test_mypy_knows_the_types_in_a_script_that_only_imports_shuffled(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # The engines are left out only to save time.
    engines = "dask.*,distributed.*,pandas.*,pyarrow.*,pyspark.*,ray.*,torch.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{engines}]\nfollow_imports = skip\n")
    report = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "script.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(shuffled.__file__).parents[1])},
        capture_output=True,
        text=True,
    ).stdout
    revealed = re.findall(r'Revealed type is "(.*)"', report)
    assert [re.sub(r"(\w+\.)+", "", each) for each in revealed] == [
        *("Client", "Batch", "Batch", "int", "tuple[int, Batch]", "Dataset")
    ]
    errors = re.findall(r"^(\S+) error: .*\[(.*)\]$", report, re.M)
    assert errors == [
        ("script.py:13:", "arg-type"),
        ("script.py:14:", "attr-defined"),
        ("script.py:15:", "attr-defined"),
    ]


def public_functions():
    yield shuffled.connect
    for kind in (shuffled.Client, shuffled.Shuffle, shuffled.Dataset, shuffled.Loader):
        members = inspect.getmembers(kind, inspect.isfunction)
        yield from (function for name, function in members if not name.startswith("_"))


@pytest.mark.parametrize("function", [*public_functions()], ids=lambda each: each.__qualname__)
def test_a_blocking_call_is_a_def_of_its_own_that_documents_its_arguments_and_result(function):
    assert inspect.getsource(function).lstrip().startswith(f"def {function.__name__}(")
    signature, text = inspect.signature(function), inspect.getdoc(function)
    assert "Async" not in str(signature)
    arguments = re.search(r"^Args:\n(.*?)(\n\n|\Z)", text, re.S | re.M)
    documented = re.findall(r"^    \**(\w+):", arguments[1], re.M) if arguments else []
    assert documented == [name for name in signature.parameters if name != "self"]
    assert ("Returns:" in text) == (signature.return_annotation is not None)
