"""The classic analysis of indirect object identification in GPT-2 (Wang et al. 2022), from the logits back.

.venv/bin/python examples/ioi.py

The task's spans are `io` (the answer), `s1` and `s2` (the repeated name), and `end`.
"""

import torch

import lesion


def senders(model, to, **options):
    """Each head's effect through its direct path to `to`, largest first."""
    result = lesion.sweep(model, task="ioi", ablation="resample", to=to, **options)
    return result.tables["scores"].set_index("unit")["effect"]


def analyse(model, layers=None):
    to_logits = senders(model, "logits", layers=layers).head(5)
    movers = list(to_logits[to_logits < 0].index)
    yield "Name movers", to_logits[movers]
    yield "Negative movers", to_logits[to_logits > 0]

    rows = lesion.capture(model, task="ioi", units=[f"{head}.route@end:io" for head in movers])
    yield "Their attention to the answer", {unit: torch.cat(own).mean() for unit, own in rows.items()}

    inhibitors = senders(model, [f"{head}.q@end" for head in movers], layers=layers).nsmallest(4)
    yield "S-inhibition heads, which steer the name movers' queries", inhibitors

    knockouts = {
        "nothing": [],
        "name movers": lesion.Edit.mean(movers),
        "S-inhibition": lesion.Edit.mean(inhibitors.index),
    }
    outputs = {name: lesion.run(model, task="ioi", edits=edits) for name, edits in knockouts.items()}
    yield "Logit difference without", {name: output.metric.mean() for name, output in outputs.items()}

    feeders = senders(model, [f"{head}.v@s2" for head in inhibitors.index], layers=layers).nsmallest(4)
    yield "Induction and duplicate-token heads, which feed the S-inhibition heads' values", feeders


if __name__ == "__main__":
    for step, values in analyse(lesion.load("openai-community/gpt2")):
        print(f"{step}: {', '.join(f'{name} {value:.2f}' for name, value in values.items())}", flush=True)
