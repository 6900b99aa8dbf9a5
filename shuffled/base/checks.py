"""Checks of users' arguments. Each returns the value, or raises an error that names it."""

import math
import operator
import os
from typing import Any

FilePath = str | os.PathLike[str]


MAX_NAME_CHARS = 1024


def _integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def check_int(value: Any, what: str, least: int, most: int) -> int:
    number = value if type(value) is int else _integer(value, what)
    if not least <= number <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {number}")
    return number


def check_id(value: Any, what: str, count: int) -> int:
    number = _integer(value, what)
    if not 0 <= number < count:
        allowed = f"it must be from 0 to {count - 1}" if count else "there are none"
        raise IndexError(f"{what} {number} is out of range: {allowed}")
    return number


def check_seconds(value: Any, what: str) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of seconds, not {type(value).__name__}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{what} must be zero or more seconds, not {value}")
    return float(value)


def check_name(value: Any, what: str, least: int = 1) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, not {type(value).__name__}")
    if not least <= len(value) <= MAX_NAME_CHARS:
        raise ValueError(
            f"{what} must have {least} to {MAX_NAME_CHARS} characters, not {len(value)}"
        )
    return value


def check_seed(value: Any) -> int | None:
    return None if value is None else check_int(value, "seed", 0, 2**64 - 1)


class Unstated(int):
    """This integer marks a default, so that it differs from the same number given on purpose."""
