"""The rules of each kind of data. No I/O."""
