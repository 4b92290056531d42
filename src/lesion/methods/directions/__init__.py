"""Directions and subspaces: find one, test whether the model uses it, and steer with it."""
