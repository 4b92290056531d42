"""The command or call that makes a result again."""

import shlex

from lesion.results.result import Result


def command(result: Result) -> str:
    """A shell command, or a Python call if the model or the prompts came from memory."""
    settings, model = result.settings, result.provenance["model"]
    if model["wrapped"] or not (settings["task"] or settings["prompts"]):
        names = ("primary", "ablation", "exact", "holdout", "min_gain", "bos", "keep_text", "seed")
        source = repr(settings["prompts"]) if settings["prompts"] else "prompts"
        source = f"task={settings['task']!r}" if settings["task"] else source
        return f"lesion.find_backups(model, {source}, {', '.join(f'{n}={settings[n]!r}' for n in names)})"
    flags = {
        "--task": settings["task"],
        "--prompts": settings["prompts"],
        "--primary": ",".join(settings["primary"] or ()),
        "--ablation": settings["ablation"],
        "--holdout": str(settings["holdout"]),
        "--min-gain": str(settings["min_gain"]),
        "--seed": str(settings["seed"]),
        "--device": model["device"] != "cpu" and model["device"],
        "--dtype": model["dtype"] != "float32" and model["dtype"],
    }
    switches = {
        "--exact": settings["exact"],
        "--bos": settings["bos"],
        "--no-text": not settings["keep_text"],
    }
    words = ["lesion", result.kind, model["name"]]
    words += [word for flag, value in flags.items() if value for word in (flag, value)]
    return shlex.join(words + [flag for flag, on in switches.items() if on])
