"""Say in plain words what an audit found."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from lesion.data.circuits.edge_names import Edge
from lesion.engine.model.model import Model
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, SKIPPED, Check
from lesion.methods.common.dataset import Dataset
from lesion.units import HOLDERS, NOUNS, Kind, Target, join

_PROPERTIES = ("necessary", "sufficient", "faithful", "complete", "minimal", "specific", "robust")
"""The checks whose names say what a circuit is."""
_SHOWN = 6
_ABLATED = {
    ("zero", None): "set to zero",
    ("mean", "prompts"): "replaced by its mean over the prompts",
    ("mean", "counterfactuals"): "replaced by its mean over the counterfactuals",
    ("resample", "prompts"): "replaced by its output on another prompt",
    ("resample", "counterfactuals"): "replaced by its output on the counterfactual",
}


def overall(checks: Mapping[str, Check]) -> str:
    """A check that could not be made leaves the claim open. One that was not wanted does not."""
    verdicts = {check.verdict for check in checks.values()}
    if FAIL in verdicts:
        return FAIL
    unsettled = INCONCLUSIVE in verdicts or PASS not in verdicts or any(c.owed for c in checks.values())
    return INCONCLUSIVE if unsettled else PASS


def counted(circuit: Collection[Target]) -> str:
    """`3 heads and 1 MLP`."""
    counts = Counter(map(_noun, sorted(circuit, key=lambda unit: unit.kind)))
    return join(f"{n:,} {noun}{'s' * (n > 1)}" for noun, n in counts.items())


def _noun(unit: Target) -> str:
    return "edge" if isinstance(unit, Edge) else NOUNS[unit.kind]


def others(kinds: Sequence[Kind], circuit: Collection[Target]) -> str:
    """What is ablated when the circuit runs alone: every other `head and MLP`."""
    return "edge" if any(isinstance(unit, Edge) for unit in circuit) else join(NOUNS[kind] for kind in kinds)


def some(units: Sequence[Target], unnamed: int = 0, noun: str = "unit") -> str:
    """A list that fits in a sentence."""
    shown = units[:_SHOWN] if len(units) + unnamed > _SHOWN + 1 else units
    more = len(units) + unnamed - len(shown)
    return join([*shown, *[f"{more} {'more' if shown else noun + 's' * (more > 1)}"] * bool(more)])


def describe(checks: Mapping[str, Check], circuit: Collection[Target], proposed: bool) -> str:
    """What holds and what does not, and then the two numbers that say most."""
    holds, fails, unsure = (
        [name for name, check in checks.items() if check.verdict == verdict and name in _PROPERTIES]
        for verdict in (PASS, FAIL, INCONCLUSIVE)
    )
    unsure += [name for name, c in checks.items() if c.verdict == INCONCLUSIVE and name not in _PROPERTIES]
    subject = f"The {'proposed ' * proposed}circuit of {counted(circuit)}"
    lacks = "not " + " or ".join(join(fails).rsplit(" and ", 1)) if fails else ""
    if holds or fails:
        sentences = [f"{subject} is {', but '.join(filter(None, [join(holds) if holds else '', lacks]))}."]
    else:
        sentences = [f"{subject} is neither confirmed nor refuted."]
    for verdict, verb in ((FAIL, "fails"), (PASS, "passes")):
        names = [name for name, c in checks.items() if c.verdict == verdict and name not in _PROPERTIES]
        names = [name for name in names if (name, verdict) != ("competent", PASS)]
        sentences += [f"It {verb} {join(names)}."] if names else []
    sentences += [f"The evidence is inconclusive on {join(unsure)}."] if unsure else []
    sentences += [f"{shares[0].upper()}{shares[1:]}."] if (shares := _shares(checks)) else []
    unmade = [name for name, check in checks.items() if check.verdict == SKIPPED and not check.owed]
    sentences += [f"Not tested: {join(unmade)}."] if unmade else []
    return " ".join(sentences + list(dict.fromkeys(c.reading for c in checks.values() if c.owed)))


def _shares(checks: Mapping[str, Check]) -> str:
    kept, lost, clauses = checks["sufficient"], checks["necessary"], []
    if kept.verdict != SKIPPED:
        clauses.append(f"alone it keeps {kept.effect} of the behaviour")
    if lost.verdict != SKIPPED:
        change = f"adds {-lost.effect}" if lost.effect.value < -0.0005 else f"takes away {lost.effect}"
        clauses.append(f"removing it {change}" + " of the behaviour" * (not clauses))
    return ", and ".join(clauses)


def repaired(checks: Mapping[str, Check], added: Sequence[Target], dropped: Sequence[Target]) -> str:
    """A sentence on the repaired circuit."""
    changes = [f"{some(units)} {verb}" for units, verb in ((added, "added"), (dropped, "dropped")) if units]
    return f"With {', and '.join(changes)}, {_shares(checks)}, on prompts that did not choose them."


def left_intact(kinds: Sequence[Kind], circuit: Collection[Target], dataset: Dataset, model: Model) -> str:
    """What running the circuit alone ablates, and what it does not."""
    intact = ["the norms" if others(kinds, circuit) == "edge" else "the embeddings and norms"]
    branches = {HOLDERS.get(kind, kind) for kind in kinds}
    intact += ["every head"] * (HOLDERS.get(Kind.HEADS, Kind.HEADS) not in branches)
    intact += ["every recurrent layer"] * model.anatomy.hybrid
    intact += ["every MLP"] * (Kind.MLP_OUT not in branches)
    intact += ["all of each MLP but its routing weights"] * (
        Kind.EXPERTS in kinds and Kind.NEURONS not in kinds
    )
    intact += ["the dictionary's error"] * (Kind.FEATURES in kinds)
    spans = ", and so is each member outside its span" * any(unit.at for unit in circuit)
    return (
        f"When the circuit runs alone, every other {others(kinds, circuit)} is "
        f"{_ABLATED[dataset.ablation, dataset.reference]}{spans}. Left intact: {join(intact)}."
    )
