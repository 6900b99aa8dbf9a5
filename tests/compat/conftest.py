import contextlib

import pytest

from tests.compat.releases import CHECKOUT, Version, install
from tests.compat.support import Program, User


@pytest.fixture(scope="session")
def install_release(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # the workers of pytest-xdist share its parent
        folder = folder.parent
    return lambda release: install(release, folder)


@pytest.fixture(scope="session")
def versions(install_release):
    return {"old": install_release("0.1.0"), "new": Version(CHECKOUT)}


@pytest.fixture(scope="session")
def running_programs(versions, tmp_path_factory):
    folder, programs = tmp_path_factory.mktemp("clients"), {}
    with contextlib.ExitStack() as stack:
        for age, version in versions.items():
            programs[age] = Program(age, version, folder / f"{age}.log")
            stack.callback(programs[age].kill)
        yield programs


@pytest.fixture
def programs(running_programs):
    """The client program of each version. Neither may log a traceback during the test."""
    for program in running_programs.values():
        program.replace_if_stuck()
        program.log.write_text("")
    yield running_programs
    for program in running_programs.values():
        assert "Traceback" not in (log := program.log.read_text()), log


@pytest.fixture
def connect(programs, stack, namespace):
    def connect(age, registry, **options):
        user = User(programs[age], registry, namespace=namespace, **options)
        stack.callback(user.close)
        return user

    return connect


@pytest.fixture
def launch(versions, daemons):
    return lambda age, *arguments: daemons.launch(*arguments, command=versions[age].command())


@pytest.fixture
def start(launch):
    return lambda age, *arguments: launch(age, *arguments).wait_until_ready()
