"""Run one paper's protocol, and gather the result."""

from importlib import import_module

from lesion.papers.claims import FAILED, NOT_RUN, REPRODUCED, judge
from lesion.papers.protocol import Run
from lesion.results.provenance import provenance
from lesion.results.result import Result


def reproduce(name: str, run: Run) -> Result:
    """`name` is a module here with `PAPER`, `claims(run)` and `measure(run)`."""
    paper = import_module(f"lesion.papers.{name}")
    claims = paper.claims(run)
    paper.measure(run)
    table = judge(name, claims, run.log)
    theirs, ours = (table["status"][table["reported"].isna() == own] for own in (False, True))
    good, bad, left = (int((theirs == status).sum()) for status in (REPRODUCED, FAILED, NOT_RUN))
    finding = (
        f"Of {len(theirs)} claims about {name} from {paper.PAPER}, {good} reproduced within their tolerance, "
        f"{bad} did not, and {left} {'was' if left == 1 else 'were'} not run at this scale."
    )
    if tried := int((ours != NOT_RUN).sum()):
        finding += f" Of lesion's own further checks, {(ours == REPRODUCED).sum()} of {tried} passed."
    texts = {
        role: run.texts[role].path if role in run.texts else None for role in ("text", "eval_text", "shift")
    }
    inputs = {role: corpus.digest for role, corpus in run.texts.items()}
    return Result(
        kind="reproduce",
        summary={
            "finding": finding,
            "paper": paper.PAPER,
            "n_reproduced": good,
            "n_not_reproduced": bad,
            "n_not_run": left,
        },
        settings={"name": name, "full": run.full, "model": run.model}
        | texts
        | {"text_column": run.text_column, "data": run.data, "train": run.train, "seed": run.seed},
        provenance=provenance(run.loaded[0], inputs, run.seed) | {"models": run.loaded},
        warnings=list(dict.fromkeys(run.log.warnings)),
        tables={"claims": table, "measurements": run.log.table()},
    )
