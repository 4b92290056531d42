"""Train a small SAE on one text, then test it on another and refit its decoder there.

.venv/bin/python examples/adapt.py openai-community/gpt2 6.resid_pre FIRST.txt SECOND.txt
"""

import sys

import lesion

name, site, first, second = sys.argv[1:]
model = lesion.load(name)

# With an SAE of your own, skip this step and give its folder below.
trained = lesion.train_dictionary(model, first, site=site, tokens=50_000)
print(trained.summary["finding"])

result = lesion.adapt_dictionary(model, trained, second, reference=first)
print(result.summary["finding"])
result.save("runs/adapt", overwrite=True)
