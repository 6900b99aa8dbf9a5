"""Conversion from and to the arrays of NumPy, torch and Arrow."""
