"""The stages of a probe: decode, test the use, and trace the routes."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import Runner, running
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.probes import causal, verdicts
from lesion.methods.probes.changes import Planner
from lesion.methods.probes.decoding import Decoded, decode
from lesion.methods.probes.places import LAST, Position
from lesion.methods.probes.split import Side
from lesion.methods.probes.stream import Values, residuals
from lesion.methods.probes.untrained import untrained
from lesion.methods.probes.variables import Variable
from lesion.progress import Progress


@dataclass
class ProbeStudy:
    examples: list[Example]
    target: Variable
    layers: list[int]
    positions: list[Position]
    sides: tuple[Side, Side | None]
    progress: Progress
    part: PartialResult = field(default_factory=PartialResult)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    def untrained_values(self, model: Model) -> Values | None:
        try:
            blank = untrained(model, self.sides[0].seed)
        except LesionError as error:
            self.part |= PartialResult(warnings=[f"The untrained control was skipped. {error}"])
            return None
        with running(blank) as runner:
            return self._values(runner, "Running an untrained model")

    def decode(self, runner: Runner, blank: Values | None) -> tuple[Values, Decoded]:
        values, stage = self._values(runner, "Running the prompts"), self.progress.at("Fitting probes")
        decoded = decode(
            values, blank, self.examples, self.layers, self.positions, self.target, self.sides, stage
        )
        self.arrays["shuffled"] = decoded.shuffled
        if decoded.threshold > verdicts.BLUNT:
            weak = f"Shuffled labels reach an R² of {decoded.threshold:.2f}, so weaker probes go unseen."
            self.part |= PartialResult(warnings=[f"{weak} Add prompts, or groups of them."])
        return values, decoded

    def test(
        self,
        runner: Runner,
        values: Values,
        decoded: Decoded,
        planner: Planner,
        margin: float,
        all_sites: bool,
    ) -> None:
        sites, at = decoded.table, self.progress.at
        cells = [(layer, position) for layer in self.layers for position in self.positions]
        flat = values.reshape(len(cells), *values.shape[2:])
        last = next((position.name for position in self.positions if position.is_last), None)
        plans = {
            sites["site"][i]: planner.at_site(cells[i], flat[i])
            for i in causal.choose(sites, last, all_sites)
        }
        represented = {cells[i]: flat[i] for i in np.flatnonzero(sites["represented"])}
        plans[verdicts.ACROSS] = planner.across_layers(
            runner, self.examples, represented, decoded.threshold, at("Erasing across layers")
        )
        top, held = runner.model.n_layers - 1, planner.held
        final = flat[-1] if cells[-1][0] == top and cells[-1][1].is_last else None
        output = planner.whole(
            top, LAST, residuals(runner, self.examples, [top], [LAST])[0, 0] if final is None else final
        )
        testing = [self.examples[row] for row in held.rows]
        part, self.arrays["effects"] = causal.run_plans(
            runner,
            testing,
            plans,
            output,
            planner,
            margin,
            at(f"Testing {len(plans) - 1} sites"),
        )
        self.arrays |= {"rows": (rows := planner.inputs[held.rows]), "donors": rows[planner.donors]}
        self.part |= part

    def conclude(self, decoded: Decoded, margin: float) -> None:
        effects = self.part.tables.get("effects")
        sites = verdicts.with_verdicts(decoded.table, effects, decoded.threshold)
        row = sites.iloc[int(sites["score"].argmax())]
        numbers = ("score", "held_out_score", "accuracy", "untrained", "tokens")
        best = {"site": row["site"], "learned": bool(row["learned"])}
        best |= {name: None if math.isnan(row[name]) else float(row[name]) for name in numbers}
        small = margin * self.part.summary.get("reference", 0)
        summary = verdicts.overall(sites, effects, small) | {
            "best": best,
            "shuffled_best": decoded.threshold,
            "n_sites": len(sites),
            "n_represented": int(sites["represented"].sum()),
            "n_tested": int(sites["share"].count()),
            "used_at": sites["site"][sites["verdict"] == verdicts.USED].tolist(),
        }
        self.part = PartialResult(summary, {"sites": sites}) | self.part

    def _values(self, runner: Runner, stage: str) -> Values:
        places = [position.token for position in self.positions]
        values = residuals(runner, self.examples, self.layers, places, self.progress.at(stage))
        check_finite(values.sum(-1, dtype=np.float64))
        return values
