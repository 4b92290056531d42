"""The paper's figures, and the range in which each counts as reproduced."""

import math

from lesion.papers.claims import Claim, above, near
from lesion.papers.protocol import GPT2, Run

LARGER = {"google/gemma-2-2b": -0.329, "Qwen/Qwen3-8B-Base": -0.506}
# Without the penalty, and with a weight of 1.
_PENALTY = {
    "residual": (0.438, 0.333),
    "split-half distance": (0.017, 0.010),
    "unexplained variance": (0.222, 0.255),
    "cosine between seeds": (0.526, 0.428),
}


def claims(run: Run) -> list[Claim]:
    rows = [
        near("synthetic apart exponent", "Synthetic, exponent, eigenvalues apart", -0.5, 0.05),
        near("synthetic equal exponent", "Synthetic, exponent, two eigenvalues equal", -0.5, 0.05),
        Claim(
            "synthetic error over bound",
            "Synthetic, squared error over the Cramér–Rao bound",
            math.nan,
            (0.7, 1.4),
        ),
        above(
            "synthetic robust gain",
            "Synthetic, heavy tails, log2 of the gain from median of means: above 0",
            0,
        ),
        near(f"{GPT2} exponent", "GPT-2, exponent", -0.286),
        *(
            near(f"{name} exponent", f"{name}, exponent", own, flags=f"--model {name}")
            for name, own in LARGER.items()
        ),
        near(f"{GPT2} condition", "GPT-2, condition number of the eigenvectors", 78.7),
        above(f"{GPT2} kurtosis ratio", "GPT-2, largest kurtosis before lifting over that after: above 1", 1),
        near(
            "firing-rate residual ratio", "SAE residual over the spectral one, features by firing rate", 2.1
        ),
        near("variance residual ratio", "SAE residual over the spectral one, features by variance", 0.7),
    ]
    for name, (before, after) in _PENALTY.items():
        change = round(after / before - 1, 3)
        # Within half of the change, so that no change at all cannot pass.
        rows.append(
            near(f"penalty {name} change", f"Penalty, relative change in the {name}", change, abs(change) / 2)
        )
    rows += [
        near(
            "ioi components removed",
            "IOI, share of the logit difference removed by 8 principal components",
            0.6,
        ),
        near("ioi modes removed", "IOI, share of the logit difference removed by 8 modes", 0.25),
        above("ioi modes over random", "IOI, that share less the share for random directions: above 0", 0),
        near(
            "ioi lead shrinks",
            "IOI, the components' lead in predicting the next layer over that for the last",
            4.1,
        ),
        above("replicas ratio", "Seed replicas, distance over the floor: above 1", 1),
        above(
            "replicas ranking", "Distance to an untrained model over that to a replica: above 1", 1, ours=True
        ),
    ]
    if run.model not in (None, GPT2, *LARGER):
        text = f"{run.model}, exponent: between the reported ones, or near"
        rows.append(Claim(f"{run.model} exponent", text, math.nan, (-0.63, -0.21)))
    return rows
