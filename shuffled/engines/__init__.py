"""The adapters for torch, Spark, Dask and Ray, which `shuffled.torch` and the others export."""
