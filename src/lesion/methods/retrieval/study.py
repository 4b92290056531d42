"""The stages of a retrieval study: detect, then validate and put to use."""

from dataclasses import dataclass, field

import pandas as pd

from lesion.engine.forward.runner import Runner
from lesion.methods.common.part import PartialResult
from lesion.methods.retrieval import cache, finding, validation
from lesion.methods.retrieval.materials import Side
from lesion.methods.retrieval.quiz import Marks, Quiz
from lesion.methods.retrieval.ranking import OURS, Rankings
from lesion.methods.retrieval.rescue import rescue
from lesion.methods.retrieval.scoring import score_replies
from lesion.methods.retrieval.shading import token_table
from lesion.progress import Progress
from lesion.units import Kind

_NOT_RUN = ("k", "accuracy_held_out", "accuracy_ablated", "specific", "kept", "questions", "cache", "rescue")


@dataclass
class RetrievalStudy:
    runner: Runner
    detecting: Side
    kind: Kind
    """What is ablated."""
    top: list[int]
    bare: bool
    keep_text: bool
    seed: int
    progress: Progress
    part: PartialResult = field(default_factory=PartialResult)
    """All that has been found so far."""

    def detect(self) -> Rankings | None:
        """None if the trials give nothing to rank."""
        runner, side, at = self.runner, self.detecting, self.progress.at
        marks = side.quiz.ask(runner, at("Asking the questions"))
        without = side.without.ask(runner, at("Asking without the needles")).right[0]
        n_passed, accuracy = int(marks.right.sum()), float(marks.right.mean())
        verdict = finding.obstacle(n_passed, accuracy, without.mean())
        summary = {"verdict": verdict or "not_validated", "heads": [], "accuracy": accuracy}
        summary |= {"accuracy_no_needle": float(without.mean()), "n_passed": n_passed}
        summary |= {"n_trials": len(without), "n_held_out": 0} | dict.fromkeys(_NOT_RUN)
        summary |= {"n_needles": len(set(side.quiz.needles)), "n_needles_held_out": 0}
        empty = {"unit": "str", "rank": "int64", "score": "float64", "low": "float64", "high": "float64"}
        tables = {
            "scores": pd.DataFrame(columns=list(empty)).astype(empty),
            "trials": self._trials(side, marks),
        }
        self.part = PartialResult(summary, tables)
        if verdict:
            return None

        scores, literal = score_replies(runner, side.quiz, marks, self.bare, at("Scoring every head")), None
        if side.literal:
            stage = at("Scoring the literal twins")
            literal = score_replies(
                runner, side.literal, side.literal.ask(runner, stage), self.bare, Progress()
            )
        rankings = Rankings(runner.model, scores, literal, self.seed)
        tables = rankings.tables(literal) | (
            {"tokens": token_table(side.quiz, rankings)} if self.keep_text else {}
        )
        warnings = []
        if "token_matching" not in rankings.means:
            warnings.append(
                "Token matching gives every head zero, as it does when answers are not in their needles. "
                "It was left out of the ablations."
            )
        self.part |= PartialResult(self._heads(rankings, self.top[0]), tables, warnings)
        return rankings

    def validate(
        self, rankings: Rankings, held: Side, controls: dict[str, Quiz], questions: Quiz | None
    ) -> Marks:
        """Gives the marks on the held-out trials."""
        ablator, at = (
            validation.Ablator(self.runner, self.kind, self.detecting.quiz.examples),
            self.progress.at,
        )
        curves, marks = validation.curves(
            ablator, held.quiz, rankings, self.top, at("Ablating on held-out needles")
        )
        summary, n = finding.judge(curves, len(held.trials)), len(held.trials)
        summary |= self._heads(rankings, summary["k"]) | {
            "n_held_out": n,
            "n_needles_held_out": len(set(held.quiz.needles)),
            "n_trials": self.part.summary["n_trials"] + n,
        }
        patched = validation.patching_effects(
            self.runner, held.quiz, held.without, self.seed, at("Patching each layer")
        )
        tables = {
            "ablation": curves,
            "layers": self.part.tables["layers"].assign(**patched),
            "trials": pd.concat([self.part.tables["trials"], self._trials(held, marks)], ignore_index=True),
        }
        if others := ({"literal": held.literal} if held.literal else {}) | controls:
            tables["specificity"] = validation.specificity(ablator, others, curves, rankings, self.progress)
            summary |= finding.judge_controls(tables["specificity"], summary["k"])
        if questions:
            tables["questions"], _ = validation.curves(
                ablator, questions, rankings, self.top, at("Ablating on your questions")
            )
            rows = tables["questions"].query(f"k in (0, {summary['k']})")
            summary["questions"] = dict(zip(rows["ranking"], rows["accuracy"].tolist(), strict=True))
        warnings = []
        if mismatched := rankings.random(summary["k"])[1]:
            warnings.append(
                f"The top {summary['k']} heads fill their layers, so {mismatched} of each random set came "
                "from the nearest layers instead."
            )
        self.part |= PartialResult(summary, tables, warnings)
        return marks

    def compress(self, rankings: Rankings, held: Side) -> dict[str, object]:
        """Gives the masks."""
        part, masks = cache.compress(
            self.runner, held.quiz, rankings, self.progress.at("Compressing the cache")
        )
        self.part |= part
        return masks

    def rescue(self, rankings: Rankings, held: Side, marks: Marks) -> None:
        k = self.part.summary["k"]
        self.part |= rescue(self.runner, held.quiz, marks.right[0], rankings, k, self.bare, self.progress)

    def _heads(self, rankings: Rankings, k: int) -> dict[str, object]:
        return {"heads": [str(head) for head in rankings.top(OURS, k)]}

    def _trials(self, side: Side, marks: Marks) -> pd.DataFrame:
        table = side.table(marks, keep_text=self.keep_text)
        table.insert(0, "held_out", side is not self.detecting)
        if side is not self.detecting:
            table["needle_number"] += self.part.summary["n_needles"]
        return table
