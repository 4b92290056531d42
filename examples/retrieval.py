"""Hide your facts in a haystack, and find the heads that fetch them.

.venv/bin/python examples/retrieval.py HuggingFaceTB/SmolLM2-135M-Instruct examples/needles.csv
"""

import sys

import lesion

name, needles = sys.argv[1:]

result = lesion.find_retrieval_heads(lesion.load(name), needles, trials=32)
print(result.summary["finding"])
print(result.tables["scores"][["unit", "score", "low", "high"]].head(10))
result.save("runs/retrieval", overwrite=True)
