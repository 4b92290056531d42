"""Represented is not computed: a transformer that extracts digits in any base."""

from pathlib import Path

from lesion.errors import LesionError
from lesion.papers.claims import Claim, measured_on
from lesion.papers.digits import analyses, reported, training
from lesion.papers.protocol import Run

PAPER = "Darade and Thorat (arXiv 2605.22488)"
SHIPPED = Path(__file__).with_name("model")


def claims(run: Run) -> list[Claim]:
    stand_in = "" if run.full else run.model or "lesion's small model"
    return measured_on(stand_in, reported.claims(_label(run)))


def checks(_: Run) -> list[Claim]:
    return []


def measure(run: Run) -> None:
    if run.model and (run.full or run.train):
        raise LesionError("--full and --train make their own models. Leave out either them or --model.")
    recipe = training.FULL if run.full else training.SMALL
    for seed in range(run.seed, run.seed + (3 if run.full else 1)):
        name = run.model or str(SHIPPED)
        if run.full or run.train:
            name = str(training.train(recipe, seed, Path("runs"), run.device, run.progress))
        analyses.measure(run, run.load(name), _label(run), seed)


def _label(run: Run) -> str:
    return reported.PAPERS_MODEL if run.full else run.model or "Small model"
