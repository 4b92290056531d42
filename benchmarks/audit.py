"""The audits whose figures are in docs/audit.md.

.venv/bin/python benchmarks/audit.py [CASE ...]
"""

import sys
import time
from pathlib import Path

import lesion
from lesion.data.prompts.sources import PromptSet, task_prompts

GPT2 = "openai-community/gpt2"
DOCUMENTED = Path(__file__).parents[1] / "examples" / "ioi_circuit.txt"
MOVERS = "L9H9,L9H6,L10H0"
# Each is a model, the number of ioi prompts or a task's name, and options.
CASES = {
    "movers": (GPT2, "ioi", {"circuit": MOVERS}),
    "movers-48": (GPT2, 48, {"circuit": MOVERS}),
    "documented": (GPT2, "ioi", {"circuit": DOCUMENTED}),
    "documented-48": (GPT2, 48, {"circuit": DOCUMENTED}),
    "proposed": (GPT2, "ioi", {}),
    "greater-than": (GPT2, "greater-than", {"circuit": "L8MLP,L9MLP,L10MLP,L11MLP"}),
    "pythia": ("EleutherAI/pythia-160m", 48, {}),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", 48, {}),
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


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        run(case)
