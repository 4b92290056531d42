"""Fit the middle layer's Koopman spectrum on your text, and list its slowest modes.

.venv/bin/python examples/spectrum.py openai-community/gpt2 YOUR_TEXT.txt
"""

import sys

import lesion

name, text = sys.argv[1:]
model = lesion.load(name)

result = lesion.fit_spectrum(model, text, layers=model.n_layers // 2, size=32)
print(result.summary["finding"])
print(result.tables["eigenvalues"].nlargest(10, "modulus")[["real", "imag", "error", "resolved"]])
result.save("runs/spectrum", overwrite=True)
