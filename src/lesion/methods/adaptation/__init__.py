"""Test a dictionary on new text, and refit its decoder."""
