"""Which variables a function uses from outside, and which of their attributes."""

import collections
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shuffled.sources.preparing import modules

_OF_GLOBALS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_OF_CELLS = "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_STORES = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"

UNSET = "unset"


class Variable(NamedTuple):
    """This is a global or a closure's variable, or an attribute of one such as `args.length`."""

    name: str
    get: Callable[[], Any]


def stored_by(code: types.CodeType) -> set[str]:
    """Return the variables and the attributes to which some code assigns."""
    steps = (step for each in modules.with_inner(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname in _STORES}


def used_by(function: types.FunctionType) -> Iterator[Variable]:
    """Yield what a function uses. If it uses only some attributes of an object, yield those."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    uses = collections.defaultdict[tuple[str, bool], set[tuple[str, ...]]](set)
    for each in modules.with_inner(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            is_cell = step.opname in _OF_CELLS and step.argval in cells
            if is_cell or step.opname in _OF_GLOBALS:
                following = (steps[n] for n in range(at + 1, len(steps)))
                loads = itertools.takewhile(lambda step: step.opname in _ATTRIBUTES, following)
                uses[step.argval, is_cell].add(tuple(step.argval for step in loads))
    for name in cells:  # `super()` uses a cell without loading it.
        uses.setdefault((name, True), {()})
    for (name, is_cell), chains in sorted(uses.items()):
        root: Callable[[], Any] = functools.partial(function.__globals__.get, name, UNSET)
        root = functools.partial(in_cell, cells[name]) if is_cell else root
        for chain in sorted({_plain_part(root(), chain) for chain in chains}):
            yield Variable(".".join([name, *chain]), functools.partial(_follow, root, chain))


def in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def _plain_part(value: Any, chain: tuple[str, ...]) -> tuple[str, ...]:
    """Cut a chain of attributes before the first that runs code, which may use the whole object."""
    for count, name in enumerate(chain):
        if isinstance(value, type | types.ModuleType):
            return chain[:count]
        own = getattr(value, "__dict__", None)
        if not (
            type(own) is dict and name in own and inspect.getattr_static(value, name) is own[name]
        ):
            return chain[:count]
        value = own[name]
    return chain


def _follow(root: Callable[[], Any], chain: tuple[str, ...]) -> Any:
    return functools.reduce(lambda value, name: getattr(value, name, UNSET), chain, root())
