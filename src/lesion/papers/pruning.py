"""Head pruning by conditional co-ablation."""

from lesion import prune
from lesion.engine.model.model import Model
from lesion.papers.claims import Claim, above, below, figure, measured_on
from lesion.papers.options import GPT2, ReproduceOptions
from lesion.papers.run import Reproduction

PAPER = "Gong et al. (arXiv 2607.01940)"
_REPORTED = {
    "sequential": 1.68,
    "one-shot": 2.35,
    "taylor": 4.2,
    "magnitude": 5.2,
    "wanda": 7.0,
    "random": 7.8,
}
# The paper goes up to 7 billion weights, and our sources name none of its larger models.
_LARGER = ("EleutherAI/pythia-1.4b", "Qwen/Qwen2.5-7B")
_TEXT = "--text WIKITEXT_VALID --eval-text WIKITEXT_TEST"


def claims(options: ReproduceOptions) -> list[Claim]:
    """Ratios are perplexity without half of the heads over the dense model's."""
    rows = [
        figure(f"{GPT2} {method} none", f"GPT-2, perplexity ratio, {method}", value, 1, _TEXT)
        for method, value in _REPORTED.items()
    ]
    return measured_on(options.text_stand_in, [*rows, *map(_margin, (GPT2, *_LARGER))])


def checks(options: ReproduceOptions) -> list[Claim]:
    text = "GPT-2, perplexity ratio, sequential with a refit, against the paper's without"
    rows = [below(f"{GPT2} sequential refit", text, _REPORTED["sequential"], _TEXT)]
    return rows if options.model in (None, GPT2, *_LARGER) else [*rows, _margin(str(options.model))]


def _margin(name: str) -> Claim:
    text = f"{'GPT-2' if name == GPT2 else name}, the best baseline's perplexity over sequential's"
    return above(f"{name} margin", text, 1, _TEXT if name == GPT2 else f"--model {name} {_TEXT}")


def measure(run: Reproduction) -> None:
    name = run.options.model or GPT2
    _measure(run, name, run.load(name))
    for name, model in run.available(_LARGER if run.full and not run.options.model else ()):
        _measure(run, name, model)


def _measure(run: Reproduction, name: str, model: Model) -> None:
    count, log = 256 if run.full else 64, run.log.under(name)
    texts = {role: run.options.corpora.get(role) for role in ("text", "eval_text")}
    for compensation in ("refit", "none"):
        result = prune(
            model, **texts, compensation=compensation, windows=count, eval_windows=count, **run.keywords
        )
        log.warnings.extend(result.warnings)
        count_removed = len(result.summary["removed"])
        last = result.tables["curve"].query(
            f"n_removed == {count_removed} and compensation == {compensation!r}"
        )
        for row in last.to_dict("records"):
            log.add_column(f"{row['method']} {compensation}", row, "ratio")
    log.add("dense perplexity", result.summary["perplexity_dense"])
    rivals = last.query("method != 'sequential'")
    log.add_column("margin", rivals.sort_values("ratio").iloc[0], "over_sequential")
