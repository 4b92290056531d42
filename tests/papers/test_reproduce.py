import json
import shlex

import pandas as pd
import pytest
import torch
from scipy import stats
from transformers import GPT2Config, GPT2LMHeadModel

import lesion
from lesion.data import tasks
from lesion.papers import backups, retrieval
from lesion.papers.backups import ioi, synthetic
from lesion.papers.claims import Log, above, judge, near
from lesion.papers.protocol import GPT2, Run
from lesion.papers.run import reproduce
from lesion.progress import SILENT
from lesion.report.repeat import command
from tests import needles, tiny


def test_the_status_follows_from_the_measurement_and_the_tolerance():
    log = Log()
    for seed, value in enumerate([0.90, 0.92, 0.97]):
        log.add("auc", seed, value)
    log.add("ratio", 0, 0.99, 0.9, 1.1)
    claims = [near("auc", "a", 0.91, 0.03), near("auc", "b", 0.89, 0.03), above("ratio", "c", 1)]
    table = judge("paper", [*claims, near("large", "d", 2, flags="--full")], log)
    assert list(table)[:6] == ["claim", "reported", "measured", "low", "high", "status"]
    assert table["status"].tolist() == [
        "reproduced",
        "not reproduced",
        "not reproduced",
        "not run at this scale",
    ]
    assert table["command"].tolist() == ["", "", "", "lesion reproduce paper --full"]
    interval = stats.ttest_1samp([0.90, 0.92, 0.97], 0).confidence_interval()
    assert table.loc[0, ["low", "high"]].tolist() == pytest.approx(list(interval))


def test_the_backups_protocol_measures_every_claim_that_names_no_other_model(gpt2, monkeypatch):
    torch.manual_seed(0)
    model = lesion.wrap(GPT2LMHeadModel(GPT2Config(n_embd=12, n_inner=4)).eval(), gpt2.tokenizer)
    for name, task in list(tasks.TASKS.items()):
        monkeypatch.setitem(tasks.TASKS, name, lambda *arguments, task=task: task(*arguments)[:2])
    monkeypatch.setattr(ioi, "SEEDS", (15,))
    monkeypatch.setattr(synthetic.search, "__defaults__", (2, 6))
    monkeypatch.setattr(backups.induction, "_COPY", 4)

    def load(name):
        if name != GPT2:
            raise lesion.LesionError("It is gated.")
        return model

    result = reproduce("backups", Run(load, progress=SILENT))
    claims = result.tables["claims"].set_index("quantity")
    missed = claims.index[claims["measured"].isna()]
    assert all("/" in quantity and not quantity.startswith(f"{GPT2} ") for quantity in missed)
    assert "EleutherAI/pythia-160m was skipped. It is gated." in result.warnings
    # Random weights must not bear the paper out.
    assert claims.loc["clean 15", "status"] == claims.loc["accuracy primary", "status"] == "not reproduced"
    assert "Does it reproduce?" in result.to_html()


def test_pruning_another_model_leaves_the_papers_figures_unjudged(cli, planted_folder):
    status, out, _ = cli("reproduce", "pruning", "--model", planted_folder, "--json", "--out", "r")
    claims = pd.read_csv("r/claims.csv")
    assert (status, json.loads(out)["n_not_run"]) == (0, claims["reported"].count())
    assert claims.dropna(subset="measured")["quantity"].tolist() == [f"{planted_folder} margin"]
    assert shlex.split(command(lesion.load_result("r")))[:5] == [
        "lesion",
        "reproduce",
        "pruning",
        "--model",
        str(planted_folder),
    ]


def test_the_retrieval_protocol_judges_the_papers_claims_in_words(monkeypatch):
    # A planted network cannot read the built-in needles.
    monkeypatch.setattr(retrieval, "find_retrieval_heads", lambda *_, **__: needles.find(ablation="output"))
    result = reproduce("retrieval", Run(lambda _: tiny.model("gpt2"), model="m", progress=SILENT))
    status = result.tables["claims"].set_index("quantity")["status"]
    # Its one head is in layer 2 of 6.
    assert (status["m over random"], status["m late score"]) == ("reproduced", "not reproduced")
    assert status["wins"] == "not run at this scale"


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
