"""Every message and frame, and the handshake. No I/O."""
