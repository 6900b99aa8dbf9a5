"""The public interface, line by line in a fixture.

A program that is written against a release must work in every later one. So the fixture may gain
lines and optional arguments, but loses none: `python -m tests.test_surface` prints it anew.
"""

import ast
import dataclasses
import inspect
from pathlib import Path

import shuffled
from shuffled.cli import commands
from shuffled.client import blocking
from shuffled.client.weights import streaming
from shuffled.cluster import local
from shuffled.loader import loader

FIXTURE = Path(__file__).parent / "fixtures" / "surface.txt"
ADAPTERS = {"torch": "torch/**/*", "spark": "spark/adapter", "dask": "dask/adapter", "ray": "ray"}
RETURNED = {
    "Tensors": blocking.Tensors,
    "aio.Tensors": streaming.Tensors,
    "Epoch": blocking.Epoch,
    "aio.Epoch": loader.Epoch,
    "LocalNode": local.LocalNode,
}
PROTOCOLS = {"__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__getitems__"}


def is_public(name):
    return not name.startswith("_") or name in PROTOCOLS


def call(name, function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for member, value in inspect.getmembers(kind):
        if is_public(member) and inspect.isfunction(value):
            yield call(f"{name}.{member}", value)
        elif is_public(member) and isinstance(value, property):
            yield f"{name}.{member}"


def of_module(prefix, module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value):
            yield call(prefix + name, value)
        elif not inspect.isclass(value):
            yield prefix + name
        elif issubclass(value, Exception):
            bases = [base.__name__ for base in value.__mro__[1:] if is_public(base.__name__)]
            yield f"{name}: {', '.join(bases[: bases.index('Exception')]) or 'Exception'}"
        else:
            yield from members(prefix + name, value)


def of_adapter(adapter):
    """From its source, so that its engine need not be installed."""

    def written(name, function):
        for argument in ast.walk(function.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        arguments = ast.unparse(function.args).removeprefix("self").removeprefix(", ")
        return f"{adapter}.{name.removesuffix('.__init__')}({arguments})"

    def statements(modules):
        paths = sorted(Path(shuffled.__file__).parent.glob(f"{modules}.py"))
        return [node for path in paths for node in ast.parse(path.read_text()).body]

    [names] = (
        ast.literal_eval(node.value)
        for node in statements(adapter)
        if ast.unparse(node).startswith("__all__")
    )
    body = statements(f"engines/{ADAPTERS[adapter]}")
    for node in (node for node in body if getattr(node, "name", None) in names):
        if isinstance(node, ast.FunctionDef):
            yield written(node.name, node)
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef) and (
                is_public(method.name) or method.name == "__init__"
            ):
                yield written(f"{node.name}.{method.name}", method)


def surface():
    yield call("LocalCluster", shuffled.LocalCluster)
    yield from of_module("", shuffled)
    yield from of_module("aio.", shuffled.aio)
    for name, kind in RETURNED.items():
        yield from members(name, kind)
    for adapter in ADAPTERS:
        yield from of_adapter(adapter)
    below = {f"cache {name}": each for name, each in commands.commands["cache"].commands.items()}
    for name, command in {**commands.commands, **below}.items():
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        yield from (f"shuffled {name} {' '.join(each.opts)}" for each in shown)
        yield from (f"shuffled {name} {flag}" for each in shown for flag in each.secondary_opts)


def test_the_public_interface_is_the_one_in_the_fixture():
    assert sorted(surface()) == FIXTURE.read_text().splitlines()


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
