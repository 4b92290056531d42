import json
import shlex

import pandas as pd
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lesion
from lesion.data.prompts import tasks
from lesion.papers import backups, pruning, retrieval, spectrum
from lesion.papers.backups import ioi, synthetic
from lesion.papers.protocol import GPT2, Run
from lesion.papers.run import reproduce
from lesion.progress import SILENT
from lesion.report.repeat import command
from tests import needles, tiny


def test_the_backups_protocol_measures_every_claim_that_names_no_other_model(gpt2, monkeypatch):
    torch.manual_seed(0)
    model = lesion.wrap(GPT2LMHeadModel(GPT2Config(n_embd=12, n_inner=4)).eval(), gpt2.tokenizer)
    for name, task in list(tasks.TASKS.items()):
        monkeypatch.setitem(tasks.TASKS, name, lambda *arguments, task=task: task(*arguments)[:2])
    monkeypatch.setattr(ioi, "SEEDS", (15,))
    monkeypatch.setattr(synthetic.search, "__defaults__", (2, 6))
    monkeypatch.setattr(backups.induction, "_COPY", 4)
    # The protocol names its ablation, so no default may reach it.
    monkeypatch.setitem(lesion.find_backups.__kwdefaults__, "ablation", "unnamed")

    def load(name):
        if name != GPT2:
            raise lesion.LesionError("It is gated.")
        return model

    result = reproduce("backups", Run(load, progress=SILENT))
    claims = result.tables["claims"].set_index("quantity")
    missed = claims.index[claims["measured"].isna()]
    assert all("/" in own or own.startswith("vectors") for own in missed)
    assert not missed.str.startswith(f"{GPT2} ").any()
    assert not claims.index.str.startswith("planted").any()
    assert result.tables["checks"].dropna(subset="measured")["quantity"].str.startswith("planted").sum() == 5
    assert "EleutherAI/pythia-160m was skipped. It is gated." in result.warnings
    # Random weights must not bear the paper out.
    assert "figure matches" not in claims.loc[["clean 15", "accuracy primary"], "status"].tolist()
    assert "Does it reproduce?" in result.to_html()


def test_pruning_another_model_leaves_the_papers_figures_unjudged(cli, planted_folder):
    status, out, _ = cli("reproduce", "pruning", "--model", planted_folder, "--json", "--out", "r")
    claims = pd.read_csv("r/claims.csv")
    assert (status, json.loads(out)["n_not_run"]) == (0, len(claims))
    checks = pd.read_csv("r/checks.csv").dropna(subset="measured")
    assert checks["quantity"].tolist() == [f"{planted_folder} margin"]
    assert shlex.split(command(lesion.load_result("r")))[:5] == [
        "lesion",
        "reproduce",
        "pruning",
        "--model",
        str(planted_folder),
    ]


def test_the_models_own_text_is_a_stand_in():
    for paper in (pruning, spectrum):
        assert "own text" in paper.claims(Run(None))[0].stand_in
        assert not paper.claims(Run(None, texts={"text": None}))[0].stand_in


def test_the_retrieval_protocol_measures_the_papers_claims_in_words(monkeypatch):
    def find(_, *, ablation, **__):
        assert ablation == "query"
        return needles.find(ablation="output")  # A planted network cannot read the built-in needles.

    monkeypatch.setattr(retrieval, "find_retrieval_heads", find)
    result = reproduce("retrieval", Run(lambda _: tiny.model("gpt2"), model="m", progress=SILENT))
    claims = result.tables["claims"].set_index("quantity")
    # Its one head is in layer 2 of 6.
    assert claims.loc["m late score", "measured"] < 0.5 < claims.loc["m over random", "measured"]
    assert claims.loc[["m over random", "m late score"], "status"].tolist() == ["inconclusive"] * 2
    assert claims.loc["wins", "status"] == "not run"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["probes"], "Use one of: backups, pruning"),
        (["pruning", "--train"], "trains nothing"),
        (["retrieval", "--full"], "go together"),
        (["backups", "--text", "a.txt"], "uses no text"),
    ],
)
def test_bad_input_exits_2(cli, arguments, message):
    status, _, err = cli("reproduce", *arguments)
    assert (status, message in err) == (2, True)
