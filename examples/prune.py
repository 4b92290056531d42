"""Remove a quarter of the heads, calibrated on your text, and load what is left.

.venv/bin/python examples/prune.py openai-community/gpt2 YOUR_TEXT.txt
"""

import sys

import lesion

name, text = sys.argv[1:]

result = lesion.prune(lesion.load(name), text, sparsity=0.25, baselines=False, windows=32, eval_windows=16)
print(result.summary["finding"])
folder = result.save("runs/prune", overwrite=True)
print(lesion.load(folder / "model"))
