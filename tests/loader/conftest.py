import pytest

from tests.loader.corpora import a_shard_for_each_file


@pytest.fixture
def small_shards():
    with a_shard_for_each_file():
        yield
