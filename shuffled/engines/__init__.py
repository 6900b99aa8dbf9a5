"""What `shuffled.spark`, `shuffled.dask` and `shuffled.ray` are made of.

It is private, and uses nothing of the client but its public calls.
"""
