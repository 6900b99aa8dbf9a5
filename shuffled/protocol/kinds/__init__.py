"""The messages of each kind of data: its spec, and the requests that only it has."""
