"""Released names, arguments, flags and columns. Add to these lists; never rename or remove."""

import inspect

import typer

import lesion
from lesion.cli import app


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def test_exported_names():
    names = ["LesionError", "Model", "Result", "__version__", "find_backups", "load", "load_result", "wrap"]
    assert lesion.__all__ == names
    assert all(getattr(lesion, name) for name in names)


def test_signatures():
    assert signature(lesion.load) == "(name, *, device='cpu', dtype='float32')"
    assert signature(lesion.wrap) == "(hf_model, tokenizer)"
    assert signature(lesion.load_result) == "(path)"
    assert signature(lesion.Result.save) == "(self, path, *, overwrite=False)"
    assert signature(lesion.find_backups) == (
        "(model, prompts=None, *, task=None, primary=None, ablation='zero', exact=False, holdout=0.25, "
        "min_gain=1.25, bos=False, keep_text=True, seed=0, progress=True)"
    )


def test_attributes(planted, result):
    assert {"name", "hf_model", "tokenizer", "n_layers", "n_heads"} <= set(dir(planted))
    fields = {"kind", "summary", "settings", "provenance", "warnings", "tables", "arrays"}
    assert fields | {"save", "to_html", "figures"} <= set(dir(result))


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    assert {name: " ".join(p.opts[0] for p in command.params) for name, command in commands.items()} == {
        "backups": "model --task --prompts --primary --ablation --exact --holdout --min-gain --bos --no-text "
        "--out --overwrite --seed --device --dtype --json"
    }


def test_a_new_result_has_every_key_and_column_of_the_released_one(result, request):
    released = lesion.load_result(request.path.parent / "fixtures" / "format-1" / "backups")

    def keys(value, path=()):
        inner = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(item, (*path, key)) for key, item in inner))

    for name in ("summary", "settings", "provenance", "arrays"):
        assert keys(getattr(released, name)) <= keys(getattr(result, name))
    for name, table in released.tables.items():
        assert set(table.dtypes.items()) <= set(result.tables[name].dtypes.items())
