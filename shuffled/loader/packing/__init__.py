"""This package packs token sequences of any length into rows of one length.

`sequences.py` turns what the user gives into flat arrays. `layouts.py` decides where each sequence
goes, from the lengths alone. `rows.py` has `pack`, which copies each column to those places.
"""
