"""A node's store: its copies, and the tiers of memory and disk that hold their segments."""
