"""The command or call that makes a result again."""

import shlex

from lesion.report.record import Record

_FUNCTIONS = {
    "adapt": "adapt_dictionary",
    "backups": "find_backups",
    "retrieval": "find_retrieval_heads",
    "spectrum": "fit_spectrum",
    "train-dictionary": "train_dictionary",
}
# On by default, and turned off by these flags.
_NEGATED = {"keep_text": "no_text", "baselines": "no_baselines", "untrained": "no_untrained"}


def command(result: Record) -> str:
    """A shell command, or a Python call if the model, an input or the metric came from memory."""
    settings, model = result.settings, result.provenance["model"]
    given = {
        name: value
        for name, value in settings.items()
        # Beside an ablation, the reference is where its values came from, and no argument.
        if (name != "reference" or "ablation" not in settings)
        and (value is False if name in _NEGATED else value is not None and value is not False)
    }
    inputs = [role for role in result.provenance["inputs"] if role != "prompts" or not settings["task"]]
    variables = [role for role in inputs if not settings[role]] + ["metric"] * (
        given.get("metric") == "custom"
    )
    if "retrieval" in inputs:  # The primaries and the prompts both came from that result.
        given["primary"] = given.pop("retrieval", None)
    if model["wrapped"] or variables:
        values = {name: repr(value) for name, value in given.items()}
        values |= {"primary" if name == "retrieval" else name: name for name in variables}
        first = [values.pop("prompts")] if "prompts" in values else []
        if reading := [f"{name}={values.pop(name)}" for name in ("columns", "join") if name in values]:
            first = [f"lesion.read_prompts({', '.join([*first, *reading])})"]
        arguments = ["model", *first, *(f"{name}={value}" for name, value in values.items())]
        return f"lesion.{_FUNCTIONS.get(result.kind, result.kind)}({', '.join(arguments)})"

    words = ["lesion", result.kind, given.pop("name", model["name"])]
    flags = {_NEGATED.get(name, name): name in _NEGATED or value for name, value in given.items()} | {
        "device": model["device"] != "cpu" and model["device"],
        "dtype": model["dtype"] != "float32" and model["dtype"],
        "trust_remote_code": model["remote_code"],
    }
    for name, value in flags.items():
        if value is not False:
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return shlex.join(words)
