"""Plain text: reading it, and cutting it into windows of tokens."""
