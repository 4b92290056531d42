"""Figures and HTML, drawn from a result alone."""
