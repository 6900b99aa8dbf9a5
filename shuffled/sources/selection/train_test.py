"""Refuses an input that holds more than one of the splits train, validation and test."""

import glob
import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence

from shuffled.sources import storage
from shuffled.sources.selection import globs, names
from shuffled.sources.selection.places import Place

# These are Hugging Face's words.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_ONLY_NUMBERS = re.compile(r"[-_. \d]*(\.[a-z]\w*)*")
_SHARD = re.compile(r"[-_.]\d{5}-of-\d{5}")
_FEW = 0.1  # If a smaller share of the files has such names, they are words like any other.
_MOST_INPUTS_SHOWN = 8

# For each file that belongs to a split, this has the depth at which its path says so.
_Members = dict[str, int]


def refuse_several(place: Place, paths: Sequence[str]) -> None:
    """Check the data files of one input. Only what lies below the input's own folder counts."""
    root = globs.root_of(place.path) if place.is_glob else place.path
    top = len(root.split("/")) if root not in ("", ".") else 0
    families: dict[str, dict[str, _Members]] = defaultdict(lambda: defaultdict(dict))
    start = len(root) if top else 0
    for path in paths:
        if _WORD.search(path[start:].lower()):
            for family, (word, depth) in _words(path.split("/"), top).items():
                families[family][word][path] = depth
    # Bare names, such as `test.txt`, go with each family that has a word which they lack.
    bare = families.pop("", {})
    for family in [*sorted(families), ""]:
        own = families.get(family, {})
        if family and len(own) == 1 and own.keys() <= bare.keys():
            continue
        words = {word: dict(members) for word, members in bare.items()}
        for word, members in own.items():
            words.setdefault(word, {}).update(members)
        splits: dict[str, _Members] = {}
        for word in filter(words.__contains__, _SPLITS):
            splits.setdefault(_SPLITS[word], {}).update(words[word])
        members = {path: depth for each in splits.values() for path, depth in each.items()}
        # Without training data, `dev` and `test` beside others such as `prod` are no splits.
        is_whole = len(members) == len(paths) or {"validation", "test"} <= words.keys()
        if len(splits) < 2 or not ("train" in splits or is_whole):
            continue
        is_plain = (not family or len(bare) > 1) and any(
            _SHARD.search(path) or depth == top < path.count("/") for path, depth in members.items()
        )
        if is_plain or len(members) >= _FEW * len(paths):
            raise ValueError(_message(place, splits, [p for p in paths if p not in members]))


def _words(parts: list[str], top: int) -> dict[str, tuple[str, int]]:
    """Find the outermost word for a split in each family of names, with its depth in the path.

    Names are of one family if they differ only in that word and in numbers. So `train_images` and
    `test_images` are splits, while `train_station` and `test_tube` are not.
    """
    found: dict[str, tuple[str, int]] = {}
    for depth in range(top, len(parts)):
        name = parts[depth].lower()
        if "=" in name and depth < len(parts) - 1:  # A Hive key stays with its rows as a column.
            continue
        for match in _WORD.finditer(name):
            before, after = name[: match.start()], name[match.end() :]
            is_bare = _SHARD.match(after) or (not before and _ONLY_NUMBERS.fullmatch(after))
            family = "" if is_bare else re.sub(r"[-_. \d]+", "", f"{before}*{after}")
            found.setdefault(family, (match[0], depth))
    return found


def _message(place: Place, splits: dict[str, _Members], others: list[str]) -> str:
    def listed(paths: list[str]) -> str:
        shown = [storage.shown(place.name(path)) for path in paths[:_MOST_INPUTS_SHOWN]]
        more = f" and {len(paths) - len(shown)} more" if len(paths) > len(shown) else ""
        return " ".join(map(shlex.quote, shown)) + more

    ways = "; ".join(f"for {name}, pass {listed(_inputs(place, splits[name]))}" for name in splits)
    rest = f" These files belong to none of them: {listed(others)}" if others else ""
    return (
        f"{storage.shown(place.argument)} holds the splits {' and '.join(splits)}, which would be "
        f"mixed: {ways} (to read several, name each as an input).{rest}"
    )


def _inputs(place: Place, members: _Members) -> list[str]:
    """Return few inputs that give exactly these files: one glob, one for each folder, or names."""
    groupings: list[Callable[[str], object]] = [
        lambda path: (members[path], place.is_glob and path.count("/")),
        lambda path: "/".join(path.split("/")[: members[path]]),
    ]
    for grouping in groupings:
        groups: dict[object, list[list[str]]] = defaultdict(list)
        for path, depth in members.items():
            groups[grouping(path)].append(path.split("/")[: None if place.is_glob else depth + 1])
        inputs = [_glob_of(group) for group in groups.values()]
        found = [f.path for each in inputs for f in place.places.open(place.name(each)).walk()]
        if set(members) <= set(found) and all(p in members or _describes(p) for p in found):
            return inputs
    folders = ("/".join(path.split("/")[: depth + 1]) for path, depth in members.items())
    return list(members if place.is_glob else dict.fromkeys(folders))


def _describes(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name in names.describing([name, "state.json"])


def _glob_of(paths: list[list[str]]) -> str:
    if all(path == paths[0] for path in paths):
        return "/".join(paths[0])
    return "/".join(_glob_of_names(sorted(set(level))) for level in zip(*paths, strict=False))


def _glob_of_names(found: list[str]) -> str:
    """Return a glob such as `train-*.parquet`, which keeps what these names have in common."""
    if len(found) == 1:
        return glob.escape(found[0])
    start = _shared_start(found).rstrip("0123456789")
    end = _shared_start([name[len(start) :][::-1] for name in found])[::-1]
    return f"{glob.escape(start)}*{glob.escape(re.sub(r'^(-of-|[0-9])+', '', end))}"


def _shared_start(texts: list[str]) -> str:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in columns)
