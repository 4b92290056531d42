"""Edge patching: each head's query, key and value, and each MLP, reads a residual stream of its own."""
