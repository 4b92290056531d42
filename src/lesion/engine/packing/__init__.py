"""A batch of prompts as one row of tokens, and attention over that row."""
