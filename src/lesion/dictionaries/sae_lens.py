"""SAELens's format, from before and after its version 6."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from lesion.dictionaries import stored
from lesion.dictionaries.dictionary import Activation, Dictionary, Normalisation
from lesion.dictionaries.stored import OURS, Config, Weights
from lesion.sites import Input, Site, find_site, names_module
from lesion.units import Kind

WEIGHTS = "sae_weights.safetensors"
_ARCHITECTURES: dict[str, Activation] = {
    "standard": "relu",
    "topk": "topk",
    "abstopk": "abstopk",
    "jumprelu": "jumprelu",
    "batchtopk": "jumprelu",
    "matryoshka_batchtopk": "jumprelu",
    "gated": "gated",
    "transcoder": "relu",
    "skip_transcoder": "relu",
    "topk_transcoder": "topk",
    "topk_skip_transcoder": "topk",
    "jumprelu_transcoder": "jumprelu",
    "jumprelu_skip_transcoder": "jumprelu",
}
_FIELDS = """
    architecture d_in d_out d_sae dtype device apply_b_dec_to_input normalize_activations reshape_activations
    metadata k rescale_acts_by_decoder_norm
    decoder_init_norm l1_coefficient lp_norm l1_warm_up_steps use_sparse_activations aux_loss_coefficient
    jumprelu_init_threshold jumprelu_bandwidth jumprelu_sparsity_loss_mode jumprelu_tanh_scale
    jumprelu_ste_to_input l0_coefficient l0_warm_up_steps pre_act_loss_coefficient target_l0 topk_threshold_lr
    matryoshka_widths use_matryoshka_aux_loss
""".split()  # noqa: SIM905
_METADATA = """
    model_name model_class_name model_from_pretrained_kwargs hook_name hook_name_out dataset_path context_size
    prepend_bos seqpos_slice exclude_special_tokens neuronpedia_id sae_lens_training_version
""".split()  # noqa: SIM905
_RENAMED = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_UNFOLDED = "expected_average_only_in"


def read(path: Path) -> Dictionary:
    config, weights = Config(path.with_name("cfg.json")), Weights(path)
    values = {_RENAMED.get(name, name): value for name, value in config.values.items()}
    about = _metadata(config, values)
    architecture = config.choice("architecture", values.get("architecture", "standard"), _ARCHITECTURES)
    activation, transcoder = _ARCHITECTURES[architecture], architecture.endswith("transcoder")
    if config.choice("activation_fn", values.get("activation_fn") or "relu", ("relu", "topk")) == "topk":
        activation = "abstopk" if _old_topk(config).get("signed") else "topk"
    normalisation = values.get("normalize_activations") or "none"
    normalisation = _UNFOLDED if normalisation is True else normalisation
    config.choice(
        "normalize_activations", normalisation, get_args(Normalisation) + (_UNFOLDED,) * (not transcoder)
    )

    width = "o" if transcoder else "i"
    encoder, bias = weights.take("W_enc", "if").T.contiguous(), weights.take("b_dec", width)
    dictionary = Dictionary(
        encoder,
        weights.take("b_mag" if activation == "gated" else "b_enc", "f"),
        weights.take("W_dec", f"f{width}"),
        bias,
        activation,
        offset=bias if not transcoder and config.flag("apply_b_dec_to_input", True) else None,
        skip=weights.take("W_skip", "oi") if "skip" in architecture else None,
        normalisation=cast(Normalisation, "none" if normalisation == _UNFOLDED else normalisation),
        transcoder=transcoder,
        rescaled={_UNFOLDED: True, "none": False if transcoder else None}.get(normalisation, False),
        config=about,
    )
    config.check_sizes(
        {"d_in": weights.sizes["i"], "d_sae": weights.sizes["f"], "d_out": weights.sizes[width]}
    )
    dictionary = _with_activation(dictionary, config, weights)
    weights.finish()
    return _with_site(dictionary, config, about)


def _metadata(config: Config, values: dict[str, Any]) -> dict[str, Any]:
    if "metadata" in values:
        config.refuse_others(_FIELDS)
        about = config.section(values["metadata"], "metadata")
    else:  # Older files hold all of the trainer's settings, side by side.
        about = {name: values[name] for name in (*_METADATA, "hook_head_index") if name in values}
    if about.get("hook_head_index") is not None:
        raise config.refuse("hook_head_index", about["hook_head_index"])
    return about


def _old_topk(config: Config) -> dict[str, Any]:
    return config.section(config.values.get("activation_fn_kwargs"), "activation_fn_kwargs")


def _with_site(dictionary: Dictionary, config: Config, about: dict[str, Any]) -> Dictionary:
    ours, hook = config.section(about.get(OURS), OURS), str(about.get("hook_name"))
    site = find_site(hook)
    if dictionary.transcoder and site and (out := about.get("hook_name_out")):
        written = find_site(str(out))
        if not written or written.point != (site.point.layer, Kind.MLP_OUT):
            raise config.refuse("hook_name_out", out)
    loading = config.section(about.get("model_from_pretrained_kwargs"), "model_from_pretrained_kwargs")
    centred = False if loading.get("center_writing_weights") is False else None
    # In TransformerLens 2, this hook follows a LayerNorm's gain and bias unless they were folded away.
    rival = replace(site, input=Input.MLP) if site and site.input is Input.NORMALIZED else None
    placed = replace(dictionary, site=site, rival=rival, by_module=names_module(hook), centred=centred)
    return stored.with_ours(placed, ours, config)


def _with_activation(dictionary: Dictionary, config: Config, weights: Weights) -> Dictionary:
    changes: dict[str, Any] = {}
    if dictionary.activation in ("topk", "abstopk"):
        changes["k"] = config.k(_old_topk(config).get("k", config.values.get("k")), len(dictionary))
    elif dictionary.activation == "gated":
        changes |= {"gate_bias": weights.take("b_gate", "f"), "log_gain": weights.take("r_mag", "f")}
    elif "topk_threshold" in weights:
        changes["threshold"] = weights.take("topk_threshold", "").repeat(len(dictionary))
    elif "log_threshold" in weights:
        changes["threshold"] = weights.take("log_threshold", "f").exp()
    elif dictionary.activation == "jumprelu":
        changes["threshold"] = weights.take("threshold", "f")
    dictionary = replace(dictionary, **changes)
    if config.flag("rescale_acts_by_decoder_norm", False):
        # Folded in, or a new decoder would change the codes.
        dictionary = dictionary.with_unit_directions()
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in weights:
            dictionary = replace(dictionary, decoder=dictionary.decoder * weights.take(name, "f")[:, None])
    return dictionary


def write(dictionary: Dictionary, folder: Path) -> None:
    subtracts = dictionary.offset is not None and not dictionary.transcoder
    saved, site = dictionary.with_offset(dictionary.bias if subtracts else None), dictionary.site
    architecture: str = "standard" if saved.activation == "relu" else saved.activation
    config: dict[str, Any] = {"k": saved.k, "rescale_acts_by_decoder_norm": False} if saved.k else {}
    about = dict(saved.config) if saved.format == "sae_lens" else {}
    if saved.transcoder:
        kind = "" if saved.activation == "relu" else f"{saved.activation}_"
        architecture = kind + "skip_" * (saved.skip is not None) + "transcoder"
        config["d_out"] = len(saved.bias)
    if site and not (saved.by_module and "hook_name" in about):
        about["hook_name"] = site.hook
        about |= {"hook_name_out": Site(site.point).hook} if saved.transcoder else {}
    config |= {
        "architecture": architecture,
        "d_in": saved.encoder.shape[1],
        "d_sae": len(saved),
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": subtracts,
        "normalize_activations": saved.normalisation,
        "reshape_activations": "hook_z" if site and site.point.kind is Kind.HEADS else "none",
        # SAELens reads a file with no version, or an earlier one, by its old layout.
        "metadata": about | {"sae_lens_version": "6.0.0", OURS: stored.ours(saved)},
    }
    tensors = {
        "W_enc": saved.encoder.T,
        "b_mag" if saved.activation == "gated" else "b_enc": saved.encoder_bias,
        "W_dec": saved.decoder,
        "b_dec": saved.bias,
        "threshold": saved.threshold,
        "b_gate": saved.gate_bias,
        "r_mag": saved.log_gain,
        "W_skip": saved.skip,
    }
    stored.write(folder, WEIGHTS, tensors, config)
