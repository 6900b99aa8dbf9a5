"""Finding and reading files, and in `job` the file shuffle.

`inputs.find` gives a format and the splits of its files, and the format reads each split. Only
`job` knows of clients and clusters.
"""
