"""Released names, arguments, flags and columns. Renaming or removing one needs a changelog entry."""

import inspect

import pytest
import typer

import lesion
from lesion.cli import app
from tests.released import MAKERS, small


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def test_exported_names():
    names = [
        "Edit",
        "Koopman",
        "LesionError",
        "Model",
        "Result",
        "__version__",
        "adapt_dictionary",
        "audit",
        "capture",
        "find_backups",
    ]
    names += [
        "find_retrieval_heads",
        "fit_spectrum",
        "generate",
        "load",
        "load_result",
        "probe",
        "prune",
        "read_prompts",
        "run",
        "sweep",
        "train_dictionary",
        "wrap",
    ]
    assert lesion.__all__ == names
    assert all(getattr(lesion, name) for name in names)


def test_signatures():
    assert signature(lesion.load) == (
        "(name, *, device='cpu', dtype='float32', trust_remote_code=False, device_map=None, max_memory=None)"
    )
    assert signature(lesion.wrap) == "(hf_model, tokenizer)"
    assert signature(lesion.load_result) == "(path)"
    assert signature(lesion.Result.save) == "(self, path, *, overwrite=False)"
    assert signature(lesion.audit) == (
        "(model, prompts=None, *, task=None, circuit=None, units=None, max_units=None, ablation=None, "
        "thresholds=None, skip=None, holdout=0.5, group_by=None, exact=False, target=None, kind='auto', "
        "needle=None, "
        "dictionary=None, site=None, text=None, text_column=None, metric=None, chat=False, bos=False, "
        "keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.find_backups) == (
        "(model, prompts=None, *, task=None, primary=None, units='heads', dictionary=None, site=None, "
        "ablation='zero', exact=False, "
        "holdout=0.25, min_gain=1.25, positions='last', top_logits=None, compare=False, known=None, "
        "synergy=None, until_gone=False, text=None, text_column=None, metric=None, chat=False, bos=False, "
        "keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.find_retrieval_heads) == (
        "(model, needles=None, *, literal=False, haystack=None, length=128, "
        "depths=(0.1, 0.3, 0.5, 0.7, 0.9), trials=64, holdout=0.5, score='direct', ablation='query', "
        "top=(5, 10, 20), max_new_tokens=None, questions=None, cache=False, rescue=False, chat=False, "
        "bos=False, keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.probe) == (
        "(model, prompts=None, *, target, task=None, kind='auto', at=None, layers=None, group_by=None, "
        "holdout=0.3, margin=0.1, all_sites=False, untrained=True, routes=False, factors=None, "
        "threshold=0.02, metric=None, chat=False, bos=False, keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.prune) == (
        "(model, text=None, *, sparsity=0.5, compensation='refit', baselines=True, eval_text=None, "
        "text_column=None, group_by=None, length=128, windows=64, eval_windows=32, keep_text=True, seed=0, "
        "progress=True)"
    )
    assert signature(lesion.sweep) == (
        "(model, prompts=None, *, task=None, units='heads', ablation=None, denoise=False, at=None, "
        "keys=None, site=None, dictionary=None, layers=None, to=None, freeze_mlps=False, attribution=False, "
        "exact=False, metric=None, chat=False, bos=False, keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.adapt_dictionary) == (
        "(model, dictionary, text, *, reference=None, site=None, diagnose_only=False, method='auto', "
        "rank=None, penalty=None, geometry_penalty=None, tokens=8192, text_column=None, group_by=None, "
        "length=128, eval_windows=32, keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.train_dictionary) == (
        "(model, text=None, *, site=None, activation=None, features=None, k=None, tokens=200000, epochs=4, "
        "learning_rate=0.2, tilt=0.0, invariance=0.0, init=None, boost=None, text_column=None, "
        "group_by=None, length=128, eval_windows=16, keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.fit_spectrum) == (
        "(model, text=None, *, layers=None, compare=None, dictionary='spectral', site=None, select=None, "
        "size=128, control='raw', estimator='least-squares', text_column=None, length=128, windows=None, "
        "keep_text=True, seed=0, progress=True)"
    )
    assert signature(lesion.Koopman) == "(result, layer=None)"
    assert {name: signature(own) for name, own in vars(lesion.Koopman).items() if name[0] != "_"} == {
        "lift": "(self, x)",
        "projector": "(self, modes)",
        "edit": "(self, modes, factor=0.0, *, at=-1)",
        "intervene": "(self, model, prompts=None, *, modes, task=None, factor=0.0, patch=False, at=-1, "
        "attention='live', to=None, metric=None, chat=False, bos=False, seed=0)",
        "reduce": "(self, order)",
    }
    shared = "chat=False, bos=False, seed=0)"
    assert signature(lesion.run) == (
        f"(model, prompts=None, *, edits=(), task=None, metric=None, keep_logits=True, {shared}"
    )
    assert signature(lesion.capture) == f"(model, prompts=None, *, units, edits=(), task=None, {shared}"
    assert signature(lesion.generate) == (
        f"(model, prompts=None, *, edits=(), task=None, max_new_tokens=20, temperature=0.0, {shared}"
    )
    assert {name: signature(getattr(lesion.Edit, name)) for name in dir(lesion.Edit) if name[0] != "_"} == {
        "add": "(units, vector)",
        "apply": "(units, function)",
        "freeze": "(units)",
        "mean": "(units, *, over=None)",
        "resample": "(units)",
        "scale": "(units, factor)",
        "set": "(units, value)",
        "zero": "(units)",
    }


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


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    running = "--out --overwrite --seed --device --dtype --trust-remote-code --json --device-map --max-memory"
    shared = f"--columns --join --metric --chat --bos --no-text {running}"
    assert {name: " ".join(p.opts[0] for p in command.params) for name, command in commands.items()} == {
        "adapt": "model --dictionary --text --reference --site --diagnose-only --method --rank --penalty "
        f"--geometry-penalty --tokens --text-column --group-by --length --eval-windows --no-text {running}",
        "audit": "model --task --prompts --circuit --units --max-units --ablation --thresholds --skip "
        "--strict --holdout --group-by --exact --target --kind --needle --dictionary --site --text "
        "--text-column "
        f"{shared}",
        "train-dictionary": "model --site --text --activation --features --k --tokens --epochs "
        "--learning-rate --tilt --invariance --init --boost --text-column --group-by --length "
        f"--eval-windows --no-text {running}",
        "spectrum": "model --text --layers --compare --dictionary --site --select --size --control "
        f"--estimator --text-column --length --windows --no-text {running}",
        "backups": "model --task --prompts --primary --units --dictionary --site --ablation --exact "
        "--holdout --min-gain "
        f"--positions --top-logits --compare --known --synergy --until-gone --text --text-column {shared}",
        "probe": "model --target --task --prompts --kind --at --layers --group-by --holdout --margin "
        f"--all-sites --no-untrained --routes --factors --threshold {shared}",
        "prune": "model --text --sparsity --compensation --no-baselines --eval-text --text-column --group-by "
        f"--length --windows --eval-windows --no-text {running}",
        "reproduce": f"name --full --model --text --eval-text --shift --text-column --data --train {running}",
        "retrieval": "model --needles --literal --haystack --length --depths --trials --holdout --score "
        f"--ablation --top --max-new-tokens --questions --cache --rescue --chat --bos --no-text {running}",
        "sweep": "model --task --prompts --units --ablation --denoise --at --keys --site --dictionary "
        f"--layers --to --freeze-mlps --attribution --exact {shared}",
        "inspect": "model --device --dtype --trust-remote-code --json --device-map --max-memory",
        "report": "folder --out",
    }


@pytest.mark.parametrize("name", ["backups", "sweep", *MAKERS])
def test_a_new_result_has_every_key_and_column_of_the_released_one(name, request, planted):
    released = lesion.load_result(request.path.parent / "fixtures" / "format-1" / name)
    fixture = {"backups": "result", "sweep": "swept"}.get(name)
    result = request.getfixturevalue(fixture) if fixture else MAKERS[name](planted)

    def keys(value, path=()):
        inner = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(item, (*path, key)) for key, item in inner))

    for field in ("summary", "settings", "provenance", "arrays"):
        assert keys(getattr(released, field)) <= keys(getattr(result, field))
    for table, rows in released.tables.items():
        assert set(rows.dtypes.items()) <= set(result.tables[table].dtypes.items())
