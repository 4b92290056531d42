"""The classic analysis of indirect object identification in GPT-2 (Wang et al. 2022), from the logits back.

.venv/bin/python examples/ioi.py
"""

import itertools
import random

import torch

import lesion


def make_prompts(count):
    names = ["Alice", "Ben", "Claire", "Daniel", "Eric", "Grace", "Henry", "Julia", "Kevin", "Laura"]
    template = "When {} and {} got to the {}, {} handed a {} to"
    rng = random.Random(0)
    for order in itertools.islice(itertools.cycle([1, -1]), count):
        io, subject, *others = rng.sample(names, 5)
        place, thing = rng.choice(["beach", "farm", "museum"]), rng.choice(["coin", "map", "ticket"])
        yield {
            "prompt": template.format(*[io, subject][::order], place, subject, thing),
            "counterfactual": template.format(*others[:2], place, others[2], thing),
            "answer": io,
            "wrong_answer": subject,
            "span:io": io,
            "span:s2": f"{subject}#2",
        }


def analyse(model, prompts):
    def top(count, **options):
        scores = lesion.sweep(model, prompts, progress=False, **options).tables["scores"].head(count)
        return dict(zip(scores["unit"], scores["effect"].round(2), strict=True))

    def senders(count, to):
        return top(count, ablation="resample", to=to)

    found = {"Write to the logits": senders(5, "logits")}
    movers = [head for head, effect in found["Write to the logits"].items() if effect < 0]
    found["Steer the name movers' queries"] = inhibitors = senders(4, [f"{head}.q@-1" for head in movers])
    found["Feed the S-inhibition heads' values"] = senders(4, [f"{head}.v@s2" for head in inhibitors])

    rows = lesion.capture(model, prompts, units=[f"{head}.route@-1:io" for head in movers])
    found["Attention to the answer"] = {
        name: round(torch.cat(own).mean().item(), 2) for name, own in rows.items()
    }

    knockouts = {
        "nothing": [],
        "name movers": lesion.Edit.mean(movers),
        "S-inhibition": lesion.Edit.mean(inhibitors),
    }
    found["Logit difference without"] = {
        name: round(lesion.run(model, prompts, edits=edits).metric.mean().item(), 2)
        for name, edits in knockouts.items()
    }
    return found


if __name__ == "__main__":
    for step, values in analyse(lesion.load("openai-community/gpt2"), list(make_prompts(32))).items():
        print(f"{step}: {', '.join(f'{name} {value}' for name, value in values.items())}")
