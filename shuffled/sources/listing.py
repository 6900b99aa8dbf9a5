"""From paths, folders, globs and URLs to the files that are data, in a fixed order."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shuffled.sources import storage, urls, workers
from shuffled.sources.selection import names, train_test, writers
from shuffled.sources.selection.places import Place, Places
from shuffled.sources.storage import File, Options
from shuffled.sources.stores.store import Entry

_MOST_NAMES_SHOWN = 8


class ListedFile(NamedTuple):
    """This is a file that one of the user's inputs has led to."""

    file: File
    address: str  # This is its absolute path or its URL, without `..` and without secrets.


class Listing(NamedTuple):
    """These are the data files of some inputs."""

    files: list[ListedFile]
    note: str  # This line tells the user what was left out. It is empty if nothing was.


class _Input(NamedTuple):
    """This is what one input has led to."""

    place: Place
    data: list[Entry]
    describing: list[Entry]
    is_named: bool  # The input is a file, and not a folder or a glob.


def list_files(arguments: Sequence[str], options: Options | None = None) -> Listing:
    """List the data files in the order of the inputs, and by name within a folder or a glob.

    A file counts as often as it is named, and otherwise once, however many inputs reach it.
    """
    places = Places(options)
    opened = [places.open(storage.without_file_scheme(argument)) for argument in arguments]
    tasks = [functools.partial(_read_input, place, len(opened) == 1) for place in opened]
    if len(tasks) > 1 and any(storage.is_url(place.argument) for place in opened):
        with workers.pool(storage.REQUESTS_AT_ONCE) as pool:
            inputs = list(workers.results(pool, tasks))
    else:
        inputs = [task() for task in tasks]
    if not any(each.data for each in inputs):  # Then there is nothing that they could describe.
        inputs = [each._replace(data=each.describing, describing=[]) for each in inputs]
    if not (files := list(_once(inputs))):
        raise FileNotFoundError(f"the inputs have no files; {_note(inputs) or 'none was given'}")
    return Listing(files, _note(inputs))


def shared_depth(paths: Sequence[list[str]]) -> int:
    """Count the leading parts that these paths have in common."""
    levels = (len(set(level)) == 1 for level in zip(*paths, strict=False))
    return sum(itertools.takewhile(bool, levels))


def _read_input(place: Place, is_alone: bool) -> _Input:
    found = place.walk()
    is_named = len(found) == 1 and found[0].path == place.path
    # Several named files may come from a shell's glob.
    is_exempt = is_named and (is_alone or storage.is_url(place.path))
    files = found if is_exempt else writers.committed(place, found)
    if not found:
        problem = "has no files" if place.exists else "is no file or folder, and matches none"
        skipped = [storage.shown(place.name(path)) for path in sorted(place.skipped)]
        hint = f"; {_left_out(skipped)}" if skipped else ""
        raise FileNotFoundError(f"{storage.shown(place.argument)} {problem}{hint}")
    if is_named:
        return _Input(place, files, [], is_named)
    folders: dict[str, list[str]] = {}
    for file in files:
        name = file.path.rpartition("/")[2]
        folders.setdefault(file.path.removesuffix(name), []).append(name)
    describing = {each + name for each in folders for name in names.describing(folders[each])}
    data = [file for file in files if file.path not in describing]
    train_test.refuse_several(place, [file.path for file in data])
    return _Input(place, data, [file for file in files if file.path in describing], is_named)


def _identity(place: Place, path: str) -> tuple[str, str]:
    """Know a file by its folder and its own name, so that links to one target stay apart."""
    folder, slash, name = path.rpartition("/")
    return place.identity(folder + slash), name


def _once(inputs: list[_Input]) -> Iterator[ListedFile]:
    """Yield the data files, without those that an earlier folder or glob has brought."""
    if len(inputs) == 1:
        yield from _listed(inputs[0].place, inputs[0].data)
        return
    was_named: dict[tuple[str, str], bool] = {}
    for place, data, _, is_named in inputs:
        identities = [_identity(place, file.path) for file in data]
        pairs = zip(data, identities, strict=True)
        new = [file for file, key in pairs if key not in was_named or (is_named and was_named[key])]
        yield from _listed(place, new)
        was_named.update({key: is_named or was_named.get(key, False) for key in identities})


def _listed(place: Place, files: list[Entry]) -> Iterator[ListedFile]:
    spelled, options = place.path.split("/"), place.places.options
    is_web = urls.is_web(place.path)

    @functools.cache
    def prefixes(folder: str) -> tuple[str, str]:
        """Return a folder's path below the input and its absolute one. Both end in a slash."""
        parts = folder.split("/")[:-1]
        below = "".join(f"{part}/" for part in parts[shared_depth([spelled, parts]) :])
        return below, place.absolute(f"{folder}-")[:-1]

    for path, size_bytes, version, _, _, copy in files:
        if is_web:
            address = storage.shown(place.argument)
            below = storage.shown(path).rpartition("/")[2]
        else:
            folder, slash, name = path.rpartition("/")
            below, absolute = prefixes(folder + slash)
            below, address = below + name, storage.shown(place.name(absolute + name))
        file = File(place.name(path), size_bytes, below, (), options, version, copy)
        yield ListedFile(file, address)


def _note(inputs: list[_Input]) -> str:
    skipped = [(each.place, file.path) for each in inputs for file in each.describing]
    skipped += [(each.place, path) for each in inputs for path in sorted(each.place.skipped)]
    named = {_identity(e.place, f.path) for e in inputs if e.is_named for f in e.data}
    shown = (
        storage.shown(place.name(path))
        for place, path in skipped
        if not names.is_routine(path.rpartition("/")[2]) and _identity(place, path) not in named
    )
    return _left_out(found) if (found := list(dict.fromkeys(shown))) else ""


def _left_out(shown: list[str]) -> str:
    more = len(shown) - _MOST_NAMES_SHOWN
    some = ", ".join(shown[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
    return f"left out what is not data (to read any of it, name it as an input): {some}"
