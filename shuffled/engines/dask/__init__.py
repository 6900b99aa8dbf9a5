"""The adapter for Dask. Its public functions are in `adapter`."""
