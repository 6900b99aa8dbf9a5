"""Writes the generated parts of `shuffled/client/blocking.py` from the asyncio client's source.

With `--check` it changes nothing, and fails if that file is out of date.
"""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from shuffled.client import blocking as generated

TARGET = Path(generated.__file__)
WRAPPED = (
    "Client",
    "Dataset",
    "Epoch",
    "Loader",
    "Mixture",
    "Shuffle",
    "Stream",
    "Tensors",
    "Weights",
)
WRAPPED += ("Queue", "QueueLoader")
# A value for a queue is encoded on the caller's thread, which spares two changes of thread.
PASSED_AS = {"mix.sources": "_unwrapped(sources)", "Queue.put.value": "encode(value, key)"}
# These have an early part, which `shuffled/base/early.py` explains.
EARLY = {
    "Client.get",
    "Client.latest",
    "Client.put",
    "Dataset.take",
    "Dataset.write",
    "Shuffle.write",
    "Shuffle.write_blocks",
}
STRETCH = re.compile(r"^( *)(# Generated from (\w+)\.(\w+)\.\n).*?(?= *# End of gen)", re.S | re.M)


def definition(thing):
    return ast.parse(inspect.getsource(thing)).body[0]


def docstring(node):
    text = ast.get_docstring(node)
    return f'"""{text}\n"""\n' if "\n" in text else f'"""{text}"""\n'


def blocking(function, owner, prefix=""):
    """The source of a `def` that calls `function`, which is an attribute of `owner`."""
    given = function.args
    names = [each.arg for each in given.args if each.arg != "self"]
    arguments = [PASSED_AS.get(f"{prefix}{function.name}.{name}", name) for name in names]
    arguments += [f"{each.arg}={each.arg}" for each in given.kwonlyargs]
    arguments += [f"**{given.kwarg.arg}"] if given.kwarg else []
    is_property = bool(function.decorator_list)
    call = f"{owner}.{function.name}" + ("" if is_property else f"({', '.join(arguments)})")
    returns = ast.unparse(function.returns).strip("'")
    if isinstance(function, ast.AsyncFunctionDef):
        option = ", begins_early=True" if f"{prefix}{function.name}" in EARLY else ""
        call = f"event_loop.run({call}{option})"
    elif returns.startswith("AsyncGenerator"):
        call, returns = f"event_loop.iterate({call})", returns.removeprefix("Async")
    if (kind := returns.partition("[")[0]) in WRAPPED:
        call = f"{kind}({call})"
    body = docstring(function) + ("" if returns == "None" else "return ") + call
    header = f"def {function.name}({ast.unparse(given)}) -> {returns}:"
    return "@property\n" * is_property + f"{header}\n{textwrap.indent(body, '    ')}\n"


def members(kind):
    yield docstring(definition(kind))
    for base in kind.__mro__:
        for node in definition(base).body if base.__module__.startswith("shuffled.") else ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name[0] != "_":
                yield blocking(node, "self._aio", f"{kind.__name__}.")


def stretch(match):
    indent, marker, module, name = match.groups()
    source = getattr(getattr(generated, module), name)
    parts = members(source) if inspect.isclass(source) else [blocking(definition(source), module)]
    return textwrap.indent(marker + "\n".join(parts) + "\n", indent)


def main():
    current = TARGET.read_text()
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    fresh = subprocess.check_output(command, input=STRETCH.sub(stretch, current), text=True)
    if "--check" not in sys.argv:
        TARGET.write_text(fresh)
    elif fresh != current:
        sys.exit(f"{TARGET} is out of date: run `make generate`")


if __name__ == "__main__":
    main()
