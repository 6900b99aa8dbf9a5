"""The benchmark between containers. docs/compose-benchmark.md has the method and the figures."""
