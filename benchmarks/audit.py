"""The audits whose figures are in docs/accuracy.md.

.venv/bin/python benchmarks/audit.py [CASE ...]
.venv/bin/python benchmarks/audit.py --mutate CASE ...    # a proposed circuit, once it has run
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import lesion
from lesion.data.prompts.sources import PromptSet, task_prompts
from lesion.engine.forward.edits import Resample
from lesion.engine.forward.runner import running
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.options import PromptOptions
from lesion.stats.controls import matched_units
from lesion.units import Kind, Target, parse_units

GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-160m"
Mutation = tuple[str, list[Target], str, list[Target]]
"""The check that should fail, the circuit, and a key of the summary with the units that it should name."""
DOCUMENTED = Path(__file__).parents[1] / "examples" / "ioi_circuit.txt"
MOVERS = "L9H9,L9H6,L10H0"
# Each is a model, the number of ioi prompts or a task's name, and options.
CASES = {
    "movers-48": (GPT2, 48, {"circuit": MOVERS}),
    "documented-48": (GPT2, 48, {"circuit": DOCUMENTED}),
    "gpt2-ioi": (GPT2, "ioi", {}),
    "gpt2-greater-than": (GPT2, "greater-than", {}),
    "gpt2-agreement": (GPT2, "agreement", {}),
    "pythia-agreement": (PYTHIA, "agreement", {}),
}


def run(case: str) -> None:
    name, prompts, options = CASES[case]
    model = lesion.load(name)
    given = {"task": prompts}
    if isinstance(prompts, int):
        given = {"prompts": PromptSet(task_prompts("ioi", 0, model.tokenizer.encode).prompts[:prompts])}
    start = time.perf_counter()
    result = lesion.audit(model, **given, **options, progress=False)
    print(f"{case}, {time.perf_counter() - start:.0f} s: {result.summary['finding']}")
    print(result.tables["checks"].iloc[:, :6].round(3).to_string(index=False))
    print({key: result.summary[key] for key in ("circuit", "missing", "idle")}, flush=True)
    result.save(f"runs/audit-{case}", overwrite=True)


def mutations(model: lesion.Model, task: str, members: pd.DataFrame) -> Iterator[Mutation]:
    """Heads count as idle if attribution patching finds least in them, with and without the circuit."""
    circuit, heads = parse_units(members["unit"]), model.units(Kind.HEADS)
    examples = read_dataset(model, PromptOptions(task=task, seed=2)).split("resample").search[:12]
    with running(model) as runner:
        evaluator = Evaluator(runner, examples, Resample(), 0)
        slopes = [evaluator.slopes(Kind.HEADS, evaluator.without(gone)) for gone in ([], circuit)]
    spare = [heads[i] for i in np.argsort(np.abs(slopes).mean((0, 2))) if heads[i] not in circuit]
    largest, first_mlp = circuit[members["harm_intact"].argmax()], Target(0, Kind.MLP_OUT)
    yield "minimal", [*circuit, *spare[:2]], "idle", spare[:2]
    yield "complete", [unit for unit in circuit if unit != largest], "missing", [largest]
    yield "necessary", matched_units(circuit, spare, np.random.default_rng(0))[0], "missing", []
    yield "specific", [*circuit, first_mlp], "general", [first_mlp]


def mutate(case: str) -> None:
    """On new prompts, audit the circuit that `run` proposed, and check it spoilt in each of four ways."""
    name, task, _ = CASES[case]
    model, proposed = lesion.load(name), lesion.load_result(f"runs/audit-{case}")
    again = lesion.audit(model, task=task, seed=1, circuit=proposed.summary["circuit"], progress=False)
    print(case, "unchanged:", again.summary["finding"], flush=True)
    for check, units, key, at_fault in mutations(model, task, proposed.tables["members"]):
        others = [other for other in proposed.summary["checks"] if other != check]
        circuit = [str(unit) for unit in units]
        summary = lesion.audit(model, task=task, seed=1, circuit=circuit, skip=others, progress=False).summary
        print(case, check, summary["verdict"], "at fault:", *at_fault, "named:", *summary[key], flush=True)


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--mutate"]
    for case in names or CASES:
        (mutate if "--mutate" in sys.argv else run)(case)
