"""`lesion inspect`."""

import sys
from json import dumps

from lesion.cli.running import LoadFlags, say


def inspect(name: str, flags: LoadFlags) -> None:
    """Show what lesion supports on a model. It is loaded, and checked against a plain forward pass."""
    from lesion.engine.loading.loading import survey

    facts = survey(flags.load(name))
    if flags.json:
        print(dumps(facts, indent=2))
        return
    context = f"{facts['max_tokens']:,} tokens" if facts["max_tokens"] else "no stated limit"
    rows = {
        "Model": f"{facts['name']} ({facts['architecture']}), {facts['n_parameters']:,} parameters",
        "Layers": f"{facts['n_layers']}, with a residual stream of width {facts['width']:,}",
        "Heads": f"{facts['n_heads']} a layer ({facts['n_kv_heads']} KV), of width {facts['head_width']}",
        "Attention": f"in {len(facts['attention_layers'])} of the {facts['n_layers']} layers",
        "Neurons": f"{facts['n_neurons']:,} a layer" if facts["n_neurons"] else "none to edit",
        **({"Experts": f"{facts['n_experts']:,} a layer"} if facts["n_experts"] else {}),
        "Vocabulary": f"{facts['vocabulary']:,} tokens",
        "Context": context,
        "Self-check": f"passed in {facts['dtype']} on {facts['device']}",
        "Supported": ", ".join(facts["supported"]),
    }
    lines = [
        *rows.items(),
        *(("Unsupported", f"{name}: {why}") for name, why in facts["unsupported"].items()),
    ]
    for label, text in lines:
        say(f"{label:<13}{text}", sys.stdout)
