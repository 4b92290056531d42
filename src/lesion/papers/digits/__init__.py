"""Represented is not computed: a transformer that extracts digits in any base."""

from pathlib import Path

from lesion.papers.claims import Claim, measured_on
from lesion.papers.digits import analyses, reported, training
from lesion.papers.options import ReproduceOptions
from lesion.papers.run import Reproduction

PAPER = "Darade and Thorat (arXiv 2605.22488)"
SHIPPED = Path(__file__).with_name("model")


def claims(options: ReproduceOptions) -> list[Claim]:
    stand_in = "" if options.full else options.model or "lesion's small model"
    if options.epochs:
        stand_in = (
            f"one model of the paper's size, trained for {options.epochs:,} of its {training.EPOCHS:,} epochs"
        )
    return measured_on(stand_in, reported.claims(_label(options)))


def checks(options: ReproduceOptions) -> list[Claim]:
    return reported.checks(_label(options))


def measure(run: Reproduction) -> None:
    epochs = run.options.epochs or training.EPOCHS * run.full
    recipe = training.papers_recipe(epochs) if epochs else training.SMALL
    for seed in range(run.seed, run.seed + (3 if run.full else 1)):
        name = run.options.model or str(SHIPPED)
        if epochs or run.options.train:
            name = str(training.train(recipe, seed, Path("runs"), run.device, run.progress))
        # The folder where lesion is installed is no part of a result that others may see.
        model = run.load(name, "lesion's small digit model" if name == str(SHIPPED) else None)
        analyses.measure(run.log.under(_label(run.options), seed=seed), model, run.progress.shown)


def _label(options: ReproduceOptions) -> str:
    return reported.PAPERS_MODEL if options.full or options.epochs else options.model or "Small model"
