"""Does a dictionary hold on new text as well as on the text that it was trained on?"""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries.codes import Decoder, Encoded, Values
from lesion.methods.adaptation import geometry
from lesion.methods.common.fidelity import Estimates, HeldOut, table_row
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import LEVEL, Floats
from lesion.stats.estimate import Estimate

MARGIN = 1.25
"""The error or the KL must grow by this factor to count as a loss of fidelity."""
USELESS = 0.8
"""With this much of the reference's variance unexplained, a dictionary has no fidelity to keep."""
POOR_PROXY = 0.25
"""With this KL on a proxy, in nats, the proxy may be as far from the dictionary's domain as the new text."""
# Below this, an error or a KL is rounding.
_ROUNDING = 1e-6
_GROUPS = 8
_WORST = 20
_CONTEXT = 10


@dataclass(frozen=True)
class Domain:
    """The new text or the reference, with the dictionary's codes and fidelity on it."""

    held_out: HeldOut
    encoded: Encoded
    fidelity: Estimates
    """The unchanged dictionary's comes first."""


def diagnose(text: Domain, reference: Domain, decoder: Decoder, rank: int, *, proxy: bool) -> PartialResult:
    domains, axes = {"text": text, "reference": reference}, geometry.decoder_axes(decoder.directions)
    # Sampling noise widens a gap, so both are measured on equally many tokens.
    count, width = min(len(domain.held_out.windows) for domain in domains.values()), len(decoder.bias)
    targets = [
        domain.encoded.targets.reshape(len(domain.held_out.windows), -1, width)[:count]
        for domain in domains.values()
    ]
    rows = [
        {"domain": name}
        | table_row(domain.fidelity, 0)
        | _gap(values, axes, rank)
        | {"active": float(domain.encoded.firing_rates().sum())}
        for (name, domain), values in zip(domains.items(), targets, strict=True)
    ]
    summary: dict[str, Any] = {"rank": rank, "gap": rows[0]["gap"], "gap_reference": rows[1]["gap"]}
    summary |= {"gap_chance": geometry.chance_gap(rank, width)} | _shift(*targets)
    for name in ("fvu", "delta_ce", "kl"):
        summary |= {name: rows[0][name], f"{name}_reference": rows[1][name]}
    ratios = {name: _growth(text, reference, name) for name in ("fvu", "kl")}
    for name, ratio in ratios.items():
        summary |= ratio.columns(f"{name}_ratio")
    alike = all(ratio.high < MARGIN for ratio in ratios.values())
    at_home = summary["fvu_reference"] < USELESS and not (proxy and summary["kl_reference"] > POOR_PROXY)
    verdict = "holds" if alike and at_home else "inconclusive"
    if any(ratio.value > MARGIN and ratio.low > 1 for ratio in ratios.values()):
        verdict = "degraded"
    features = pd.DataFrame({"feature": [f"F{index}" for index in range(len(decoder.directions))]}).assign(
        **{f"rate_{name}": domain.encoded.firing_rates() for name, domain in domains.items()}
    )
    return PartialResult(
        {"verdict": verdict, "diagnosis": summary}, {"diagnosis": pd.DataFrame(rows), "features": features}
    )


def _growth(text: Domain, reference: Domain, name: str) -> Estimate:
    """The text's value over the reference's. The side with less evidence decides the interval's width."""
    above, below = text.fidelity[name][0], reference.fidelity[name][0]
    fewer = min(text.held_out, reference.held_out, key=lambda held_out: held_out.n_independent)
    value = max(above.value, _ROUNDING) / max(below.value, _ROUNDING)
    return Estimate.of(value, above.draws.clip(_ROUNDING) / below.draws.clip(_ROUNDING), fewer.bootstrap)


def _gap(targets: Values, axes: Floats, rank: int) -> dict[str, float]:
    """`targets` is [windows, tokens, width]. The interval is a jackknife's, over runs of windows."""

    def measure(windows: Values) -> float:
        return geometry.gap(axes, geometry.active_axes(windows.reshape(-1, windows.shape[2])), rank)

    groups = np.array_split(np.arange(len(targets)), min(_GROUPS, len(targets)))
    value, others = measure(targets), [measure(np.delete(targets, group, 0)) for group in groups]
    margin = float(stdtrit(len(groups) - 1, (1 + LEVEL) / 2) * np.std(others) * np.sqrt(len(groups) - 1))
    return {"gap": value, "gap_low": max(value - margin, 0), "gap_high": value + margin}


def _shift(text: Values, reference: Values) -> dict[str, float]:
    """The distance between the second moments over the reference's size, and what sampling alone gives."""

    def moment(windows: Values) -> Floats:
        rows = windows.reshape(-1, windows.shape[2])
        return geometry.second_moment(rows) / len(rows)

    size = np.linalg.norm(base := moment(reference))
    halves = [np.linalg.norm(moment(side[::2]) - moment(side[1::2])) for side in (text, reference)]
    return {
        "shift": float(np.linalg.norm(moment(text) - base) / size),
        "shift_floor": float(np.linalg.norm(halves) / 2 / size),
    }


def worst_tokens(domain: Domain, decoder: Decoder, encoder: Encoder) -> pd.DataFrame:
    """The kinds of token that add most error beyond the mean token's, each with its worst occurrence."""
    windows = domain.held_out.windows
    errors = domain.encoded.errors(decoder) / domain.encoded.deviations().mean()
    cells = pd.DataFrame({"token": np.array(windows)[:, 1:].ravel(), "error": errors})
    kinds = cells.groupby("token")["error"].agg(["size", "mean", "idxmax"])
    kinds = kinds.assign(excess=kinds["size"] * (kinds["mean"] - errors.mean())).nlargest(_WORST, "excess")
    rows = []
    for count, mean, cell in kinds[["size", "mean", "idxmax"]].to_numpy().tolist():
        window, position = divmod(int(cell), len(windows[0]) - 1)
        context = windows[window][max(0, position + 2 - _CONTEXT) : position + 2]
        pieces = json.dumps(encoder.pieces(context), ensure_ascii=False)
        share = count * mean / (errors.sum() or 1)
        rows.append((encoder.pieces(context[-1:])[0], int(count), mean, share, pieces))
    return pd.DataFrame(rows, columns=["token", "count", "error", "share", "context"])
