"""The paper's figures. Its main model has ten layers, and it gives the route cuts for one of five too."""

import math

from lesion.papers.claims import Claim, above, figure

PAPERS_MODEL = "Paper's model"
# The target, its position and layer, and R² in the trained and in the untrained model.
PROBES = (
    ("power", "B^D", 8, 0, 0.998, 0.913),
    ("quotient", "N / B^D", 8, 2, 0.960, 0.949),
    ("floor", "floor(N / B^D)", 8, 2, 0.960, 0.949),
    ("value", "the answer", 10, -1, 0.940, 0.447),
)
# The model's depth, from which end the route is cut, in how many layers, and the accuracy.
CUTS = (
    (10, "first", 1, 0.998),
    (10, "first", 2, 0.731),
    (10, "first", 3, 0.559),
    (10, "first", 10, 0.321),
    (10, "last", 6, 0.998),
    (10, "last", 8, 0.910),
    (10, "last", 9, 0.351),
    (5, "first", 1, 0.999),
    (5, "first", 2, 0.645),
    (5, "first", 3, 0.424),
    (5, "last", 3, 0.866),
    (5, "last", 4, 0.352),
)
# The paper's accuracy intact and with D's route cut in every layer, and that of always answering 00.
_INTACT, _ALL_CUT, _CHANCE = 0.9983, 0.321, 1 / 3


def claims(model: str) -> list[Claim]:
    """`model` starts the name of each quantity."""

    def claim(key: str, text: str, value: float, baseline: float, up_to: float = math.nan) -> Claim:
        return figure(f"{model} {key}", text, value, baseline, "--full", up_to=up_to)

    rows = [claim("accuracy", "Exact answers on held-out numbers and bases", _INTACT, _CHANCE)]
    for key, text, position, layer, trained, untrained in PROBES:
        where = f"R² of {text} at position {position}, {'the last layer' if layer < 0 else f'layer {layer}'}"
        rows += [claim(f"{key} score", where, trained, 0)]
        rows += [claim(f"{key} untrained", f"{where}, untrained", untrained, 0)]
    for depth, end, n, value in CUTS:
        text = f"Accuracy with D's route cut in the {end} {n} of {depth} layers"
        baseline = _ALL_CUT if value >= round(_INTACT, 3) else _INTACT
        rows.append(
            figure(f"{model} cut {end} {n} of {depth}", text, value, baseline, "--full" * (depth > 5))
        )
    found_at = "Accuracy with the routes found at a threshold of"
    return [
        *rows,
        *(claim(f"patch {x.lower()} kept", f"Own answers under a donor's {x}", 1, 0) for x in "NB"),
        claim("patch d donor", "The donor's answers under a donor's D", 0.9984, 0),
        claim("routes 0.02 accuracy", "Accuracy with the sparse routes alone", 0.934, _CHANCE),
        claim("routes 0.02 edges", "The sparse routes' share of the edges", 0.2, 1),
        *(claim(f"routes {x} accuracy", f"{found_at} {x}", 0.79, _CHANCE, 0.84) for x in (0.01, 0.05)),
        claim("routes into d", "Routes from N's or B's digits into D's", 0, 1),
        claim("routes into answer", "Of N, B and D, those with a route of their own to the answer", 3, 0),
    ]


def checks(model: str) -> list[Claim]:
    text = "Share of the accuracy that lesion's route circuit keeps"
    return [above(f"{model} circuit kept", text, 0.9)]
