"""The command or call that makes a result again."""

import shlex

from lesion.results.result import Result

_FUNCTIONS = {"backups": "find_backups"}
# Settings that follow from the others, or that are passed in another way.
_NOT_OPTIONS = ("task", "prompts", "reference")


def command(result: Result) -> str:
    """A shell command, or a Python call if the model, the prompts or the metric came from memory."""
    settings, model = result.settings, result.provenance["model"]
    given = {k: v for k, v in settings.items() if k not in _NOT_OPTIONS and v is not None and v is not False}
    given = {k: v for k, v in given.items() if k != "keep_text"} | (
        {} if settings["keep_text"] else {"keep_text": False}
    )
    own_metric = settings["metric"] == "custom"
    if model["wrapped"] or own_metric or not (settings["task"] or settings["prompts"]):
        source = repr(settings["prompts"]) if settings["prompts"] else "prompts"
        source = f"task={settings['task']!r}" if settings["task"] else source
        options = (f"{k}={'metric' if k == 'metric' and own_metric else repr(v)}" for k, v in given.items())
        return f"lesion.{_FUNCTIONS.get(result.kind, result.kind)}(model, {source}, {', '.join(options)})"

    flags = {"task": settings["task"], "prompts": settings["prompts"]} | given
    flags |= {
        "no_text": flags.pop("keep_text", True) is False,
        "device": model["device"] != "cpu" and model["device"],
        "dtype": model["dtype"] != "float32" and model["dtype"],
        "trust_remote_code": model["remote_code"],
    }
    words = ["lesion", result.kind, model["name"]]
    for name, value in flags.items():
        if value is not None and value is not False:
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return shlex.join(words)
