import json
import shlex
from dataclasses import replace

import pandas as pd
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import lesion
from lesion.data.prompts import tasks
from lesion.papers import backups, pruning, retrieval, spectrum
from lesion.papers.backups import ioi, synthetic
from lesion.papers.options import GPT2, ReproduceOptions
from lesion.papers.planted import word_tokenizer
from lesion.papers.run import reproduce
from lesion.report.repeat import command
from tests import needles, tiny
from tests.dictionaries import samples


def few_tokens(monkeypatch):
    """Cut each task to two prompts, and give a tokenizer that has only their words."""
    texts = []
    for name in ("ioi-coax", "greater-than"):
        prompts = tasks.TASKS[name](15, lambda text: [text])[:2]
        prompts = [replace(p, answers=p.answers[:2], wrong_answers=p.wrong_answers[:2]) for p in prompts]
        monkeypatch.setitem(tasks.TASKS, name, lambda *_, prompts=prompts: prompts)
        texts += [text for p in prompts for text in (p.text, p.counterfactual or "", *p.written_answers)]
    core = Tokenizer(models.WordLevel(unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+| ?\d\d|."), "isolated")
    core.decoder = decoders.Fuse()
    core.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="?", bos_token="?")


def test_the_backups_protocol_measures_every_claim_that_names_no_other_model(monkeypatch):
    network = tiny.network("gpt2", vocab_size=200, num_hidden_layers=3, num_attention_heads=8)
    model = lesion.wrap(network, few_tokens(monkeypatch))
    monkeypatch.setattr(ioi, "PRIMARY", "L1H0 L1H1")
    monkeypatch.setattr(ioi, "DOCUMENTED", "L1H2 L2H0 L2H1")
    monkeypatch.setattr(ioi, "SEEDS", (15,))
    monkeypatch.setattr(synthetic.search, "__defaults__", (2, 4))
    monkeypatch.setattr(backups.induction, "_COPY", 4)
    monkeypatch.setattr(backups.induction, "_IDS", (1, 200))

    def find(*arguments, ablation, **keywords):
        """The protocol names its ablation, so no default may reach it."""
        return lesion.find_backups(*arguments, ablation=ablation, **keywords)

    for module in (backups, ioi, synthetic):
        monkeypatch.setattr(module, "find_backups", find)

    def load(name):
        if name != GPT2:
            raise lesion.LesionError("It is gated.")
        return model

    result = reproduce(ReproduceOptions("backups", progress=False), load)
    claims = result.tables["claims"].set_index("quantity")
    missed = claims.index[claims["measured"].isna()]
    assert all("/" in key or key.startswith("vectors") for key in missed)
    assert not missed.str.startswith(f"{GPT2} ").any()
    assert not claims.index.str.startswith("planted").any()
    assert result.tables["checks"].dropna(subset="measured")["quantity"].str.startswith("planted").sum() == 5
    assert "EleutherAI/pythia-160m was skipped. It is gated." in result.warnings
    # Random weights must not bear the paper out.
    assert "figure matches" not in claims.loc[["clean 15", "accuracy primary"], "status"].tolist()


@pytest.mark.parametrize("seed", ioi.SEEDS)
def test_the_papers_prompts_do_not_repeat(seed):
    """The first version's search gets them as a list, from which `find_backups` would leave out a repeat."""
    prompts = tasks.TASKS["ioi-coax"](seed, None)
    assert len({prompt.text for prompt in prompts}) == len(prompts)


def test_pruning_another_model_leaves_the_papers_figures_unjudged(cli, tmp_path):
    network = tiny.network("gpt2", hidden_size=8, num_hidden_layers=2, num_attention_heads=2, n_positions=16)
    for part in (network, word_tokenizer()):
        part.save_pretrained(folder := tmp_path / "small")
    status, out, _ = cli("reproduce", "pruning", "--model", folder, "--json", "--out", "r")
    claims = pd.read_csv("r/claims.csv")
    assert (status, json.loads(out)["n_not_run"]) == (0, len(claims))
    checks = pd.read_csv("r/checks.csv").dropna(subset="measured")
    assert checks["quantity"].tolist() == [f"{folder} margin"]
    assert "Does it reproduce?" in (tmp_path / "r/report.html").read_text(encoding="utf-8")
    assert shlex.split(command(lesion.load_result("r")))[:5] == [
        "lesion",
        "reproduce",
        "pruning",
        "--model",
        str(folder),
    ]


def test_the_models_own_text_is_a_stand_in():
    for name, paper in (("pruning", pruning), ("spectrum", spectrum)):
        assert "own text" in paper.claims(ReproduceOptions(name))[0].stand_in
        assert not paper.claims(ReproduceOptions(name, text=["Some text."]))[0].stand_in


def test_the_retrieval_protocol_measures_the_papers_claims_in_words(monkeypatch):
    def find(_, *, ablation, **__):
        assert ablation == "query"
        return needles.find(ablation="output")  # A planted network cannot read the built-in needles.

    monkeypatch.setattr(retrieval, "find_retrieval_heads", find)
    result = reproduce(ReproduceOptions("retrieval", model="m", progress=False), lambda _: tiny.model("gpt2"))
    claims = result.tables["claims"].set_index("quantity")
    # Its one head is in layer 2 of 6.
    assert claims.loc["m late score", "measured"] < 0.5 < claims.loc["m over random", "measured"]
    assert claims.loc[["m over random", "m late score"], "status"].tolist() == ["inconclusive"] * 2
    assert claims.loc["wins", "status"] == "not run"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["probes"], "Use one of: backups, pruning"),
        (["pruning", "--train"], "does not use --train"),
        (["retrieval", "--full"], "go together"),
        (["backups", "--text", "a.txt"], "does not use --text"),
        (["spectrum", "--eval-text", "a.txt"], "does not use --eval-text"),
        (["digits", "--model", "m", "--full"], "Give one of them"),
        (["pruning", "--shift", "a.txt"], "does not use --shift"),
        (["pruning", "--text", "a.txt"], "a.txt"),
    ],
)
def test_bad_input_exits_2(cli, arguments, message):
    status, _, err = cli("reproduce", *arguments)
    assert (status, message in err, "Loading" in err) == (2, True, False)


def test_the_pruning_protocol_measures_each_method_with_zeros_and_with_the_refit():
    model = lesion.wrap(tiny.network("gpt2", n_positions=16, num_hidden_layers=2), word_tokenizer())
    result = reproduce(
        ReproduceOptions("pruning", text=samples.HOME, full=True, progress=False), lambda _: model
    )
    assert result.tables["claims"]["measured"].notna().all()
    assert result.tables["checks"]["measured"].notna().all()
