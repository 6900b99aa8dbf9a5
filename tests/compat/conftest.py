import pytest

from tests.compat.releases import install


@pytest.fixture(scope="session")
def install_release(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # the workers of pytest-xdist share its parent
        folder = folder.parent
    return lambda release: install(release, folder)
