import numpy as np
import pytest

from lesion import LesionError
from lesion.units import parse_head, parse_units


@pytest.mark.parametrize(
    "spelling", ["L9H10", "l9h10", " 9.10", "a9.h10", "9-10", "(9, 10)", (9, 10), [np.int64(9), 10]]
)
def test_every_spelling_of_a_head(spelling):
    assert str(parse_head(spelling)) == "L9H10"


def test_a_list_keeps_its_order_and_drops_repeats():
    assert [str(unit) for unit in parse_units("9.10, (9, 1) L3mlp,9-10,L3N120")] == [
        "L9H10",
        "L9H1",
        "L3MLP",
        "L3N120",
    ]
    assert parse_units([[np.int64(9), 10]]) == parse_units("L9H10")


@pytest.mark.parametrize(
    "value", [[9.1], 9.1, (9, 9), "L9", "L9H9H9", "-1.2", [("9", "9")], "L9H9.q", "3.neurons", "L9H9@-1"]
)
def test_what_is_not_clearly_a_unit_is_refused(value):
    with pytest.raises(LesionError, match="head"):
        parse_units(value)
