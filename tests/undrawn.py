"""For tests that save a result, or read its report's words, but never look at a picture."""

from unittest import mock

undrawn = mock.patch("matplotlib.figure.Figure.savefig", mock.Mock())
"""A decorator. The figures are still made, but not turned into images, which is most of a report's cost."""
