"""The protocol: frames, messages and handshake without I/O, and the connection that drives them."""
