"""Retrieval heads by logit contribution."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lesion import find_retrieval_heads
from lesion.errors import LesionError
from lesion.papers.claims import Claim, Log, above, figure, measured_on
from lesion.papers.options import BENCHMARKS, ReproduceOptions
from lesion.papers.run import Reproduction
from lesion.results.result import Result

PAPER = "Gema, Alex and Minervini (arXiv 2607.01002)"
_SMALL, _QWEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B"
_OTHERS = (
    "Qwen/Qwen3-14B",
    "Qwen/Qwen3-32B",
    "google/gemma-3-12b-it",
    "google/gemma-3-27b-it",
    "allenai/Olmo-3.1-32B-Instruct",
)
_FULL = "--full --data DIR"
_PAPERS_SCORE: dict[str, Any] = {"score": "bare", "ablation": "query"}
_PAPERS_SIZE: dict[str, Any] = {"chat": True, "length": 4096, "top": (1, 5, 10, 20, 50), "trials": 400}
# The figure, then its baseline.
_REPORTED = (
    ("nolima none", "NoLiMa ROUGE-L, intact", 0.401, 0),
    ("nolima locos", "NoLiMa ROUGE-L without the top 50", 0.0, 0.401),
    ("nolima token_matching", "NoLiMa ROUGE-L without token matching's top 50", 0.292, 0.401),
    ("musique none", "MuSiQue accuracy, intact", 0.55, 0),
    ("musique locos", "MuSiQue accuracy without the top 50", 0.08, 0.55),
    ("babilong none", "BABILong accuracy, intact", 0.62, 0),
    ("babilong locos", "BABILong accuracy without the top 50", 0.20, 0.62),
)
# The paper's claims in words, each as a quantity that must be above a baseline.
_IN_WORDS = (
    ("over token_matching", "ROUGE-L that the top heads cost, less token matching's", 0),
    ("over random", "ROUGE-L that the top heads cost, less random ones'", 0),
    ("literal lost", "Share of literal retrieval lost", 0),
    ("literal dissociation", "Share of non-literal retrieval lost, less that of literal", 0),
    ("late score", "Share of the positive score in the later half of the layers", 0.5),
    ("late patching", "Share of the patching effect in the later half of the layers", 0.5),
)
_LEFT_INTACT = {"recall": "parametric recall", "arithmetic": "arithmetic"}


def claims(options: ReproduceOptions) -> list[Claim]:
    rows = [
        figure(f"{_QWEN} {key}", f"Qwen3-8B: {text}", value, baseline, _FULL)
        for key, text, value, baseline in _REPORTED
    ]
    rows.append(figure("wins", "Models, of six, on which it beats attention alone", 3, 0, _FULL))
    name = _first(options)
    words = [above(f"{name} {key}", text, baseline) for key, text, baseline in _IN_WORDS]
    words += [
        figure(f"{name} {key} kept", f"Share of {text} kept, mean recalibrated", 1, 0)
        for key, text in _LEFT_INTACT.items()
    ]
    return rows + measured_on(f"{name} on the built-in needles", words)


def checks(options: ReproduceOptions) -> list[Claim]:
    text = "ROUGE-L that the top heads cost, less attention's"
    return [above(f"{_first(options)} over attention", text, 0)]


def _first(options: ReproduceOptions) -> str:
    return options.model or (_QWEN if options.full else _SMALL)


def measure(run: Reproduction) -> None:
    first = _first(run.options)
    find: Callable[..., Result] = partial(find_retrieval_heads, **_PAPERS_SCORE, **run.keywords)
    if not run.full:
        _in_words(run.log.under(first), find(run.load(first)))
        return
    nolima, haystack, *questions = _benchmarks(Path(str(run.options.data)).expanduser())
    find, wins = partial(find, haystack=haystack, **_PAPERS_SIZE), []
    for name, model in run.available([first] if run.options.model else [first, *_OTHERS]):
        log = run.log.under(name)
        if name == first:  # NoLiMa has no literal twins, so the claims in words use the built-in needles.
            _in_words(log, find(model))
        for path in questions if name == first else [None]:
            result = find(model, nolima, questions=path)
            for ranking, row in _at_largest(result, "questions").items():
                log.add_column(f"{path and path.stem} {ranking}", row, "accuracy")
        log.warnings.extend(result.warnings)
        rows = _at_largest(result, "ablation")
        for ranking, row in rows.items():
            log.add_column(f"nolima {ranking}", row, "rouge_l")
        wins += [rows["locos"]["rouge_l"] < rows["attention"]["rouge_l"]] if rows else []
    if len(wins) == 1 + len(_OTHERS):
        run.log.add("wins", sum(wins))


def _benchmarks(folder: Path) -> list[Path]:
    paths = [folder / name for name in BENCHMARKS]
    if missing := [path for path in paths if not path.is_file()]:
        raise LesionError(f"There is no file {missing[0]}. The folder must hold {', '.join(BENCHMARKS)}.")
    return paths


def _at_largest(result: Result, table: str) -> dict[str, dict[Any, Any]]:
    """By ranking, with `none` for the intact model."""
    rows = result.tables[table].sort_values("k").to_dict("records") if table in result.tables else []
    return {row["ranking"]: row for row in rows}


def _in_words(log: Log, result: Result) -> None:
    """At the smallest k that ends retrieval."""
    log.warnings.extend(result.warnings)
    if "ablation" not in result.tables:
        log.warnings.append(result.summary["finding"])
        return
    k, kept, found = result.summary["k"], result.summary["kept"] or {}, dict[str, float]()
    rouge = result.tables["ablation"].query(f"k == {k}").set_index("ranking")["rouge_l"]
    found |= {f"over {other}": rouge[other] - rouge["locos"] for other in rouge.index.drop("locos")}
    found |= {f"{task} kept": kept.get(f"{task}_recalibrated", math.nan) for task in ("recall", "arithmetic")}
    lost = 1 - kept.get("literal", math.nan)
    left = result.summary["accuracy_ablated"]["locos"] / max(result.summary["accuracy_held_out"], 1e-9)
    found |= {"k": k, "literal lost": lost, "literal dissociation": 1 - left - lost}
    for column in ("score", "patching"):
        positive = result.tables["layers"][column].clip(lower=0).to_numpy()
        found[f"late {column}"] = positive[len(positive) // 2 :].sum() / max(positive.sum(), 1e-9)
    for key, value in found.items():
        if not math.isnan(value):
            log.add(key, value)
