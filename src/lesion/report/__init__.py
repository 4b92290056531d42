"""Figures and HTML, drawn from a result alone."""

from lesion.report.page import figures, render

__all__ = ["figures", "render"]
