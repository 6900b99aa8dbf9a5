"""Weights: versions of a model's state, which ranks publish and readers load."""
