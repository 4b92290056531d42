"""Say in plain words what pruning did."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lesion.methods.pruning.curves import OURS, RANDOM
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
    control = rows[RANDOM, compensation]
    gain = {f"gain{end}": control[f"over_sequential{end}"] for end in ("", "_low", "_high")}
    summary["control"] = {"ratio": control["ratio"], **gain, "verdict": _verdict(control)}
    rivals = [row for (method, used), row in rows.items() if method != OURS and used == compensation]
    if len(rivals) > 1:
        best = min(rivals, key=lambda row: row["ratio"])
        summary["best_baseline"] = {
            "method": best["method"],
            "ratio": best["ratio"],
            "verdict": _verdict(best),
        }
    return summary


def _verdict(row: Mapping[Any, Any]) -> str:
    return (
        "better" if row["over_sequential_high"] < 1 else "worse" if row["over_sequential_low"] > 1 else "tied"
    )


def describe(summary: dict[str, Any], options: PruneOptions) -> str:
    compensation = options.compensation
    what = "held-out perplexity" if options.corpora else "perplexity on the model's own text"
    sentences = [
        f"Removing {len(summary['removed'])} of {summary['n_heads']} heads {_HELP[compensation]} takes "
        f"{what} from {summary['perplexity_dense']:.1f} to {summary['perplexity_pruned']:.1f}, "
        f"or {summary['ratio']:.2f}× ({summary['ratio_low']:.2f} to {summary['ratio_high']:.2f})."
    ]
    verdicts = {"worse": "which is worse", "tied": "which is as good", "better": "and so wins"}
    same, control = "" if compensation == "none" else " with the same repair", summary["control"]
    sentences.append(
        f"A random choice of heads{same} gives {control['ratio']:.2f}×, {verdicts[control['verdict']]}."
    )
    if (best := summary["best_baseline"]) and best["method"] != RANDOM:
        sentences.append(
            f"The best baseline, {best['method']}, gives {best['ratio']:.2f}×, {verdicts[best['verdict']]}."
        )
    if compensation != "none" and summary["ratio_uncompensated"]:
        sentences.append(f"Simply zeroing the chosen heads gives {summary['ratio_uncompensated']:.2f}×.")
    if (left := summary["parameters_pruned"]) is not None:
        dense = summary["parameters_dense"]
        fewer = dense - left
        sentences.append(f"The model in compact/ has {fewer:,} fewer parameters ({fewer / dense:.0%}).")
    return " ".join(sentences)


def cautions(summary: dict[str, Any], options: PruneOptions, width: int) -> Iterator[str]:
    """`width` is that of a layer's heads, side by side."""
    if summary["parameters_pruned"] is None:
        yield "The model's code is not part of transformers, so its heads were zeroed and not cut out."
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
