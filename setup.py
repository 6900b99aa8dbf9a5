"""The compiled kernels. Without a C compiler the install goes on, and NumPy stands in for them."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

# They are written for a little-endian machine and the stable ABI, which free-threaded Pythons lack.
CAN_BUILD = sys.byteorder == "little" and not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "shuffled.rows.kernels.compiled",
    ["shuffled/rows/kernels/compiled.c"],
    depends=sorted(map(str, Path("shuffled/rows/kernels").glob("*.h"))),
    extra_compile_args=["-O3"],  # under which the checksums use vector instructions
    py_limited_api=True,
    optional=True,
)
if CAN_BUILD:
    setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
