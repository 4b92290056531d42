"""Head pruning by conditional co-ablation."""

from lesion import prune
from lesion.engine.model.model import Model
from lesion.papers.claims import Claim, above, below, figure, measured_on
from lesion.papers.protocol import GPT2, Run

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


def claims(run: Run) -> list[Claim]:
    """Ratios are perplexity without half of the heads over the dense model's."""
    rows = [
        figure(f"{GPT2} {method} none", f"GPT-2, perplexity ratio, {method}", value, 1, _TEXT)
        for method, value in _REPORTED.items()
    ]
    return measured_on(run.own_text, [*rows, *map(_margin, (GPT2, *_LARGER))])


def checks(run: Run) -> list[Claim]:
    text = "GPT-2, perplexity ratio, sequential with a refit, against the paper's without"
    rows = [below(f"{GPT2} sequential refit", text, _REPORTED["sequential"], _TEXT)]
    return rows if run.model in (None, GPT2, *_LARGER) else [*rows, _margin(str(run.model))]


def _margin(name: str) -> Claim:
    text = f"{'GPT-2' if name == GPT2 else name}, the best baseline's perplexity over sequential's"
    return above(f"{name} margin", text, 1, _TEXT if name == GPT2 else f"--model {name} {_TEXT}")


def measure(run: Run) -> None:
    _measure(run, run.model or GPT2, run.load(run.model or GPT2))
    for name, model in run.available(_LARGER if run.full and not run.model else ()):
        _measure(run, name, model)


def _measure(run: Run, name: str, model: Model) -> None:
    count = 256 if run.full else 64
    result = prune(
        model,
        run.texts.get("text"),
        eval_text=run.texts.get("eval_text"),
        compensation="refit",  # The baselines add the paper's zeros, as `none`.
        baselines=True,
        windows=count,
        eval_windows=count,
        seed=run.seed,
        progress=run.progress.shown,
    )
    run.log.warnings.extend(result.warnings)
    run.log.add(f"{name} dense perplexity", run.seed, result.summary["perplexity_dense"])
    curve = result.tables["curve"]
    last = curve[curve["n_removed"] == len(result.summary["removed"])]
    for row in last.to_dict("records"):
        key = f"{name} {row['method']} {row['compensation']}"
        run.log.add(key, run.seed, row["ratio"], row["ratio_low"], row["ratio_high"])
    rivals = last[(last["compensation"] == "none") & (last["method"] != "sequential")]
    best = rivals.sort_values("ratio").iloc[0]
    run.log.add(
        f"{name} margin", run.seed, *best[["over_sequential", "over_sequential_low", "over_sequential_high"]]
    )
