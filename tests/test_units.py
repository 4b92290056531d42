import numpy as np
import pytest

from lesion import LesionError
from lesion.units import Head, parse_head, parse_heads


@pytest.mark.parametrize(
    "spelling", ["L9H10", "l9h10", " 9.10", "a9.h10", "9-10", "(9, 10)", (9, 10), [np.int64(9), 10]]
)
def test_every_spelling_of_a_head(spelling):
    assert str(parse_head(spelling)) == "L9H10"


def test_a_list_keeps_its_order_and_drops_repeats():
    assert parse_heads("9.10, (9, 1) L0H0,9-10,") == [Head(9, 10), Head(9, 1), Head(0, 0)]


@pytest.mark.parametrize("value", [[9.1], 9.1, (9, 9), "L9", "L9H9H9", "-1.2", [("9", "9")], "L3N120"])
def test_what_is_not_clearly_a_head_is_refused(value):
    with pytest.raises(LesionError, match="head"):
        parse_heads(value)
