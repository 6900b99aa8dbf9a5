"""Datasets: rows that are written or loaded as shards, and read in any order."""
