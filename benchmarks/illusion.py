"""The five figures of Makelov, Lange and Nanda (2023) beside ours, and the verdicts that we give unasked.

.venv/bin/python benchmarks/illusion.py
"""

import time

import lesion
from lesion.data.prompts.sources import PromptSet, task_prompts
from lesion.methods.directions import use

SEEDS, STEPS = 8, 256
CASES = {
    ("8.neurons", "das"): {use.SWAP: 45.9, use.READ: 13.2, use.UNREAD: 0},
    ("8.resid_post", "das"): {use.SWAP: 138.9},
    ("8.resid_post", "mean"): {use.SWAP: 119.3},
}
"""Their drops in the logit difference, in percent of the intact one."""


def main() -> None:
    model = lesion.load("openai-community/gpt2")
    drawn = (task_prompts("ioi", seed, model.tokenizer.encode).prompts for seed in range(SEEDS))
    prompts = PromptSet([prompt for own in drawn for prompt in own])
    for (site, method), reported in CASES.items():
        start, steps = time.perf_counter(), STEPS if method == "das" else None
        options = {"target": "order", "site": site, "at": -1, "method": method, "steps": steps, "bos": True}
        result = lesion.find_direction(model, prompts, **options, progress=False)
        summary, gains = result.summary, result.tables["patches"].set_index("patch")["gain"]
        print(f"{site}, {method}, {time.perf_counter() - start:.0f} s: {summary['finding']}")
        for name, gain in gains.items():
            print(f"  {name}: {100 * gain / summary['log_odds']:.1f}%, reported {reported.get(name, '-')}")
        print(" ", summary["checks"], flush=True)
        result.save(f"runs/direction-{site}-{method}", overwrite=True)


if __name__ == "__main__":
    main()
