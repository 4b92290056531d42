"""The classic analysis of indirect object identification in GPT-2 (Wang et al. 2022), from the logits back.

.venv/bin/python examples/ioi.py

The task's spans are `io` (the answer), `s1` and `s2` (the repeated name), and `end`.
"""

import torch

import lesion


def analyse(model, layers=None, **prompts):
    """`prompts` is `task="ioi"`, or `prompts=` with the same spans."""

    def senders(to):
        """Each head's effect through its direct path to `to`, largest first."""
        result = lesion.sweep(model, ablation="resample", to=to, layers=layers, **prompts)
        return result.tables["scores"].set_index("unit")["effect"]

    to_logits = senders("logits").head(5)
    movers = list(to_logits[to_logits < 0].index)
    yield "Name movers", to_logits[movers]
    yield "Negative movers", to_logits[to_logits > 0]

    rows = lesion.capture(model, units=[f"{head}.route@end:io" for head in movers], **prompts)
    yield "Their attention to the answer", {unit: torch.cat(row).mean() for unit, row in rows.items()}

    inhibitors = senders([f"{head}.q@end" for head in movers]).nsmallest(4)
    yield "S-inhibition heads, which steer the name movers' queries", inhibitors

    knockouts = {
        "nothing": [],
        "name movers": lesion.Edit.mean(movers),
        "S-inhibition": lesion.Edit.mean(inhibitors.index),
    }
    outputs = {name: lesion.run(model, edits=edits, **prompts) for name, edits in knockouts.items()}
    yield "Logit difference without", {name: output.metric.mean() for name, output in outputs.items()}

    feeders = senders([f"{head}.v@s2" for head in inhibitors.index]).nsmallest(4)
    yield "Induction and duplicate-token heads, which feed the S-inhibition heads' values", feeders


if __name__ == "__main__":
    for step, values in analyse(lesion.load("openai-community/gpt2"), task="ioi"):
        print(f"{step}: {', '.join(f'{name} {value:.2f}' for name, value in values.items())}", flush=True)
