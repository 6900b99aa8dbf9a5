"""Turns off a safeguard, to show that the harnesses notice. Run, it is `shuffled` without it."""

import os

from shuffled.cli import main
from shuffled.server.blocks import BlockService
from shuffled.wire.frames import Kind, Prefix

VARIABLE = "SABOTAGE"
SAFEGUARDS = ("incarnation", "checksum")


def turn_off(safeguard):
    if safeguard == "incarnation":
        BlockService._check_incarnation = lambda self, request: None
    elif safeguard == "checksum":  # of data only, so that what is caught is a wrong row
        verify = Prefix.verify
        Prefix.verify = lambda self, data: self.kind == Kind.MESSAGE and verify(self, data)


if __name__ == "__main__":
    turn_off(os.environ[VARIABLE])
    main()
