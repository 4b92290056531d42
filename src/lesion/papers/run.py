"""Run one paper's protocol, and gather the result."""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.part import PartialResult
from lesion.papers.claims import Log
from lesion.papers.options import ReproduceOptions
from lesion.papers.tables import judge_checks, judge_claims, summarise
from lesion.results.result import Result


class Reproduction:
    """What a paper's `measure` is given: the options, a way to load models, and a log to write to."""

    def __init__(self, options: ReproduceOptions, load: Callable[[str], Model], device: str = "cpu") -> None:
        """`device` is where to train."""
        self.options, self._load, self.device = options, load, device
        self.seed, self.full, self.progress = options.seed, options.full, options.progress
        self.log = Log(options.seed)
        self.keywords: dict[str, Any] = {"seed": self.seed, "progress": self.progress.shown}
        """To pass on to any method."""
        self.loaded: list[dict[str, Any]] = []
        """What the result records about each model."""

    def load(self, name: str, called: str | None = None) -> Model:
        """`called` is its name in the result, if that is another."""
        model = self._load(name)
        self.loaded.append(model.describe() | {"name": called or model.name})
        return model

    def available(self, names: Iterable[str]) -> Iterator[tuple[str, Model]]:
        """One at a time. A gated or missing model must not cost the hours already spent on the others."""
        for name in names:
            try:
                model = self.load(name)
            except LesionError as error:
                self.log.warnings.append(f"{name} was skipped. {error}")
                continue
            yield name, model
            del model


def reproduce(options: ReproduceOptions, load: Callable[[str], Model], device: str = "cpu") -> Result:
    paper, run = import_module(f"lesion.papers.{options.name}"), Reproduction(options, load, device)
    paper.measure(run)
    claims = judge_claims(options.name, paper.claims(options), run.log)
    checks = judge_checks(options.name, paper.checks(options), run.log)
    summary = summarise(options.name, paper.PAPER, claims, checks)
    return PartialResult(
        summary,
        {"claims": claims, "checks": checks, "measurements": run.log.table()},
        run.log.warnings,
        inputs={role: corpus.digest for role, corpus in options.corpora.items()},
        provenance={"models": run.loaded},
    ).finish(options, run.loaded[0], summary["finding"])
