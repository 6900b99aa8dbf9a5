"""Write a PySpark DataFrame as a dataset, and read a dataset as one."""

from shuffled.base.extras import need_extra

need_extra("spark", "pyspark", "pandas", "psutil", "pyarrow")

from shuffled.engines.spark.adapter import from_dataset, start_nodes, to_dataset

__all__ = ["from_dataset", "start_nodes", "to_dataset"]
