"""Fixtures for a real S3 server. A module imports them once `need` has found s3fs."""

import shutil

import pytest
import s3fs

from tests.support import Proxy
from tools import s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: .ci/install-s3")
    with s3_server.running(tmp_path_factory.mktemp("seaweedfs")) as system:
        yield system


@pytest.fixture
def proxy(server, stack, monkeypatch):
    """The code under test reaches the server through it, with the usual variables."""
    proxy = stack.enter_context(Proxy(s3_server.SERVER))
    for name, value in s3_server.variables(proxy.address).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    s3fs.S3FileSystem.clear_instance_cache()
    return proxy


@pytest.fixture
def url(proxy, namespace):
    return f"s3://bucket/{namespace}"
