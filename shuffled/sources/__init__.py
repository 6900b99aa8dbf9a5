"""Finding input files and reading them. Nothing here knows of clients or clusters.

`inputs.find` gives a format and the splits of its files, and the format reads each split. The
loaders cut the same files into shards, which `loading` reads.
"""
