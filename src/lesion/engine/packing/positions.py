"""How a model numbers its tokens, and how many it can take."""

from typing import Any

from torch import Tensor

from lesion.engine.packing.prefix_tree import Batch, View


def _skipping_padding(model: Any) -> Any:
    """The embeddings of RoBERTa and its kin, which count on from the padding token's id, and skip it."""
    embeddings = getattr(model.base_model, "embeddings", None)
    return embeddings if hasattr(embeddings, "create_position_ids_from_input_ids") else None


def position_ids(model: Any, batch: Batch) -> Tensor:
    """[N] the numbers that the model would give the nodes in passes of their own."""
    if (own := _skipping_padding(model)) is None:
        return batch.positions
    return View(batch).flat(own.create_position_ids_from_input_ids(batch.tokens[batch.grid], own.padding_idx))


def context(model: Any) -> int | None:
    """The most tokens that it has positions for."""
    config, own = model.config.get_text_config(), _skipping_padding(model)
    size = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    return size if own is None else int(size - own.padding_idx - 1)


def short_rope(model: Any) -> int | None:
    """With LongRoPE, the longest sequence that gets the original rotary table."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    long = (x for x in (rope, *rope.values()) if isinstance(x, dict) and x.get("rope_type") == "longrope")
    return next((int(own["original_max_position_embeddings"]) for own in long), None)
