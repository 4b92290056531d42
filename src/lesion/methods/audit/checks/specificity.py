"""Does ordinary text need the circuit much more than it needs any such units?"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lesion.data.circuits.edge_names import Edge
from lesion.engine.forward.edits import ablate
from lesion.methods.audit.ablator import Units
from lesion.methods.audit.circuit import Audit
from lesion.methods.audit.finding import some
from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, Check, verdict_of
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.part import PartialResult
from lesion.stats import sequential
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate
from lesion.units import Target

# The share of what the model knows about text that a circuit may cost, beyond what random units do.
_ALLOWED = 0.2
# In nats, for a model that knows next to nothing about the text.
_LEAST_ALLOWED = 0.05
_RANDOM_SETS = (3, 6, 12)
Rises = Callable[[Sequence[Units]], Floats]


def specific(audit: Audit) -> Check:
    """The effect is the rise in loss without the circuit, in nats a token."""
    collateral, controls, bootstrap = audit.collateral, audit.controls, audit.collateral.bootstrap
    own, *random = map(_on_any_text, (audit.units, *controls.sets))
    loss, known, rises = _on_text(audit, [own, *random])
    given = audit.options.bands.get("specific")
    allowed = given[1] if given else max(_ALLOWED * known, _LEAST_ALLOWED)
    for count in _RANDOM_SETS:
        values = rises([own, *filter(None, random[:count])])
        effect, control, *_ = *beside_controls(values, bootstrap, controls), Estimate()
        # Random units that happen to help are no reason to ask more of the circuit.
        usual = control.value if control.value > 0 and not given else 0
        excess = effect.minus(control, bootstrap) if usual else effect
        if verdict_of(sequential.early(excess, bootstrap), (-math.inf, allowed)) != INCONCLUSIVE:
            break
    verdict = verdict_of(excess, (-math.inf, allowed))
    general = list(_general(rises, own, allowed)) if verdict == FAIL else []
    text = "ordinary text" if collateral.source == "given" else "the model's own text"
    reading = (
        f"Without the circuit{' at any position' * any(u.at for u in audit.units)}, the loss on {text} rises "
        f"by {max(effect.value, 0):.2f} from {loss:.2f} nats a token"
        + f", and without random {audit.ablator.noun}s by {max(control.value, 0):.2f}" * (len(values) > 1)
        + f". A pass allows a rise of {usual + allowed:.2f}."
    )
    advice = "Many members serve other text a little. Do not call the circuit this task's own."
    if general:
        advice = f"All text needs {some(general)}. Limit the claim to the other members, or drop it."
    names = [str(unit) for unit in audit.units if replace(unit, at=None) in general]
    part = PartialResult({"text_source": collateral.source, "general": names})
    more = "Give more ordinary text with --text, since the interval reaches across the threshold."
    drawn, band = values[1:].mean(1).tolist(), (-math.inf, usual + allowed)
    return Check(verdict, reading, more, effect, control, band, part, drawn=drawn).advised(advice)


def _on_any_text(members: Units) -> list[Target]:
    """Ordinary text has no spans. Edges from the input stay, as the embeddings do for a circuit of units."""
    kept = (unit for unit in members if not isinstance(unit, Edge) or unit.writer)
    return list(dict.fromkeys(replace(unit, at=None) for unit in kept))


def _on_text(audit: Audit, sets: Sequence[Units]) -> tuple[float, float, Rises]:
    """The intact loss, its rise with everything ablated, and a way to get [sets, windows] other rises."""
    ablator, collateral = audit.ablator, audit.collateral
    ablator.make_room()
    points = ablator.sources([ablator.everything, *(unit for units in sets for unit in units)])
    replacement = collateral.on_text(ablator.replacement, points)
    losses: dict[frozenset[Target], Floats] = {}

    def rises(wanted: Sequence[Units]) -> Floats:
        keys = [frozenset(units) for units in ([], *wanted)]
        if new := [key for key in dict.fromkeys(keys) if key not in losses]:
            found = ablator.losses(collateral, replacement, [ablate(list(key), replacement) for key in new])
            losses.update(zip(new, found, strict=True))
        return np.stack([losses[key] - losses[keys[0]] for key in keys[1:]])

    known = float(rises([[ablator.everything]]).mean())
    return float(losses[frozenset()].mean()), known, rises


def _general(rises: Rises, units: Units, allowed: float) -> Iterator[Target]:
    """The members that cost more than is allowed by themselves, found by halving."""
    if rises([units]).mean() > allowed:
        half = len(units) // 2
        if half:
            yield from (u for each in (units[:half], units[half:]) for u in _general(rises, each, allowed))
        else:
            yield units[0]
