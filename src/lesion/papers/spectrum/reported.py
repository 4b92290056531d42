"""The paper's figures, and lesion's checks."""

from lesion.papers.claims import Claim, above, below, figure, measured_on
from lesion.papers.options import GPT2, ReproduceOptions
from lesion.papers.spectrum.systems import LADDER

LARGER = {"google/gemma-2-2b": -0.329, "Qwen/Qwen3-8B-Base": -0.506}
# Without the penalty, and with a weight of 1.
_PENALTY = {
    "residual": (0.438, 0.333),
    "split-half distance": (0.017, 0.010),
    "unexplained variance": (0.222, 0.255),
    "cosine between seeds": (0.526, 0.428),
}
_TEXT = "--text FILE"


def claims(options: ReproduceOptions) -> list[Claim]:
    removed = "IOI, share of the logit difference removed by 8"
    lead = "IOI, the components' lead at the next layer over that at the last"
    fitted = [
        figure(f"{GPT2} exponent", "GPT-2, exponent", -0.286, 0, _TEXT),
        *(
            figure(f"{name} exponent", f"{name}, exponent", exponent, 0, f"--model {name} {_TEXT}")
            for name, exponent in LARGER.items()
        ),
        below(
            f"{GPT2} error over theorem",
            "GPT-2, largest 95% error over Theorem 6.1's bound",
            1,
            _TEXT,
            exact=True,
        ),
        figure(f"{GPT2} condition", "GPT-2, condition number of the eigenvectors", 78.7, 1, _TEXT),
        above(f"{GPT2} kurtosis ratio", "GPT-2, largest kurtosis before lifting over that after", 1, _TEXT),
        figure("ioi components removed", f"{removed} principal components", 0.6, 0, _TEXT),
        figure("ioi modes removed", f"{removed} modes", 0.25, 0, _TEXT),
        above("ioi modes over random", "IOI, the modes' share less that of random directions", 0, _TEXT),
        figure("ioi lead shrinks", lead, 4.1, 1, _TEXT),
    ]
    saes = [
        figure("firing-rate residual ratio", "SAE residual over the spectral one, by firing rate", 2.1, 1),
        figure("variance residual ratio", "SAE residual over the spectral one, by variance", 0.7, 1),
    ]
    for name, (before, after) in _PENALTY.items():
        change = round(after / before - 1, 3)
        saes.append(figure(f"penalty {name} change", f"Penalty, relative change in the {name}", change, 0))
    replicas = [below("replicas ratio", "Seed replicas are not told apart: distance over the floor", 1)]
    return [
        *measured_on(options.text_stand_in, fitted),
        *measured_on("briefly trained SAEs", saes),
        *measured_on("small byte-level models", replicas),
    ]


def checks(options: ReproduceOptions) -> list[Claim]:
    rows = [
        figure("synthetic apart exponent", "Synthetic, exponent, eigenvalues apart", -0.5, 0),
        figure("synthetic equal exponent", "Synthetic, exponent, two eigenvalues equal", -0.5, 0),
        figure("synthetic error over bound", "Synthetic, squared error over the Cramér–Rao bound", 1, 0),
        below("synthetic error over theorem", "Synthetic, largest error over Theorem 6.1's bound", 1),
        *(figure(f"ladder {name}", f"Planted, exponent, {name}", -0.5, 0) for name in LADDER),
        above("synthetic robust gain", "Synthetic, heavy tails, log2 of the gain from median of means", 0),
        above("replicas ranking", "Distance to an untrained model over that to a replica", 1),
    ]
    if (name := options.model) not in (None, GPT2, *LARGER):
        rows.append(below(f"{name} exponent", f"{name}, exponent", 0, f"--model {name}"))
    return rows
