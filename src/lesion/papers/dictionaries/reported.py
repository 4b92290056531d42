"""The paper's claims, and lesion's checks."""

from collections.abc import Iterator

from lesion.papers.claims import Claim, above, below, figure, measured_on
from lesion.papers.dictionaries.planted import CASES
from lesion.papers.options import ReproduceOptions

PAPER = "Lim et al. (arXiv 2605.21849)"
KINDS = ("SAE", "transcoder")
# nAOPC and nComp of a TopK SAE in layer 8 of GPT-2, on financial filings.
_FINANCE = {
    "fixed": (0.650, 0.667),
    "fine-tuned": (0.658, 0.687),
    "retrained": (0.715, 0.797),
    "GAE": (0.723, 0.809),
}
_EVAL = "--eval-text FINANCE"
_SHIFTS = {
    "domain": "a new domain",
    "misleading": "misleading prompts",
    "time": "recent news",
    "other": "the other shift",
}


def claims(options: ReproduceOptions) -> list[Claim]:
    """GAE has the paper's rank, penalties and features a sample. No run trains on its millions of tokens."""
    rows = [
        figure(f"SAE finance {way} {name.lower()}", f"SAE, financial text, {name}, {way}", value, 0, _EVAL)
        for way, values in _FINANCE.items()
        for name, value in zip(("nAOPC", "nComp"), values, strict=True)
    ]
    rows += [
        above(f"{key} GAE over {rival}", f"{where}, GAE's nAOPC less the {words}", 0, flags)
        for key, where, flags in _cases()
        for rival, words in (("fixed", "fixed one's"), ("trained", "best trained baseline's"))
    ]
    text = "transcoder, misleading prompts, share of ΔCE that GAE removes"
    rows.append(figure("transcoder misleading GAE reduction", text, 0.93, 0))
    rows += [
        above(
            f"{kind} {name} GAE over fixed", f"{kind}, attribution to {name}, GAE's less the fixed one's", 0
        )
        for kind in KINDS
        for name in ("nationalities", "first names")
    ]
    rows += [
        above(
            "theorem 1 gain", "Theorem 1, projection loss that the adapted subspace saves on new tokens", 0
        ),
        above("theorem 1 ratio", "Theorem 1, that saving over its bound in the squared gap", 1),
    ]
    return measured_on(f"small dictionaries of {options.model or 'GPT-2'}, on other text", rows)


def checks(_: ReproduceOptions) -> list[Claim]:
    """The bound, and how closely the mixtures must follow the theory, are lesion's reading of it."""
    rows = [
        above(f"{key} {quantity}", f"{where}, {text}", baseline, flags)
        for key, where, flags in _cases()
        for quantity, text, baseline in (
            ("rotation", "a plain refit's KL less tuned GAE's", 0),
            ("chosen reduction", "share of ΔCE that lesion's choice removes", 0.5),
        )
    ]
    return [
        *rows,
        *(
            below(f"planted {name}", f"Planted, {name}: the rotation's error over the fixed one's", 1)
            for name in CASES
        ),
        below("gap over bound", "Five mixtures, the largest gap over its bound", 1, exact=True),
        above("gap with shift", "Five mixtures, correlation of the gap with the second-moment shift", 0.9),
        above("excess with gap", "Five mixtures, correlation of the excess loss with the squared gap", 0.9),
    ]


def _cases() -> Iterator[tuple[str, str, str]]:
    """The start of a quantity's name, the same in words, and the flags that it needs."""
    for kind in KINDS:
        for shift, words in _SHIFTS.items():
            yield f"{kind} {shift}", f"{kind}, {words}", "--shift FILE" * (shift == "other")
