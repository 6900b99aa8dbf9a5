"""What all kinds of data share: the session, handles, and the paths of a write and a read."""
