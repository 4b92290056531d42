"""Run one paper's protocol, and gather the result."""

from importlib import import_module

from lesion.papers.protocol import Run
from lesion.papers.tables import judge_checks, judge_claims, summarise
from lesion.results.provenance import provenance
from lesion.results.result import Result


def reproduce(name: str, run: Run) -> Result:
    """`name` is a module here with `PAPER`, `claims(run)`, `checks(run)` and `measure(run)`."""
    paper = import_module(f"lesion.papers.{name}")
    paper.measure(run)
    claims = judge_claims(name, paper.claims(run), run.log)
    checks = judge_checks(name, paper.checks(run), run.log)
    texts = {
        role: run.texts[role].path if role in run.texts else None for role in ("text", "eval_text", "shift")
    }
    inputs = {role: corpus.digest for role, corpus in run.texts.items()}
    return Result(
        kind="reproduce",
        summary=summarise(name, paper.PAPER, claims, checks),
        settings={"name": name, "full": run.full, "model": run.model}
        | texts
        | {"text_column": run.text_column, "data": run.data, "train": run.train, "seed": run.seed},
        provenance=provenance(run.loaded[0], inputs, run.seed) | {"models": run.loaded},
        warnings=list(dict.fromkeys(run.log.warnings)),
        tables={"claims": claims, "checks": checks, "measurements": run.log.table()},
    )
