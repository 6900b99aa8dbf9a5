"""Shuffle Dask DataFrames, write them as datasets, and read datasets as them."""

from shuffled.base.extras import need_extra

need_extra("dask", "dask", "distributed", "pandas", "pyarrow")

from shuffled.engines.dask.versions import warn_if_untested

warn_if_untested()  # first, as the next import is what another release is most likely to break

from shuffled.engines.dask.adapter import from_dataset, shuffle, start_nodes, to_dataset

__all__ = ["from_dataset", "shuffle", "start_nodes", "to_dataset"]
