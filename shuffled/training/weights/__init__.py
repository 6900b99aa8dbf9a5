"""Weights as the shards of named tensors. No I/O."""
