"""Each example script, run as its docstring shows, on a small model and files of its own."""

import runpy
import sys

import pandas as pd
import pytest

import lesion
from lesion.papers.planted import word_tokenizer
from tests import circuits, needles, tiny
from tests.dictionaries import samples
from tests.report import drawing

CASES = {
    "audit": ("planted prompts.csv L1H0", lambda summary: summary["circuit"] == ["L1H0", "L3H1"]),
    "backups": ("planted prompts.csv L1H0", lambda summary: summary["backups"] == ["L3H1"]),
    "circuit": ("planted prompts.csv", lambda summary: summary["backups"] == {"L1H0": ["L3H1"]}),
    "sweep": ("random prompts.csv", lambda summary: summary["n_exact"] == 8),
    "probe": ("planted prompts.csv key", lambda summary: summary["n_represented"] > 0),
    "retrieval": ("retriever needles.csv", lambda summary: summary["heads"][0] == "L2H0"),
    "prune": ("random home.txt", lambda summary: len(summary["removed"]) == 2),
    "adapt": ("random 1.resid_pre home.txt away.txt", lambda summary: summary["n_tokens"] > 1000),
    "spectrum": ("random home.txt", lambda summary: summary["layers"] == [1]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    retriever = needles.network()
    retriever.config.n_positions = 160
    positions = retriever.transformer.wpe.weight
    positions.data = positions.data.repeat(5, 1)
    random = tiny.network("gpt2", hidden_size=48, num_hidden_layers=2, n_positions=128)
    for name, network in {
        "planted": circuits.network().hf_model,
        "retriever": retriever,
        "random": random,
    }.items():
        network.save_pretrained(folder / name)
        word_tokenizer().save_pretrained(folder / name)
    pd.DataFrame(circuits.prompts(48)).to_csv(folder / "prompts.csv", index=False)
    pd.DataFrame(needles.NEEDLES).assign(prefix="?").to_csv(folder / "needles.csv", index=False)
    for name, words in {"home": (3, 15), "away": (15, 30)}.items():
        (folder / f"{name}.txt").write_text("\n\n".join(samples.text(*words, n=400)))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_example(name, folder, request, monkeypatch, capsys):
    arguments, holds = CASES[name]
    drawing.blank_pages(monkeypatch)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(request.config.rootpath / "examples" / f"{name}.py"), run_name="__main__")
    summary = lesion.load_result(folder / "runs" / name).summary
    assert summary["finding"] in capsys.readouterr().out
    assert holds(summary)
