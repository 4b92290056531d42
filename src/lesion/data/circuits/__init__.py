"""Circuits, as users and other tools write them."""
