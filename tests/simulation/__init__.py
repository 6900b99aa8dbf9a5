"""The real registry, nodes and clients on a simulated clock and network. See docs/testing.md."""
