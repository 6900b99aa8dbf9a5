"""The key hash and the random orders. Stored data depends on both, so neither may change."""
