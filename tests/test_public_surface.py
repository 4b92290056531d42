"""What the user docs show, and what released results recorded, must keep working."""

import ast
import inspect
import re
import shlex
from functools import reduce
from pathlib import Path

import pytest
import typer

import lesion
from lesion.cli import app
from tests.released import MAKERS, small

ROOT = Path(__file__).parents[1]
DOCS = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}
COMMANDS = typer.main.get_command(app).commands


def code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_exported_names_are_those_of_the_docs():
    # Written out, since the reference follows `__all__` and would lose a name along with it.
    named = {
        *("Direction", "Edit", "Koopman", "LesionError", "Model", "Result", "__version__", "wrap"),
        *("adapt_dictionary", "audit", "capture", "find_backups", "find_circuit", "find_direction"),
        *("find_retrieval_heads", "fit_spectrum", "generate", "load", "load_pruned", "load_result", "look"),
        *("probe", "prune", "read_prompts", "retrieval_cache", "run", "sweep", "train_dictionary"),
    }
    assert named == set(lesion.__all__)
    assert set(re.findall(r"\blesion\.(\w+)", " ".join(DOCS.values()))) <= named
    assert all(getattr(lesion, name) for name in named)


def test_every_call_in_the_docs_and_examples_fits_its_signature():
    programs = [block for text in DOCS.values() for block in code_blocks(text, "python")]
    programs += [path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py")]
    nodes = (node for program in programs for node in ast.walk(ast.parse(program)))
    calls = [
        n for n in nodes if isinstance(n, ast.Call) and re.fullmatch(r"lesion[\w.]+", ast.unparse(n.func))
    ]
    assert len(calls) > 30
    for call in calls:
        function = reduce(getattr, ast.unparse(call.func).split(".")[1:], lesion)
        inspect.signature(function).bind(*call.args, **{word.arg: None for word in call.keywords if word.arg})


def test_every_command_line_in_the_docs_parses():
    blocks = (block.replace("\\\n", " ") for text in DOCS.values() for block in code_blocks(text, "\\w*"))
    lines = [line for block in blocks for line in re.findall(r"(?m)^(?:\$ )?(?:\S*/)?lesion (\w.*)", block)]
    lines += re.findall(r"`lesion ([a-z-]+ \w[^`[]*)`", " ".join(DOCS.values()))
    assert len(lines) > 20
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        COMMANDS[name].make_context(name, arguments)


def test_the_docs_and_the_commands_have_the_same_flags():
    flags = {flag for command in COMMANDS.values() for p in command.params for flag in p.opts if "--" in flag}
    text = " ".join(DOCS.values())
    assert set(re.findall(r"`(--[a-z-]+)", text)) - {"--help", "--version"} <= flags
    assert flags <= set(re.findall(r"--[a-z-]+", text))


def test_an_option_reaches_python_the_command_line_and_the_settings(planted, swept):
    assert inspect.signature(lesion.sweep).parameters["freeze_mlps"].default is False
    (flag,) = (p for p in COMMANDS["sweep"].params if p.opts == ["--freeze-mlps"])
    assert f"freeze_mlps: {flag.help}" in lesion.sweep.__doc__
    assert swept.settings["freeze_mlps"] is False
    with pytest.raises(TypeError, match="freeze_mlp"):
        lesion.sweep(planted, task="ioi", freeze_mlp=True)


def test_attributes(planted, result):
    assert {"name", "hf_model", "tokenizer", "n_layers", "n_heads"} <= set(dir(planted))
    fields = {"kind", "summary", "settings", "provenance", "warnings", "tables", "arrays"}
    assert fields | {"save", "to_html", "figures"} <= set(dir(result))
    assert {"metric", "correct", "logits", "token_ids"} <= set(dir(lesion.run(planted, ["k1"])))


def test_a_released_spectrum_gives_its_modes(request):
    released = lesion.load_result(request.path.parent / "fixtures" / "format-1" / "spectrum")
    system = lesion.Koopman(released)
    names = {"layer", "A", "B", "C", "K", "offset", "mean", "eigenvalues", "modes", "components"}
    assert names <= set(vars(system))
    names = {"A", "B", "C", "n_unstable", "hankel_values", "bound", "unweighted_bound"}
    assert names <= set(vars(system.reduce(4)))
    effects = system.intervene(small(), ["w1 w2 w3"], modes=0)
    assert list(effects) == ["intact", "measured", "predicted", "carried", "predicted_error", "carried_error"]
    assert effects["measured"][0] > 0


@pytest.mark.parametrize("name", ["backups", "sweep", *MAKERS])
def test_a_new_result_has_the_keys_columns_and_settings_of_the_released_one(name, request, planted):
    released = lesion.load_result(request.path.parent / "fixtures" / "format-1" / name)
    fixture = {"backups": "result", "sweep": "swept"}.get(name)
    result = request.getfixturevalue(fixture) if fixture else MAKERS[name](planted)

    def keys(value, path=()):
        inner = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(item, (*path, key)) for key, item in inner))

    for field in ("summary", "settings", "provenance", "arrays"):
        assert keys(getattr(released, field)) <= keys(getattr(result, field))
    assert released.settings == {name: result.settings[name] for name in released.settings}
    for table, rows in released.tables.items():
        assert set(rows.dtypes.items()) <= set(result.tables[table].dtypes.items())
