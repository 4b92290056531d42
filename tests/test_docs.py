"""The generated pages are current, and the checker of code blocks notices a wrong one."""

import re
import subprocess

import pytest

from tools import examples, notebook, reference

GUIDES = [examples.ROOT / "README.md", *sorted(examples.ROOT.glob("docs/*.md"))]
PAGE = """Some words.

```python
total = 1 + 1
```

```python
print(f"{total:.2f} in all")
```

```text
%s in all
```

<!-- not run: it would fail -->
```sh
false
```

```sh
ls examples/prompts.csv
```

```text
examples/prompts.csv
```
"""


def test_the_reference_and_the_notebook_are_current():
    written = {path.name: path.read_text(encoding="utf-8") for path in reference.FOLDER.iterdir()}
    assert written == reference.pages(), "Run `make reference`."
    assert notebook.PAGE.with_suffix(".ipynb").read_text(encoding="utf-8") == notebook.notebook()


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_no_code_block_escapes_the_checker_and_no_output_is_empty(page):
    text = page.read_text(encoding="utf-8")
    assert "```" not in examples.BLOCK.sub("", text)
    assert "" not in [block["output"] for block in examples.BLOCK.finditer(text)]


def test_every_picture_is_shown():
    text = " ".join(page.read_text(encoding="utf-8") for page in GUIDES)
    shown = set(re.findall(r"pictures/([\w.-]+)", text))
    assert shown == {path.name for path in (examples.ROOT / "docs" / "pictures").iterdir()}


@pytest.mark.parametrize(
    ("shown", "agrees"), [("2.00", True), ("2.01", True), ("2.02", False), ("two", False)]
)
def test_an_output_must_match_up_to_its_last_digit(shown, agrees, tmp_path):
    (tmp_path / "page.md").write_text(PAGE % shown)
    done = examples.run(tmp_path / "page.md", tmp_path / "run")
    assert [ran.agrees for ran in done] == [True, agrees, True]
    assert examples.updated(PAGE % shown, done) == PAGE % "2.00"


def test_names_and_counts_must_match_exactly():
    assert not examples.alike("L9H9 in 12 layers", "L9H8 in 12 layers")
    assert not examples.alike("L9H9 in 12 layers", "L9H9 in 13 layers")


def test_a_command_that_fails_stops_the_check(tmp_path):
    (tmp_path / "page.md").write_text("```sh\nfalse\ntrue\n```\n")
    with pytest.raises(subprocess.CalledProcessError):
        examples.run(tmp_path / "page.md", tmp_path / "run")


def test_the_list_of_commands_cuts_no_sentence_short(cli):
    status, out, _ = cli("--help")
    assert status == 0
    assert "train-dictionary" in out
    assert "..." not in out.split("Commands:")[1]
