"""The figures of docs/accuracy.md: the default beside EAP-IG, on prompts that neither has met.

.venv/bin/python benchmarks/edges_quality.py [CASE ...]
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import lesion
from lesion.data.circuits.reading import read_file
from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.sources import PromptSet, task_prompts

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
CASES = {
    "ioi-swapped": (GPT2, None),
    "ioi": (GPT2, "ioi"),
    "greater-than": (GPT2, "greater-than"),
    "llama-agreement": (SMOL, "agreement"),
    "llama-ioi-swapped": (SMOL, None),
}
MOVERS = {"L9H9", "L9H6", "L10H0"}


def swapped(prompts: list[Prompt]) -> list[Prompt]:
    """MIB's counterfactual for IOI: the second mention of the subject becomes the other name."""
    ends = [(*prompt.spans["s2"], prompt.answers[0].strip()) for prompt in prompts]
    return [
        replace(prompt, counterfactual=prompt.text[:start] + name + prompt.text[end:])
        for prompt, (start, end, name) in zip(prompts, ends, strict=True)
    ]


def run(case: str) -> None:
    name, task = CASES[case]
    model, curves = lesion.load(name), {}
    prompts = PromptSet(swapped(task_prompts("ioi", 0, model.tokenizer.encode).prompts))
    given = {"task": task} if task else {"prompts": prompts, "bos": True}
    for method in ("eap-ig", "learned"):
        start, backups = time.perf_counter(), method == "learned"
        result = lesion.find_circuit(model, **given, method=method, backups=backups, progress=False)
        summary = result.summary
        print(f"{case}, {method}, {time.perf_counter() - start:.0f} s: {summary['finding']}")
        print(f"CMD {summary['cmd']:.3f}, CPR {summary['cpr']:.2f}")
        curves[method] = curve = result.tables["curve"].query("ranking == 'absolute' and size <= 10_000")
        print(curve[["size", "n_edges", "faithfulness", "kl"]].round(3).to_string(index=False), flush=True)
        result.save(f"runs/circuit-{case}-{method}", overwrite=True)
    theirs, ours = curves.values()
    # Between two measured sizes, the log of the KL is taken to be linear in that of the size.
    needed = np.exp(
        np.interp(-np.log(theirs["kl"]), -np.log(ours["kl"].cummin()), np.log(ours["size"]), np.nan, np.nan)
    )
    print(
        "The share of EAP-IG's edges that reach its KL:",
        dict(zip(theirs["size"], (needed / theirs["size"]).round(2), strict=True)),
    )
    if case.startswith("ioi"):
        roles = read_file(Path(__file__).parents[1] / "examples" / "ioi_circuit.txt", []).roles
        documented = {str(unit) for unit, role in roles.items() if "backup" in role}
        theirs = (units for team, units in summary["backups"].items() if set(team.split("+")) <= MOVERS)
        named = {unit for units in theirs for unit in units} - MOVERS
        print(
            "Documented backups named:", *sorted(named & documented), "; others:", *sorted(named - documented)
        )


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        run(case)
