"""The registry: which nodes live and which of them holds what. It holds no data."""
