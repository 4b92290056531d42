"""The analyses. Each composes edits, has the engine run them, and returns a result."""
