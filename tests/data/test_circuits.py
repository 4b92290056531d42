import pandas as pd
import pytest

from lesion import LesionError
from lesion.methods.audit.claim import read_claim

PLAIN = {"L9H9": "", "L9H10": "", "L8MLP@end": ""}
ROLES = {"L9H9": "movers", "L9H10": "movers", "L7H3": "inhibitors"}


def read(source):
    return {str(unit): role for unit, role in read_claim(source).roles.items()}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.txt", "# from the paper\nL9H9, 9.10  # movers\n\nl8mlp@End\n", PLAIN),
        ("c.txt", "movers: (9, 9) (9, 10)\ninhibitors: a7.h3", ROLES),
        ("c.csv", "L9H9,L9H10\nL8MLP@end,\n", PLAIN),
        (
            "c.csv",
            "\ufeffMy circuit\r\nUnit;Role\r\nL9H9;movers\r\n9.10;movers\r\n;\r\nL7H3;inhibitors\r\n",
            ROLES,
        ),
        ("c.tsv", "class\tlayer\thead\nmovers\t9\t9\nmovers\t9\t10\ninhibitors\t7\t3\n", ROLES),
        ("c.csv", "layer,head,role\n9.0,9.0,movers\n9.0,10.0,movers\n7.0,3.0,inhibitors\n", ROLES),
        ("c.json", '[[9, 9], 9.10, "L8MLP@end"]', PLAIN),
        ("c.json", '{"circuit": {"movers": [[9, 9], [9, 10]], "inhibitors": "7.3"}}', ROLES),
        ("c.jsonl", '{"unit": "L9H9"}\n{"layer": 9, "head": 10}\n{"unit": "L8MLP@end"}\n', PLAIN),
    ],
)
def test_files(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, newline="")
    assert read(tmp_path / name) == read(str(tmp_path / name)) == expected


def test_python_objects():
    assert read(pd.DataFrame({"unit": list(ROLES), "role": list(ROLES.values())})) == ROLES
    assert read(iter([(9, 9), "9.10", "L8MLP@end"])) == PLAIN


def test_a_unit_at_several_places_is_one_member():
    assert read("L1H1@io,L1H1@-1,L2H2@io,L2H2") == {"L1H1@io+-1": "", "L2H2": ""}


def test_what_a_spreadsheet_may_have_rounded_gets_a_warning(tmp_path):
    (tmp_path / "c.csv").write_text("head\n9.9\n10.1\n")
    assert "10.10" in read_claim(tmp_path / "c.csv").warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", "L9H9\nL9X\n", "Line 2 of c.txt: 'L9X'"),
        ("c.txt", "# nothing\n", "no units in c.txt"),
        ("c.csv", "unit,role\nL9H9,a\n,b\n", "no unit at line 3"),
        ("c.csv", "layer,neuron\n3,12\n", "no unit at line 2"),
        ("c.csv", "layer,head\n9,9.0\n", "may mean L9H9 or L9H0"),
        ("c.csv", "layer,head\n9.5,3\n", "not a whole number"),
        ("c.json", '{"a": ["9.9"], "a": ["9.6"]}', "same key twice"),
        ("c.json", '{"a": ["9.9"', "not valid JSON"),
        ("c.json", '{"a": null}', "role 'a'"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LesionError, match=message):
        read(tmp_path / name)
