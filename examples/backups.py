"""Find the heads that take over on your prompts when others are removed.

.venv/bin/python examples/backups.py openai-community/gpt2 examples/prompts.csv L9H9,L9H6,L10H0
"""

import sys

import lesion

name, prompts, primary = sys.argv[1:]

result = lesion.find_backups(lesion.load(name), prompts, primary=primary)
print(result.summary["finding"])
print(result.tables["scores"].query("backup")[["unit", "gain", "gain_low", "gain_high"]])
result.save("runs/backups", overwrite=True)
