"""Patch each head from your counterfactuals, and list those that matter most.

.venv/bin/python examples/sweep.py openai-community/gpt2 examples/prompts.csv
"""

import sys

import lesion

name, prompts = sys.argv[1:]

result = lesion.sweep(lesion.load(name), prompts, ablation="resample")
print(result.summary["finding"])
print(result.tables["scores"][["unit", "effect", "low", "high"]].head(10))
result.save("runs/sweep", overwrite=True)
