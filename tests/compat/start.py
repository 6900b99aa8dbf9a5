"""`start.py FOLDER MODULE ARGUMENT...` is `python -m MODULE`, if `shuffled` comes from FOLDER.

The working directory and the editable install both offer the checkout. A process that took it for
an old release would pass the tests of this folder, and prove nothing.
"""

import runpy
import sys
from pathlib import Path

import shuffled

if __name__ == "__main__":
    folder, module = sys.argv.pop(1), sys.argv.pop(1)
    found = Path(shuffled.__file__).resolve().parents[1]
    if found != Path(folder).resolve():
        sys.exit(f"shuffled was imported from {found}, and not from {folder}")
    runpy.run_module(module, run_name="__main__", alter_sys=True)
