"""Say in plain words whether a dictionary holds, what refitting it gave, and what to be careful about."""

from collections.abc import Iterator
from typing import Any

from lesion.methods.adaptation import diagnosis
from lesion.methods.adaptation.options import AdaptOptions
from lesion.methods.common.text import too_few_tokens

_VERDICTS = {
    "holds": "holds on this text",
    "degraded": "is less faithful on this text",
    "inconclusive": "may or may not hold on this text",
}
_ROUNDING = 1e-5
_FITS = {"bias": "A new bias", "ridge": "A ridge refit of the decoder", "gae": "GAE at rank {rank}"}


def describe(summary: dict[str, Any]) -> str:
    found, about = summary["diagnosis"], summary["dictionary"]
    proxy = summary["reference"] == "proxy"
    other = "the model's own text, a proxy for its domain" if proxy else "the reference text"
    verdict = _VERDICTS[summary["verdict"]]
    if summary["verdict"] == "holds" and proxy:
        verdict = "is as faithful on this text as on the model's own"
    sentences = [
        f"The {about['kind']} at {about['site']} {verdict}: it leaves "
        f"{found['fvu']:.0%} of the variance unexplained and changes the loss by {found['delta_ce']:+.2f} "
        f"nats, against {found['fvu_reference']:.0%} and {found['delta_ce_reference']:+.2f} on {other}."
    ]
    if (chosen := summary["chosen"]) is None:
        return sentences[0]
    if chosen["method"] == "fixed":
        return (
            f"{sentences[0]} No refit on {summary['n_tokens']:,} tokens was clearly better, so it was left "
            "as it is."
        )
    share = chosen["reduction"]
    sentences.append(
        f"{_FITS[chosen['method']].format(**chosen)}, on {summary['n_tokens']:,} tokens, gives "
        f"{chosen['fvu']:.0%} and {chosen['delta_ce']:+.2f}"
        + (f", which removes {min(share, 1):.0%} of the added loss." if share and share > 0 else ".")
    )
    if chosen["method"] != "bias" and chosen["cosine"] is not None:
        sentences.append(
            f"The features that fire keep a mean cosine of {chosen['cosine']:.2f} to their old directions."
        )
    rotation = summary["rotation"]
    effect = "helps" if rotation["kl_change_high"] < -_ROUNDING else None
    effect = "hurts" if rotation["kl_change_low"] > _ROUNDING else effect
    sentences.append(f"The paper's rotation {effect or 'makes no clear difference'} here.")
    return " ".join(sentences)


def cautions(summary: dict[str, Any], options: AdaptOptions) -> Iterator[str]:
    if summary["diagnosis"]["fvu_reference"] >= diagnosis.USELESS:
        yield (
            "The dictionary explains little even of the reference text, so it cannot be said to hold "
            "anywhere."
        )
    if summary["reference"] == "proxy" and summary["diagnosis"]["kl_reference"] > diagnosis.POOR_PROXY:
        yield (
            "The dictionary does poorly on the model's own text too, so doing as well here does not show "
            "that it holds. Give text like its training text with --reference."
        )
    elif summary["reference"] == "proxy":
        yield (
            "The comparison is with the model's own text. For one with the dictionary's training text, on "
            "which it may do better, give such text with --reference."
        )
    count = min(summary["n_eval_windows"], summary["n_reference_windows"])
    if count < min(options.eval_windows, 8):
        yield f"There was text for only {count} windows to measure on, so the intervals are wide."
    if (chosen := summary["chosen"]) is None:
        return
    yield from too_few_tokens(summary["n_tokens"], options.tokens)
    if chosen["kl_change"] > 0:
        remedy = "" if options.method == "auto" else ", or leave out --method"
        yield (
            "The saved dictionary has a higher KL than the input on the held-out text, by "
            f"{chosen['kl_change']:.3g} nats. Keep the input{remedy}."
        )
    if chosen["cosine"] is not None and chosen["cosine"] < 0.7:
        yield (
            "The features' directions moved far. They fire where they did, but what they write may no longer "
            "match their descriptions. A larger --penalty, or --method bias, moves them less."
        )
