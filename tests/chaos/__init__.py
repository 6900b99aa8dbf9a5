"""Real processes under continuous shuffles and random faults. See docs/testing.md."""
