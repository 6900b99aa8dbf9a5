"""Phrases that many messages share."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def list_ids(noun: str, ids: Iterable[object], most: int = 12) -> str:
    """Name ids in a message, as in "map 3" or "maps 0, 1, 2 and 40 more"."""
    ids = list(ids)
    shown = ", ".join(map(str, ids[:most]))
    more = f" and {len(ids) - most} more" if len(ids) > most else ""
    return f"{noun}{'' if len(ids) == 1 else 's'} {shown}{more}"
