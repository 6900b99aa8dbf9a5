"""Ctrl-C at each point of a block in turn, as a real signal hits the harmful ones too seldom."""

import contextlib
import faulthandler
import itertools
import sys


def interrupts():
    """Contexts that each raise `KeyboardInterrupt` one call later, until one ends without.

    A process that hangs afterwards is ended, with its stacks.
    """
    struck = []

    @contextlib.contextmanager
    def after(calls):
        def strike(frame, event, function):
            if event == "c_return" and not _enters_with(frame, function) and next(count) == calls:
                struck.append(calls)
                raise KeyboardInterrupt

        count = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(strike)
            try:
                yield
            finally:
                count = itertools.repeat(-1)
                sys.setprofile(None)

    sys.unraisablehook = lambda _: None  # Python would print a Ctrl-C that strikes a finaliser
    faulthandler.dump_traceback_later(60, exit=True)
    for calls in itertools.count():
        yield after(calls)
        if calls not in struck:
            return


def _enters_with(frame, function):
    """No program can guard the step between the lock of a `with` statement and its block."""
    return function.__name__ == "__enter__" != frame.f_code.co_name
