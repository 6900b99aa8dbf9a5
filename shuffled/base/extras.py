"""Optional dependencies, and the error that says how to install one."""

import importlib.util


def need_extra(extra: str, *packages: str, needed_by: str | None = None) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            user = needed_by or f"shuffled.{extra}"
            raise ModuleNotFoundError(
                f"{user} needs {package}: pip install 'shuffled[{extra}]'", name=package
            )


def need_arrow(purpose: str) -> None:
    need_extra("arrow", "pyarrow", needed_by=purpose)
