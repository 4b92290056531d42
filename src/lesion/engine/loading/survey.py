"""A model's shape, and what the engine can do with it."""

from typing import Any

from lesion.engine.measure import attribution
from lesion.engine.model.model import Model
from lesion.units import OWN_KINDS


def survey(model: Model) -> dict[str, Any]:
    anatomy = model.anatomy
    obstacles = {
        kind.word: next(filter(None, map(anatomy.obstacle, model.points(kind))), None) for kind in OWN_KINDS
    }
    obstacles["attribution"] = attribution.obstacle(model)
    obstacles["chat"] = (
        None if getattr(model.tokenizer, "chat_template", None) else "its tokenizer has no chat template"
    )
    return model.describe() | {
        "n_parameters": sum(parameter.numel() for parameter in model.hf_model.parameters()),
        "width": anatomy.width,
        "n_kv_heads": anatomy.n_kv_heads,
        "head_width": anatomy.head_width,
        "n_neurons": max(layer.n_neurons for layer in anatomy.layers),
        "vocabulary": anatomy.vocabulary,
        "max_tokens": model.max_tokens,
        "supported": [name for name, obstacle in obstacles.items() if obstacle is None],
        "unsupported": {name: obstacle for name, obstacle in obstacles.items() if obstacle},
    }
