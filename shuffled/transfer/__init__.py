"""Moving outputs to and from nodes: routes, uploads, downloads and retries."""
