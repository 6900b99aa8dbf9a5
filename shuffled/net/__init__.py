"""Connections: TCP streams, TLS, compression and flow control."""
