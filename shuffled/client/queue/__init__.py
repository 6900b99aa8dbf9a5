"""A queue of items, whose readers acknowledge them with their checkpoints."""
