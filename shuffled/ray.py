"""Write a Ray dataset as a dataset of `shuffled`, and read one back."""

from shuffled.base.extras import need_extra

need_extra("ray", "ray", "pandas", "pyarrow")

from shuffled.engines.ray import from_dataset, start_nodes, to_dataset

__all__ = ["from_dataset", "start_nodes", "to_dataset"]
