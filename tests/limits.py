"""Other values for the package's constants, so that a small test reaches a limit."""

import contextlib
import importlib
import sys
from unittest import mock

from shuffled.cli import commands

_IMPORTED_LATE = (
    "shuffled.aio",
    "shuffled.cluster.local",
    "shuffled.rows.schemas.arrow",
    "shuffled.server.web.app",
    "shuffled.sources.loading.shard_types",
)


@contextlib.contextmanager
def limits(**values):
    """A constant changes in every module that has imported it."""
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    dict(commands.commands)  # This imports each command.
    modules = [module for name, module in sys.modules.items() if name.startswith("shuffled.")]
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            users = [module for module in modules if name in vars(module)]
            assert users, f"no module has a constant {name}"
            for module in users:
                stack.enter_context(mock.patch.object(module, name, value))
        yield


def command_with(**values):
    """The `shuffled` command, with other constants."""
    imports = "from shuffled.cli import main; from tests.limits import limits"
    return [sys.executable, "-c", f"{imports}\nwith limits(**{values}): main()"]
