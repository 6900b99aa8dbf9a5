import contextlib

import pytest

from tests import postgres


@pytest.fixture(scope="session")
def server():
    if not postgres.programs():
        pytest.skip("needs PostgreSQL")
    with contextlib.ExitStack() as stack:
        yield postgres.Server(stack)


@pytest.fixture
def database(server):
    return server.new_database()
