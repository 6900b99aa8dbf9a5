"""The compiled kernels. Without a C compiler the install goes on, and NumPy stands in for them."""

from setuptools import Extension, setup

kernels = Extension(
    "shuffled.rows.kernels.compiled",
    ["shuffled/rows/kernels/compiled.c"],
    extra_compile_args=["-O2"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
