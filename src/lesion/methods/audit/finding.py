"""Say in plain words what an audit found."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, SKIPPED, Check
from lesion.methods.common.dataset import Dataset
from lesion.units import HOLDERS, NOUNS, Kind, Target, join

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
    counts = Counter(unit.kind for unit in circuit)
    return join(f"{n:,} {NOUNS[kind]}{'s' * (n > 1)}" for kind, n in sorted(counts.items()))


def describe(checks: Mapping[str, Check], circuit: Collection[Target], proposed: bool) -> str:
    named = {
        verdict: [name for name, check in checks.items() if check.verdict == verdict]
        for verdict in (FAIL, INCONCLUSIVE, PASS)
    }
    subject = f"The {'proposed ' * proposed}circuit of {counted(circuit)}"
    made = sum(check.verdict != SKIPPED for check in checks.values())
    unmade = [name for name, check in checks.items() if check.verdict == SKIPPED and not check.owed]
    untested = [f"Not tested: {join(unmade)}."] if unmade else []
    if overall(checks) == PASS:
        return " ".join(
            [f"{subject} passes {join(named[PASS]) if unmade else f'all {made} checks'}.", *untested]
        )
    if named[FAIL]:
        count = f"{len(named[FAIL])} of {made} checks: " * (made > 1)
        sentences = [f"{subject} fails {count}{join(named[FAIL])}."]
    else:
        sentences = [f"{subject} fails no check, but the claim is still open."]
    if named[INCONCLUSIVE]:
        sentences.append(f"The evidence is inconclusive on {join(named[INCONCLUSIVE])}.")
    if named[PASS]:
        sentences.append(f"It passes {join(named[PASS])}.")
    return " ".join(sentences + untested + list(dict.fromkeys(c.reading for c in checks.values() if c.owed)))


def left_intact(kinds: Sequence[Kind], circuit: Collection[Target], dataset: Dataset) -> str:
    """What running the circuit alone ablates, and what it does not."""
    intact = ["the embeddings and norms"]
    branches = {HOLDERS.get(kind, kind) for kind in kinds}
    intact += ["every head"] * (HOLDERS.get(Kind.HEADS, Kind.HEADS) not in branches)
    intact += ["every MLP"] * (Kind.MLP_OUT not in branches)
    intact += ["the dictionary's error"] * (Kind.FEATURES in kinds)
    spans = ", and so is each member outside its span" * any(unit.at for unit in circuit)
    return (
        f"When the circuit runs alone, every other {join(NOUNS[kind] for kind in kinds)} is "
        f"{_ABLATED[dataset.ablation, dataset.reference]}{spans}. Left intact: {join(intact)}."
    )
