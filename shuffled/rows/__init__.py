"""Rows as bytes and back. No I/O."""
