"""Long runs: work that is saved as it finishes, and shared among processes."""
