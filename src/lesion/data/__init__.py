"""Prompts: reading them, the built-in tasks, and turning them into token ids."""
