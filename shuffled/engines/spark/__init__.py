"""The adapter for Spark. Its public functions are in `adapter`."""
