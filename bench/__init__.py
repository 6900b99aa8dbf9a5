"""Benchmarks. `make bench` runs them; docs/performance.md has the method and the figures."""
