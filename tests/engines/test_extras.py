"""What holds without an engine."""

import pytest

from tests.support import cli_error, python

WITHOUT = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1:]))\n"


@pytest.mark.parametrize(
    ("extra", "package"), [("dask", "dask"), ("ray", "ray"), ("spark", "pyspark")]
)
def test_an_engine_that_is_not_installed_is_an_error_that_names_its_extra(extra, package):
    program = f"import shuffled\ntry: shuffled.{extra}\nexcept ImportError as error: print(error)"
    assert python(WITHOUT + program, package).endswith(f"pip install 'shuffled[{extra}]'")


def test_the_file_shuffle_names_the_extra_too(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['distributed'] = None")
    flags = "--out", "out", "--dask", "127.0.0.1:1", "--registry", "127.0.0.1:1"
    error = cli_error("shuffle", "a.txt", *flags, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert error.endswith("--dask needs distributed: pip install 'shuffled[dask]'")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dask A", "--dask needs --registry"),
        ("--registry A", "--registry goes with --dask"),
        ("--dask A --registry A --memory 1GiB", "flags of `shuffled serve`"),
    ],
)
def test_flags_of_the_file_shuffle_that_do_not_go_together_are_refused(tmp_path, flags, message):
    assert message in cli_error("shuffle", "a.txt", "--out", "out", *flags.split(), cwd=tmp_path)
