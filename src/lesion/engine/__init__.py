"""Runs a model under edits. It knows a model's insides, and no method."""
