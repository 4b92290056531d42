"""Say in plain words what a search for a circuit found."""

from typing import Any

from lesion.stats.estimate import percent
from lesion.units import join

_NAMED = 3


def describe(summary: dict[str, Any]) -> str:
    size, share = summary["n_edges"], summary["n_edges"] / summary["n_all_edges"]
    where = "held-out prompts" if summary["n_held_out"] else "the prompts that chose it"
    if not size:
        return f"None of the top {summary['size']:,} edges lies on a path from the input to the logits."
    units = len(summary["circuit"])
    sentences = [
        f"A circuit of {size:,} edge{'s' * (size > 1)} ({share:.2%} of all) through {units} "
        f"unit{'s' * (units != 1)} keeps {percent(summary['faithfulness'])} of the behaviour on {where}, or "
        f"{percent(summary['matched'])} with errors counted prompt by prompt.",
        f"Its KL from the model is {summary['kl']:.3f}, against {summary['kl_empty']:.2f} with no edges.",
    ]
    sentences += [] if summary["faithful"] else ["That falls short of faithful."]
    if summary["stability"] is not None:
        sentences.append(
            f"Searches on two halves of the prompts agree on {summary['stability']:.0%} of the edges."
        )
    found = summary["backups"] or {}
    for primary, backups in list(found.items())[:_NAMED]:
        names = [*backups[:4], f"{len(backups) - 4} more"] if len(backups) > 5 else backups
        sentences.append(f"{primary} is backed up by {join(names)}.")
    if (more := len(found) - _NAMED) > 0:
        sentences.append(f"The report has the backups of {more} more.")
    if summary["backups"] == {}:
        sentences.append("No backup was found.")
    return " ".join(sentences)
