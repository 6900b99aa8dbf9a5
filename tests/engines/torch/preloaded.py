"""Runs Python programs as forks of a server that has made their slow imports once.

The command that `python` gives stands in for the program. It hands the server its arguments,
variables, folder, namespaces and standard streams, and exits as the program does. It passes SIGTERM
on. If it or its parent is killed, the program and its children are killed too.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_NAMESPACES = [name for name in ("net", "uts", "mnt") if Path(f"/proc/self/ns/{name}").exists()]


@functools.cache
def _server(modules, variables):
    folder = tempfile.TemporaryDirectory()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder.name}/socket")
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, "serve", str(listener.fileno()), *modules],
            env=os.environ | dict(variables),
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    atexit.register(folder.cleanup)
    atexit.register(process.communicate, b"stop")
    return address


def python(modules, variables):
    """In place of `[sys.executable]`. The `variables` are those under which `modules` import."""
    address = _server(tuple(modules), tuple(variables.items()))
    return [sys.executable, "-I", "-S", __file__, "ask", address]


def _ask(address, *arguments):
    parent = os.getppid()
    descriptors = [0, 1, 2, *(os.open(f"/proc/self/ns/{n}", os.O_RDONLY) for n in _NAMESPACES)]
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], descriptors)
        server.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda *_: server.send(b"."))
        while not select.select([server], [], [], 0.5)[0]:
            if os.getppid() != parent:
                sys.exit(1)
        sys.exit(int(server.recv(16)))


def _accept(listener):
    """Returns in a fork, with its connection. The server itself ends with its parent's pipe."""
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.wait()
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()


def _watch(connection, program):
    while (ended := os.waitpid(program, os.WNOHANG))[0] == 0:
        if select.select([connection], [], [], 0.05)[0]:
            os.killpg(program, signal.SIGTERM if connection.recv(1) else signal.SIGKILL)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def _enter(streams, namespaces):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for name, descriptor in zip(_NAMESPACES, namespaces, strict=True):
        is_ours = os.path.samestat(os.fstat(descriptor), Path(f"/proc/self/ns/{name}").stat())
        if not is_ours and ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the {name} namespace")
    for descriptor in (*streams, *namespaces):
        os.close(descriptor)


def _skip_teardown():
    """Python takes a second to unload torch."""
    sys.stdout.flush()
    os._exit(0)


def _serve(listener, *modules):
    last = contextlib.ExitStack()
    atexit.register(last.close)  # runs after all that the imports and the program register
    for module in modules:
        importlib.import_module(module)
    connection = _accept(socket.socket(fileno=int(listener)))
    descriptors = socket.recv_fds(connection, 1, 3 + len(_NAMESPACES))[1]
    with connection.makefile() as request:
        arguments, variables, folder = json.loads(request.readline())
    if program := os.fork():
        _watch(connection, program)
    os.setsid()
    connection.close()
    _enter(descriptors[:3], descriptors[3:])
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    if is_module:
        sys.modules.pop(sys.argv[0], None)  # runpy would warn of it
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    last.callback(_skip_teardown)


if __name__ == "__main__":
    {"ask": _ask, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
