"""This package runs the user's `prepare`, and tells one version of it from another.

`Prepare` (`prepare.py`) is what the rest of the library sees. It knows the function by all that
the function reaches (`reach.py`), by the files that it reads, and by its result for a few rows.
`calls.py` makes one call, in whichever process. That is usually a worker (`worker.py`) of a
client's pool (`pool.py`), to which the function travels as a pickle (`shipping.py`).
"""
