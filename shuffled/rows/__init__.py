"""Data as bytes and back: schemas, the row layout, key hash, permutation, outputs. No I/O."""
