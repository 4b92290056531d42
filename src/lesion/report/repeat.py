"""The command or call that makes a result again."""

import shlex
from typing import Any

from lesion.report.record import Record

_FUNCTIONS = {
    "adapt": "adapt_dictionary",
    "backups": "find_backups",
    "circuit": "find_circuit",
    "direction": "find_direction",
    "retrieval": "find_retrieval_heads",
    "spectrum": "fit_spectrum",
    "train-dictionary": "train_dictionary",
}
_NEGATED = {"keep_text": "no_text"} | {name: f"no_{name}" for name in ("backups", "baselines", "untrained")}
"""The switches that start on, and the flags that turn them off."""


def command(result: Record) -> str:
    """A shell command, or a Python call if the model, an input or the metric came from memory."""
    settings, model, inputs = result.settings, result.provenance["model"], result.provenance["inputs"]
    given = {
        name: value
        for name, value in settings.items()
        if value is not None and value != [] and value is not (name in _NEGATED)
    }
    if "ablation" in settings:  # The reference is then where its values came from, and no argument.
        given.pop("reference", None)
    variables = [role for role in inputs if role not in given and (role != "prompts" or "task" not in given)]
    variables += ["metric"] * (given.get("metric") == "custom")
    if "retrieval" in inputs:  # The primaries and the prompts both came from that result.
        given["primary"] = given.pop("retrieval", None)
    if (model["wrapped"] or variables) and result.kind != "reproduce":  # That has no Python function.
        return _call(result.kind, given, variables)
    return _shell(result.kind, given, model)


def _call(kind: str, given: dict[str, Any], variables: list[str]) -> str:
    values = {name: repr(value) for name, value in given.items()}
    values |= {"primary" if name == "retrieval" else name: name for name in variables}
    first = [values.pop("prompts")] if "prompts" in values else []
    if reading := [f"{name}={values.pop(name)}" for name in ("columns", "join") if name in values]:
        first = [f"lesion.read_prompts({', '.join([*first, *reading])})"]
    arguments = ["model", *first, *(f"{name}={value}" for name, value in values.items())]
    return f"lesion.{_FUNCTIONS.get(kind, kind)}({', '.join(arguments)})"


def _shell(kind: str, given: dict[str, Any], model: dict[str, Any]) -> str:
    words = ["lesion", kind, given.pop("name", model["name"])]
    flags = {_NEGATED.get(name, name): name in _NEGATED or value for name, value in given.items()} | {
        "dtype": model["dtype"],  # The default depends on the machine's memory.
        "trust_remote_code": model["remote_code"],
    }
    for name, value in flags.items():
        if value is not False:
            words.append(f"--{name.replace('_', '-')}")
        if not isinstance(value, bool):
            words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return shlex.join(words)
