"""The error for an engine that is not installed."""

import importlib.util


def need_extra(extra: str, *packages: str, needed_by: str | None = None) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            user = needed_by or f"shuffled.{extra}"
            raise ModuleNotFoundError(
                f"{user} needs {package}: pip install 'shuffled[{extra}]'", name=package
            )
