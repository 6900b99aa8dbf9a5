"""Moving outputs to and from nodes, with retries."""
