"""`lesion inspect`."""

import sys
from json import dumps

from lesion.cli import common


@common.runs_model
def inspect(
    model: common.ModelName,
    device: common.Device = "cpu",
    dtype: common.Dtype = "float32",
    trust_remote_code: common.TrustRemoteCode = False,
    json: common.Json = False,
) -> None:
    """Load a model, run the self-check, and print its shape and what lesion supports on it."""
    loaded = common.load_model(model, device, dtype, trust_remote_code)

    from lesion.engine.survey import survey

    facts = survey(loaded)
    if json:
        print(dumps(facts, indent=2))
        return
    context = f"{facts['max_tokens']:,} tokens" if facts["max_tokens"] else "no stated limit"
    rows = {
        "Model": f"{facts['name']} ({facts['architecture']}), {facts['n_parameters']:,} parameters",
        "Layers": f"{facts['n_layers']}, with a residual stream of width {facts['width']:,}",
        "Heads": f"{facts['n_heads']} a layer ({facts['n_kv_heads']} KV), of width {facts['head_width']}",
        "Neurons": f"{facts['n_neurons']:,} a layer" if facts["n_neurons"] else "none to edit",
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
        common.say(f"{label:<13}{text}", sys.stdout)
