"""Audit a circuit on your prompts, add what it lacks, and audit it again.

.venv/bin/python examples/audit.py openai-community/gpt2 examples/prompts.csv L9H9,L9H6,L10H0
"""

import sys

import lesion

name, prompts, circuit = sys.argv[1:]
model = lesion.load(name)

result = lesion.audit(model, prompts, circuit=circuit)
print(result.summary["finding"])
if missing := result.summary["missing"]:
    print("Adding", *missing)
    result = lesion.audit(model, prompts, circuit=result.summary["circuit"] + missing)
    print(result.summary["finding"])

print(result.tables["checks"][["check", "verdict", "effect", "control"]])
result.save("runs/audit", overwrite=True)
