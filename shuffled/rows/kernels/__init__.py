"""The loops over rows that decide a shuffle's speed.

`portable` defines them in NumPy. `compiled` gives the same bytes several times as fast, and is
there if the install found a C compiler.
"""

from typing import TYPE_CHECKING

from shuffled.rows.kernels import portable

if TYPE_CHECKING:
    kernels = portable
else:
    try:
        from shuffled.rows.kernels import compiled as kernels
    except ImportError:
        kernels = portable

IS_COMPILED = kernels is not portable
