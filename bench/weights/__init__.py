"""Weights from two publishers to two readers, each on a host of its own."""
