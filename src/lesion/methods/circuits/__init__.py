"""Find a circuit of edges."""
