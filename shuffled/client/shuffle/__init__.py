"""Shuffles: rows that are written as maps and read as partitions."""
