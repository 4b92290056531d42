import html
import math
import re
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from scipy import stats

import lesion
from lesion.papers import pruning, rule
from lesion.papers.claims import Log, above, below, figure, measured_on
from lesion.papers.options import GPT2, PAPERS, ReproduceOptions
from lesion.papers.run import reproduce
from lesion.papers.tables import judge_checks, judge_claims

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "fixtures" / "format-1" / "reproduce"


def logged(*found):
    (log := Log()).add("x", *found)
    return log


def outcomes(claim, *found):
    """As a paper's claim, and as a check."""
    return tuple(
        judge("p", [claim], logged(*found)).loc[0, "status"] for judge in (judge_claims, judge_checks)
    )


# A ratio of 3 is an effect of 2, so its margin is from 2.8 to 3.2.
@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((3.0, 2.81, 3.19), ("figure matches", "passed")),
        ((3.0, 2.79, 3.19), ("direction only", "inconclusive")),
        ((3.0, 1.1, 9.0), ("direction only", "inconclusive")),
        ((3.3, 3.21, 3.4), ("direction only", "failed")),
        ((1.2, 1.1, 1.3), ("direction only", "failed")),
        ((3.0, 0.9, 5.0), ("inconclusive", "inconclusive")),
        ((3.0, 1.0, 5.0), ("inconclusive", "inconclusive")),
        ((1.0, 0.9, 1.1), ("contradicted", "failed")),
        ((0.5, 0.4, 0.6), ("contradicted", "failed")),
        ((3.0,), ("inconclusive", "inconclusive")),
        ((0.1,), ("inconclusive", "inconclusive")),
        ((math.nan, 2.9, 3.1), ("inconclusive", "inconclusive")),
    ],
)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (-1, 0), (0.125, 0.5), (-64, 7)])
def test_a_figure_is_judged_by_its_interval_in_any_units(found, expected, scale, shift):
    value, *ends = (scale * own + shift for own in found)
    assert outcomes(figure("x", "", 3 * scale + shift, scale + shift), value, *sorted(ends)) == expected


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((0.2, 0.1, 0.3), ("direction only", "passed")),
        ((0.06, -0.01, 0.12), ("inconclusive", "inconclusive")),
        ((-0.01, -0.09, 0.05), ("inconclusive", "inconclusive")),
        ((-0.2, -0.3, -0.1), ("contradicted", "failed")),
        ((0.7,), ("inconclusive", "inconclusive")),
    ],
)
def test_a_claim_in_words_needs_an_interval_on_its_side(found, expected):
    value, *ends = found
    assert outcomes(above("x", "", 0), *found) == expected
    assert outcomes(below("x", "", 0), -value, *sorted(-end for end in ends)) == expected


def test_ranges_and_exact_values():
    ranged = figure("x", "", 2, 1, up_to=11)
    assert rule.accepted(ranged) == (1.9, 12)
    assert [outcomes(ranged, x, x - 0.1, x + 0.1)[0] for x in (5, 1.5)] == [
        "figure matches",
        "direction only",
    ]
    exact = figure("x", "", 0.6, 0.5, exact=True)
    assert [outcomes(exact, x)[0] for x in (0.6, 0.7, 0.5)] == [
        "figure matches",
        "direction only",
        "contradicted",
    ]


@pytest.mark.parametrize(
    ("value", "there"), [(3, "figure matches"), (2, "direction only"), (0, "contradicted")]
)
def test_a_stand_in_settles_nothing_either_way(value, there):
    claims = measured_on("a toy", [figure("x", "", 3, 1), figure("y", "", 3, 1, "--full")])
    table = judge_claims("p", claims, logged(value, value - 0.1, value + 0.1))
    assert table[["status", "stand_in", "stand_in_status", "command"]].to_numpy().tolist() == [
        ["inconclusive", "a toy", there, ""],
        ["not run", "", "", "lesion reproduce p --full"],
    ]


def test_several_seeds_give_students_interval():
    log, values = Log(), [0.90, 0.92, 0.97]
    for seed, value in enumerate(values):
        log.under(seed=seed).add("x", value)
    found = log.estimate("x")
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_the_counts_the_finding_and_the_report_keep_claims_and_checks_apart(monkeypatch, tmp_path):
    def measure(run):
        run.loaded.append(lesion.load_result(SAVED).provenance["model"])
        for key, found in {
            "sequential none": (2.07, 1.97, 2.16),
            "one-shot none": (2.35, 2.3, 2.4),
            "taylor none": (0.8, 0.7, 0.9),
            "margin": (1.06, 0.99, 1.12),
            "sequential refit": (1.1, 1.08, 1.12),
        }.items():
            run.log.add(f"{GPT2} {key}", *found)

    monkeypatch.setattr(pruning, "measure", measure)
    (tmp_path / "a.txt").write_text("Some text.")
    options = ReproduceOptions("pruning", text=tmp_path / "a.txt")
    result = lesion.load_result(reproduce(options, None).save(tmp_path / "r"))
    assert result.tables["claims"]["status"][:3].tolist() == [
        "direction only",
        "figure matches",
        "contradicted",
    ]
    assert result.summary["claims"] == dict(zip(rule.OUTCOMES, (1, 1, 1, 1, 5), strict=True))
    assert result.summary["finding"].endswith(
        "the figure matches for 1, only the direction matches for 1, 1 inconclusive, 1 contradicted, "
        "5 not run. Where only the direction matches, the figure is ruled out for 1. "
        "lesion's own checks, which are no claims of the paper: 1 passed."
    )
    theirs, ours = result.to_html().split("<h2>lesion's own checks</h2>")
    assert ("with a refit" in theirs, "with a refit" in ours) == (False, True)
    # On the figure, 0 is the baseline and 1 the paper's figure.
    drawn = result.figures()["claims"].axes[0].collections[-1].get_offsets()[:, 0]
    assert drawn.tolist() == pytest.approx([1.07 / 0.68, 1, -0.2 / 3.2])


def test_a_result_saved_with_tolerances_is_drawn_whole_and_says_so():
    saved = lesion.load_result(SAVED)
    claims = saved.tables["claims"].copy()
    claims.loc[0, ["measured", "low", "high", "status", "command"]] = 2.065, 1.97, 2.16, "reproduced", ""
    result = replace(saved, tables=saved.tables | {"claims": claims})
    page = html.unescape(result.to_html())
    theirs, ours = page.split("<h2>lesion's own checks</h2>")
    for row in claims.to_dict("records"):
        assert row["claim"] in (ours if math.isnan(row["reported"]) else theirs)
    assert all(text in theirs for text in ("a tolerance for each claim", "2.065", "1.26 to 2.1", "<img"))


@pytest.mark.parametrize("name", PAPERS)
def test_the_docs_give_every_claim_the_outcome_that_the_rule_gives_its_figures(name):
    page = (
        (ROOT / "docs" / "reproductions.md").read_text(encoding="utf-8").replace("−", "-").replace("\\", "")
    )
    section = page.split(f"\n## {name.capitalize()}\n")[1].split("\n## ")[0]
    rows = {row[0]: row[1:] for line in section.splitlines() if (row := line.strip("| ").split(" | "))}
    paper, counts = import_module(f"lesion.papers.{name}"), Counter()
    options = ReproduceOptions(name, text=["Some text."] if "text" in PAPERS[name] else None)
    for judge, claims in ((judge_claims, paper.claims(options)), (judge_checks, paper.checks(options))):
        for claim in claims:
            _, baseline, measured, outcome = rows[claim.text]
            numbers, log = re.findall(r"-?[\d.]+", measured) or ["nan"], Log()
            value, *ends = map(float, numbers)
            rounding = 0.5 * 10 ** -len(numbers[-1].partition(".")[2])
            if measured:
                log.add(claim.key, value, *([ends[0] - rounding, ends[1] + rounding] if ends else []))
            (row,) = judge(name, [claim], log).to_dict("records")
            there = f" (stand-in: {row['stand_in_status']})" if row.get("stand_in") else ""
            assert outcome.split(": `")[0].replace("†", "") == row["status"] + there, claim.text
            assert float(baseline) == pytest.approx(claim.baseline, abs=1e-3)
            counts[row["status"]] += judge is judge_claims
    assert f"(#{name}) | {' | '.join(str(counts[outcome]) for outcome in rule.OUTCOMES)} |" in page
