"""Test whether a column of your prompts is represented, and whether the answer uses it.

.venv/bin/python examples/probe.py openai-community/gpt2 examples/agreement.csv colour
"""

import sys

import lesion

name, prompts, target = sys.argv[1:]

result = lesion.probe(lesion.load(name), prompts, target=target)
print(result.summary["finding"])
print(result.tables["sites"].nlargest(10, "score")[["site", "score", "share", "verdict"]])
result.save("runs/probe", overwrite=True)
