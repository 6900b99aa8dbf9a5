"""Coverage-guided fuzzing of all that decodes bytes from a peer. See docs/testing.md."""
