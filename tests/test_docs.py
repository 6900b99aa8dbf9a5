"""The examples in the README and the docs, run as they stand."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from shuffled.cli import commands
from tests.support import TOKEN, cli, python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_HOST = "10.0.0.1"


def blocks(language, *, several_machines=False):
    found = [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
        if (EXAMPLE_HOST in code) == several_machines
        and not code.startswith(("make", "pip", "openssl"))
    ]
    assert found
    return found


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs_without_a_complaint(code):
    assert python(code + "\nprint('done')").endswith("done")


@pytest.mark.parametrize("code", blocks("sh"))
def test_a_shell_example_succeeds(code, cluster, client, namespace, tmp_path):
    for folder in ("corpus", "clicks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "model.bin").write_bytes(b"weights")
    (tmp_path / "corpus" / "a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    pd.DataFrame({"user": [1, 2], "day": [3, 4]}).to_parquet(tmp_path / "clicks" / "a.parquet")
    env = {"REGISTRY": cluster.address, "TOKEN": cluster.token, "NAMESPACE": namespace}
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "shuffled"
        cli(
            *arguments, cwd=tmp_path, env={f"SHUFFLED_{name}": value for name, value in env.items()}
        )


def test_the_example_for_three_machines_runs_on_three_ports(daemons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [shell], [program] = (blocks(language, several_machines=True) for language in ("sh", "python"))
    first, *others = (shlex.split(line, comments=True)[2:] for line in shell.values[0].splitlines())
    address = f"127.0.0.1:{daemons.start(*(a.replace(':7733', ':0') for a in first)).port}"
    for arguments in others:
        daemons.start(*(a.replace(f"{EXAMPLE_HOST}:7733", address) for a in arguments))
    code = program.values[0].replace(f"{EXAMPLE_HOST}:7733", address)
    env = {**os.environ, "SHUFFLED_TOKEN": TOKEN}
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], env={**env, "RANK": str(rank)})
        for rank in range(3)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_recipe_for_certificates_makes_ones_that_work(new_cluster, tmp_path):
    [recipe] = re.findall(r"```sh\n(openssl.*?)```", (ROOT / "docs" / "cli.md").read_text(), re.S)
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, check=True, capture_output=True)
    files = {"tls_ca": "ca.pem", "tls_cert": "node.pem", "tls_key": "node.key"}
    _, client = new_cluster(**{option: tmp_path / name for option, name in files.items()})
    assert client.put("v", 1, replicas=2) == 1


def test_every_flag_is_in_the_docs():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("cli.md", "files.md"))
    options = [option for command in commands.commands.values() for option in command.params]
    flags = {o.opts[0] for o in options if o.opts[0].startswith("--") and not o.hidden}
    assert {flag for flag in flags if flag not in text} == set()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
