"""The paper's claims."""

import math

from lesion.papers.claims import Claim, above, near
from lesion.papers.protocol import Run

PAPER = "Lim et al. (arXiv 2605.21849)"
KINDS = ("SAE", "transcoder")
# nAOPC and nComp of a TopK SAE in layer 8 of GPT-2, on financial filings.
_FINANCE = {
    "fixed": (0.650, 0.667),
    "fine-tuned": (0.658, 0.687),
    "retrained": (0.715, 0.797),
    "GAE": (0.723, 0.809),
}
_SHIFTS = {"domain": "a new domain", "misleading": "misleading prompts", "other": "the other shift"}


def claims(run: Run) -> list[Claim]:
    """GAE has the paper's rank and penalties, unless it is called tuned."""
    rows = [
        near(
            f"SAE finance {method} {key}",
            f"SAE, financial text, {name}, {method}",
            value,
            flags="--eval-text FINANCE",
        )
        for method, values in _FINANCE.items()
        for key, name, value in zip(("naopc", "ncomp"), ("nAOPC", "nComp"), values, strict=True)
    ]
    for kind in KINDS:
        for shift, words in _SHIFTS.items():
            key, where, flags = f"{kind} {shift}", f"{kind}, {words}", "--shift FILE" * (shift == "other")
            rows += [
                above(
                    f"{key} GAE over fixed", f"{where}, GAE's nAOPC less the fixed one's: above 0", 0, flags
                ),
                above(
                    f"{key} GAE over trained",
                    f"{where}, GAE's nAOPC less the best trained baseline's: above 0",
                    0,
                    flags,
                ),
                above(
                    f"{key} rotation",
                    f"{where}, a plain refit's KL less tuned GAE's: above 0",
                    0,
                    flags,
                    ours=True,
                ),
                above(
                    f"{key} chosen reduction",
                    f"{where}, share of ΔCE that lesion's choice removes: above half",
                    0.5,
                    flags,
                    ours=True,
                ),
            ]
    rows += [
        near(
            "transcoder misleading GAE reduction",
            "transcoder, misleading prompts, share of ΔCE that GAE removes",
            0.93,
        ),
        above(
            "gap with shift", "Over five mixtures, correlation of the gap with the second-moment shift", 0.9
        ),
        Claim(
            "gap over bound",
            "Over five mixtures, the largest gap over its bound: at most 1",
            1,
            (-math.inf, 1),
        ),
        above(
            "excess with gap", "Over five mixtures, correlation of the excess loss with the squared gap", 0.9
        ),
    ]
    return rows + [
        above(
            f"{kind} {name} GAE over fixed",
            f"{kind}, attribution to {name}, GAE's less the fixed one's: above 0",
            0,
        )
        for kind in KINDS
        for name in ("nationalities", "first names")
    ]
