"""The values of CSV and JSON Lines, which have no types of their own.

A column of a batch is `Cells`. `Seen` sums up what cells hold, and says which type that needs. The
two decide what a value means, for the file command and for the loaders alike. Only `arrays` needs
pyarrow.
"""
