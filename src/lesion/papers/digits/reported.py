"""The paper's figures. Layers are those of its model, which has ten."""

from lesion.papers.claims import Claim, near

PAPERS_MODEL, DEPTH = "Paper's model", 10
# The target, its position and layer, and R² in the trained and in the untrained model.
PROBES = (
    ("power", "B^D", 8, 0, 0.998, 0.913),
    ("quotient", "N / B^D", 8, 2, 0.960, 0.949),
    ("floor", "floor(N / B^D)", 8, 2, 0.960, 0.949),
    ("value", "the answer", 10, 9, 0.940, 0.447),
)
# From which end, how many layers, and the accuracy.
CUTS = (
    ("first", 1, 0.998),
    ("first", 2, 0.731),
    ("first", 3, 0.559),
    ("first", 10, 0.321),
    ("last", 6, 0.998),
    ("last", 8, 0.910),
    ("last", 9, 0.351),
)
_R2, _ACCURACY, _NEAR_ALL = 0.05, 0.1, 0.01


def claims(model: str, flags: str) -> list[Claim]:
    rows = [("accuracy", "exact answers on held-out numbers and bases", 0.9983, _NEAR_ALL)]
    for key, text, position, layer, trained, untrained in PROBES:
        where = f"{text} at position {position}, layer {layer} of {DEPTH}"
        rows += [(f"{key} score", f"R² of {where}", trained, _R2)]
        rows += [(f"{key} untrained", "the same, untrained", untrained, _R2)]
    rows += [
        (
            f"cut {end} {n}",
            f"accuracy with D's route cut in the {end} {n} of {DEPTH} layers",
            value,
            _ACCURACY,
        )
        for end, n, value in CUTS
    ]
    rows += [(f"patch {x.lower()} kept", f"own answers under a donor's {x}", 1, _NEAR_ALL) for x in "NB"]
    rows += [
        ("patch d donor", "the donor's answers under a donor's D", 0.9984, _NEAR_ALL),
        ("routes 0.02 accuracy", "accuracy with the sparse routes alone", 0.934, _ACCURACY),
        ("routes 0.02 edges", "their share of the edges", 0.2, _ACCURACY),
        # The paper gives 79 to 84% for the two together.
        ("routes 0.01 accuracy", "that accuracy at a threshold of 0.01", 0.815, _ACCURACY),
        ("routes 0.05 accuracy", "that accuracy at a threshold of 0.05", 0.815, _ACCURACY),
        ("routes into d", "routes from N's or B's digits into D's", 0, 0.5),
        ("routes into answer", "of N, B and D, those with a route of their own to the answer", 3, 0.5),
    ]
    return [
        near(f"{model} {key}", f"{model}: {text}", value, reach, flags) for key, text, value, reach in rows
    ]
