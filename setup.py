"""Builds the kernels in shuffled/rows/kernels, which are written in Cython's pure Python mode.

If the machine has no C compiler, the build asks pip for the package `ziglang`, which holds one.
"""

import ast
import copy
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

PACKAGE = "shuffled.rows.kernels"
FOLDER = Path(*PACKAGE.split("."))
HEADERS = Path(sysconfig.get_path("include"))
ZIG = "ziglang>=0.15,<0.18"

# One wheel serves all Pythons from 3.11 on, except the free-threaded ones, which lack that ABI.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

# The same source is built once for each of these, with these flags. `has_avx2` in machine.pxd must
# ask the processor for the same features.
BUILDS = {"_baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    BUILDS["_avx2"] = ["-mavx2", "-mbmi", "-mbmi2"]

DIRECTIVES = {
    "binding": False,  # Plain built-in functions are faster to create and to call.
    "cdivision": True,
    "freethreading_compatible": True,
    "infer_types": True,
    "language_level": 3,
}
MACROS = {
    # The loops rely on inlining to get a version of their own for each constant width.
    "CYTHON_INLINE": "inline __attribute__((always_inline, unused))",
    "NPY_NO_DEPRECATED_API": "NPY_1_7_API_VERSION",
}
if HAS_STABLE_ABI:
    MACROS["Py_LIMITED_API"] = "0x030B0000"


def has_headers():
    return (HEADERS / "Python.h").exists()


def has_compiler():
    """Tell whether the compiler that setuptools would use can make a shared library."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <stdio.h>\nint probe(void) { return EOF; }\n")
        command = [*compiler, "-shared", "-fPIC", "probe.c", "-o", "probe.so"]
        try:
            return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
        except OSError:
            return False


def copy_sources(name, folder, copied):
    """Copy a source file and those that it imports to `folder`, without those imports.

    Cython cannot inline a function from another module, so all the files are included in one.
    `copied` gets their names, each after those that it needs. All lines keep their numbers.
    """
    text = (FOLDER / f"{name}.py").read_text(encoding="utf-8")
    lines = text.splitlines()
    if name == "codes":  # Python imports this file too, so it cannot declare C's constants itself.
        constant = r"\1 = cython.declare(cython.const[cython.ulonglong], \2)"
        lines = ["import cython", *re.sub(r"(?m)^(\w+) = ([\d <]+)", constant, text).splitlines()]
    for node in ast.parse(text).body:
        package, _, other = (getattr(node, "module", None) or "").rpartition(".")
        if package == PACKAGE and other != "types":  # That file stays plain Python.
            for number in range(node.lineno - 1, node.end_lineno):
                lines[number] = ""
            if other not in copied:
                copy_sources(other, folder, copied)
    (folder / f"{name}.py").write_text("\n".join(lines) + "\n", encoding="utf-8")
    copied.append(name)


class BuildKernels(build_ext):
    """This command translates the kernels to C and compiles them, all builds at the same time."""

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or len(BUILDS)

    def run(self):
        if sys.byteorder != "little":
            raise PlatformError("shuffled runs only on little-endian processors")
        if not has_headers():
            version = sysconfig.get_python_version()
            raise PlatformError(
                f"building shuffled needs Python's headers, but {HEADERS} has no Python.h. "
                f"Install them: the package is python{version}-dev on Debian and Ubuntu, and "
                f"python{version}-devel on Fedora and Red Hat. Or install a wheel of shuffled."
            )
        super().run()

    def build_extensions(self):
        if not has_compiler():
            self.use_zig()
        super().build_extensions()

    def use_zig(self):
        if not importlib.util.find_spec("ziglang"):
            raise PlatformError(
                f"building shuffled needs a C compiler. Install one, or run `pip install '{ZIG}'`. "
                "Without --no-build-isolation, pip does that by itself."
            )
        # With a named target, Zig uses its own C headers, and does not tune for this processor.
        processor = platform.machine().replace("arm64", "aarch64")
        if sys.platform == "darwin":
            target, linking = f"{processor}-macos", ["-undefined", "dynamic_lookup"]
        else:
            library = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
            target, linking = f"{processor}-linux-{library}", []
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", target]
        # Without these, its LLVM makes some loops twice as slow. It turns a search without branches
        # into one with branches, and it runs out of registers in loops that it has inlined.
        tuning = ["-mllvm", "-x86-cmov-converter=false", "-finline-hint-functions"]
        tuning += ["-fomit-frame-pointer", "-DNDEBUG"]
        # Python's own flags are left out, as they are for the compiler that built Python. Debian
        # keeps a part of Python's headers beside their folder.
        self.compiler.set_executables(
            compiler_so=[*zig, *tuning, "-fPIC", "-idirafter", str(HEADERS.parent)],
            linker_so=[*zig, "-shared", *linking],
        )
        os.environ["ZIG_GLOBAL_CACHE_DIR"] = str(Path(self.build_temp, "zig").resolve())

    def build_extension(self, extension):
        import numpy as np  # Pip has installed it only by the time of the build.

        name = extension.name.rpartition(".")[2]
        folder = Path(self.build_temp, name)
        folder.mkdir(parents=True, exist_ok=True)
        copy_sources("interface", folder, copied := [])
        source = folder / f"{name}.pyx"
        source.write_text("".join(f'include "{each}.py"\n' for each in copied))
        options = [f"--directive={key}={value}" for key, value in DIRECTIVES.items()]
        options += ["--include-dir=.", f"--module-name={extension.name}"]
        self.spawn([sys.executable, "-m", "cython", *options, str(source)])

        translated = copy.copy(extension)
        translated.sources = [str(source.with_suffix(".c"))]
        translated.include_dirs = [np.get_include()]
        super().build_extension(translated)


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"{PACKAGE}.{name}",
            sources=[],  # `BuildKernels` makes them.
            define_macros=list(MACROS.items()),
            extra_compile_args=["-O3", "-g0", *flags],  # Loops are vectorized only at -O3.
            py_limited_api=HAS_STABLE_ABI,
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
    # Setuptools tells pip to add these to the build's environment.
    setup_requires=[ZIG] if has_headers() and not has_compiler() else [],
)
