"""Say in plain words what a probe found."""

from typing import Any

from lesion.errors import quote
from lesion.methods.probes.ties import ANSWER, FEWEST
from lesion.methods.probes.verdicts import ABSENT, ACROSS, INCONCLUSIVE, TIED, UNUSED, USED
from lesion.units import join

_OPENINGS = {
    USED: "is represented and used",
    UNUSED: "is represented, but not used where it was tested",
    ABSENT: "is not linearly represented at the sites probed",
    INCONCLUSIVE: "is represented, but whether it is used is inconclusive",
}


def describe(summary: dict[str, Any]) -> str:
    verdict, best, evidence = summary["verdict"], summary["best"], summary["evidence"]
    unknown = verdict == INCONCLUSIVE and not summary["n_represented"]
    tied = sorted(summary["tied"], key=lambda name: name != ANSWER)[:5]
    others = join("the answer" if name == ANSWER else quote(name) for name in tied) if tied else ""
    opening = "may or may not be represented" if unknown else _OPENINGS[verdict]
    if summary["reason"] == TIED:
        opening = f"can be read from the model, but these prompts cannot tell its use from that of {others}"
    sentences = [f"{quote(summary['target'])} {opening}."]
    if not summary["n_represented"]:
        sentences.append(
            f"The best of {summary['n_sites']} probes has an R² of {best['score']:.2f}, and shuffled labels "
            f"reach {summary['shuffled_best']:.2f}."
        )
    else:
        sentences += _decoded(best)
        sentences.append(_tested(evidence, summary["margin"]) if evidence else "")
        sentences.append(_apart(summary, others) if others else "")
    if verdict == INCONCLUSIVE and summary["reason"] != TIED:
        sentences.append(f"{summary['reason'].capitalize()}.")
    if routes := summary["routes"]:
        sentences.append(
            f"With {routes['share_of_edges']:.0%} of the edges between these positions, accuracy is "
            f"{routes['accuracy']:.0%}, against {routes['intact']:.0%} with all and {routes['random']:.0%} "
            "with random ones."
        )
    if routes and (circuit := routes["circuit"]):
        sentences.append(
            f"Routes cover for each other here. Measured together, {circuit['share_of_edges']:.0%} of the "
            f"edges give {circuit['accuracy']:.0%}."
        )
    return " ".join(filter(None, sentences)).replace(" -0.", " −0.")


def _apart(summary: dict[str, Any], others: str) -> str:
    evidence = summary["evidence"] or {}
    if "apart" in evidence:
        short = ", which does not show a use of its own" * (summary["reason"] == TIED)
        return (
            f"With {others} held fixed, that share is {evidence['apart']:.0%} ({evidence['apart_low']:.0%} "
            f"to {evidence['apart_high']:.0%}), beside {evidence['apart_chance']:.0%} by chance{short}."
        )
    if summary["reason"] == TIED:
        return (
            f"Telling them apart takes {FEWEST} or more fitting prompts in which they disagree, and there "
            f"are in effect {int(summary['n_apart'])}."
        )
    return f"It goes along with {others}, so a probe may be reading that."


def _decoded(best: dict[str, Any]) -> list[str]:
    scores = f"an R² of {best['score']:.2f}"
    scores += "" if best["held_out_score"] is None else f" ({best['held_out_score']:.2f} held out)"
    controls = {"the tokens alone": best["tokens"], "an untrained model": best["untrained"]}
    others = join(f"{score:.2f} for {name}" for name, score in controls.items() if score is not None)
    learned = "" if best["learned"] else ", so that alone does not show that it was learned"
    return [f"The best probe, at {best['site']}, has {scores}, beside {others}{learned}."]


def _tested(evidence: dict[str, Any], margin: float) -> str:
    across = evidence["site"] == ACROSS
    action = "Swapping it with a donor's" if evidence["test"] == "swap" else "Erasing it"
    where = "at every site where it is decodable" if across else f"at {evidence['site']}"
    return (
        f"{action} {where} has {evidence['share']:.0%} ({evidence['share_low']:.0%} to "
        f"{evidence['share_high']:.0%}) of the effect of swapping {'those sites' if across else 'that site'} "
        f"whole; a random change as large has {evidence['random']:.0%}, and the margin is {margin * 100:g}%."
    )
