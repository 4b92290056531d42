"""Find a circuit of edges for your pairs of prompts, and list its leading edges and backups.

.venv/bin/python examples/circuit.py openai-community/gpt2 examples/prompts.csv
"""

import sys

import lesion

name, prompts = sys.argv[1:]

result = lesion.find_circuit(lesion.load(name), prompts)
print(result.summary["finding"])
print(result.tables["edges"].head(10))
print(result.tables["backups"][["primary", "backup", "gain"]].head(10))
result.save("runs/circuit", overwrite=True)
