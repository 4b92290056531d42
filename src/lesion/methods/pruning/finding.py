"""Say in plain words what pruning did."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lesion.methods.pruning.curves import OURS
from lesion.methods.pruning.options import PruneOptions

_HELP = {
    "refit": "with a least-squares refit",
    "mean": "with each replaced by its mean",
    "none": "by zeroing",
}
# A refit needs several tokens for each coordinate that it predicts from.
_TOKENS_A_COORDINATE = 4
_FEW_WINDOWS = 8


def summarise(curve: pd.DataFrame, compensation: str) -> dict[str, Any]:
    last = curve[curve["n_removed"] == curve["n_removed"].max()]
    rows = {(row["method"], row["compensation"]): row for row in last.to_dict("records")}
    ours, bare = rows[OURS, compensation], rows.get((OURS, "none"))
    summary = {"perplexity_pruned": ours["perplexity"]}
    summary |= {name: ours[name] for name in ("sparsity", "ratio", "ratio_low", "ratio_high")}
    summary |= {"ratio_uncompensated": bare and bare["ratio"], "best_baseline": None}
    if rivals := [row for (method, used), row in rows.items() if method != OURS and used == compensation]:
        best = min(rivals, key=lambda row: row["ratio"])
        verdict = "worse" if best["over_sequential_low"] > 1 else "tied"
        verdict = "better" if best["over_sequential_high"] < 1 else verdict
        summary["best_baseline"] = {"method": best["method"], "ratio": best["ratio"], "verdict": verdict}
    return summary


def describe(summary: dict[str, Any], options: PruneOptions) -> str:
    compensation = options.compensation
    what = "held-out perplexity" if options.corpora else "perplexity on the model's own text"
    sentences = [
        f"Removing {len(summary['removed'])} of {summary['n_heads']} heads {_HELP[compensation]} takes "
        f"{what} from {summary['perplexity_dense']:.1f} to {summary['perplexity_pruned']:.1f}, "
        f"or {summary['ratio']:.2f}× ({summary['ratio_low']:.2f} to {summary['ratio_high']:.2f})."
    ]
    if compensation != "none" and summary["ratio_uncompensated"]:
        sentences.append(f"Pruning with no compensation gives {summary['ratio_uncompensated']:.2f}×.")
    if best := summary["best_baseline"]:
        verdict = {"worse": "which is worse", "tied": "which is as good", "better": "and so wins"}
        same = "" if compensation == "none" else " with the same help"
        sentences.append(
            f"The best baseline{same}, {best['method']}, gives {best['ratio']:.2f}×, "
            f"{verdict[best['verdict']]}."
        )
    sentences.append("Removed heads are zeroed, not cut out, so the model is no smaller and no faster.")
    return " ".join(sentences)


def cautions(summary: dict[str, Any], options: PruneOptions, width: int) -> Iterator[str]:
    """`width` is that of a layer's heads, side by side."""
    if summary["text"] == "sampled":
        yield "The model wrote the calibration text itself, which is only a proxy for real text. Use --text."
    for what, got, asked in (
        ("calibration", summary["n_windows"], options.windows),
        ("held-out", summary["n_eval_windows"], options.eval_windows),
    ):
        if got < asked:
            yield f"The text gave only {got} of the {asked} {what} windows."
    if summary["n_eval_windows"] < _FEW_WINDOWS:
        yield "With so few held-out windows, the perplexities are rough."
    tokens, needed = summary["n_windows"] * summary["length"], _TOKENS_A_COORDINATE * width
    if options.compensation == "refit" and tokens < needed:
        yield f"The refit had {tokens:,} tokens, and may overfit with under {needed:,}. Raise --windows."
