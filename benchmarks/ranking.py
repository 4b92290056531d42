"""How well do the rankings find GPT-2's eight documented backup name movers?

.venv/bin/python benchmarks/ranking.py [paper] [task] [unseen] [each]
"""

import sys

import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

import lesion
from lesion.data.prompts.sources import PromptSet
from lesion.data.prompts.tasks import ioi
from lesion.units import parse_head

PRIMARY = ["L9H9", "L9H6", "L10H0"]
DOCUMENTED = {"L9H0", "L9H7", "L10H1", "L10H2", "L10H6", "L10H10", "L11H2", "L11H9"}
SEEDS = (1, 15, 22, 8)

# Kept for testing alone. Do not choose a score or a constant by its result on these.
UNSEEN = (
    "Then {A} and {B} drove to the {place}. {S} gave a {thing} to",
    "Because {A} and {B} were stuck at the {place}, {S} handed the {thing} to",
    "This morning {A} and {B} stopped by the {place}, where {S} gave a {thing} to",
    "Friends {A} and {B} spent an hour at the {place}. Later, {S} passed the {thing} to",
    "Although {A} and {B} had argued at the {place}, {S} still offered a {thing} to",
    "If {A} and {B} go to the {place}, {S} will give a {thing} to",
    "At the {place}, {A} and {B} picked up a {thing}. {S} decided to hand it to",
    "During their trip to the {place}, {A} and {B} got tired, so {S} gave the {thing} to",
    "It was raining when {A} and {B} arrived at the {place}, and {S} threw a {thing} to",
    "Every time {A} and {B} come back from the {place}, {S} gives a {thing} to",
    "In the story, {A} and {B} run to the {place} and {S} sells a {thing} to",
    "Soon after {A} and {B} finished lunch at the {place}, {S} returned the {thing} to",
)


def judge(model: lesion.Model, prompts: PromptSet | None = None, **options: object) -> dict[str, float]:
    result = lesion.find_backups(model, prompts, primary=PRIMARY, progress=False, **options)
    scores, named = result.tables["scores"], result.summary["backups"]
    truth = scores["unit"].isin(DOCUMENTED)
    rankings = {
        "rank": -scores["rank"],
        "growth": scores["growth"],
        "ratio": scores["ratio"],
        "single": scores["single"],
        "depth": scores["unit"].map(lambda unit: parse_head(unit).layer),
    }
    row = {f"AP {name}": average_precision_score(truth, values) for name, values in rankings.items()}
    row |= {f"AUC {name}": roc_auc_score(truth, values) for name, values in rankings.items()}
    row |= {"named": len(named), "documented": len(DOCUMENTED & set(named))}
    row["confirmed"] = result.summary["knockout"]["verdict"] == "confirmed"
    return row | {name: result.summary[name] for name in ("metric_clean", "metric_without_primary")}


def show(title: str, rows: dict[object, dict[str, float]]) -> None:
    table = pd.DataFrame(rows).astype(float)
    print(f"\n{title}\n{table.assign(mean=table.mean(axis=1)).round(5).to_string()}", flush=True)


def main(parts: list[str]) -> None:
    model = lesion.load("openai-community/gpt2")

    def unseen(seed: int, templates: tuple[str, ...]) -> PromptSet:
        return PromptSet(ioi(seed, model.tokenizer.encode, templates, size=96))

    if "unseen" in parts:
        show(
            "Unseen templates, by seed",
            {s: judge(model, unseen(s, UNSEEN), holdout=0, seed=s) for s in SEEDS},
        )
    if "paper" in parts:
        for title, exact in (("default search", False), ("exact", True)):
            rows = {s: judge(model, task="ioi-coax", holdout=0, exact=exact, seed=s) for s in SEEDS}
            show(f"The paper's protocol, {title}, by seed", rows)
    if "task" in parts:
        for ablation in ("zero", "mean", "resample"):
            rows = {s: judge(model, task="ioi", ablation=ablation, seed=s) for s in SEEDS}
            show(f"The ioi task, {ablation} ablation, by seed", rows)
    if "each" in parts:
        rows = {i: judge(model, unseen(i, (template,)), holdout=0) for i, template in enumerate(UNSEEN)}
        show("Each unseen template alone", rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["unseen", "paper", "task", "each"])
