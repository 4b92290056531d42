"""The paper's figures. `v1` is its first version, and `2.1.0` the later release of its code."""

from typing import Any

from lesion.papers.claims import Claim, above, below, figure, measured_on
from lesion.papers.options import GPT2, ReproduceOptions

EXACT: dict[str, Any] = {"ablation": "zero", "exact": True, "holdout": 0}
"""How the paper searches, as keywords of `find_backups`."""
PYTHIA = "EleutherAI/pythia-160m"
SMALL = (PYTHIA, "HuggingFaceTB/SmolLM2-135M-Instruct")
LARGER = ("openai-community/gpt2-medium", "openai-community/gpt2-large")
# The paper's other families, each by a small member.
FAMILIES = {
    "GPT-Neo": "EleutherAI/gpt-neo-125m",
    "Gemma": "google/gemma-2-2b",
    "Llama": "meta-llama/Llama-3.2-1B",
    "Qwen": "Qwen/Qwen2.5-0.5B",
    "OLMo": "allenai/OLMo-2-0425-1B",
}
# Chance, for a score and for a choice of two names; and the documented backups' share of the candidates.
_CHANCE, _SHARE = 0.5, 8 / 141
# The paper's figures without the primaries alone, and its accuracy without the documented backups too.
_DROP, _ACCURACY, _DOCUMENTED = 0.22, 0.97, 0.72
_AUCS = {
    "single": ("single ablation", 0.603),
    "atp": ("AtP", 0.650),
    "eap_ig": ("EAP-IG", 0.581),
    "grad_drop": ("AtP* GradDrop", 0.665),
    "atp_growth": ("AtP, ablated minus intact", 0.911),
    "grad_drop_growth": ("AtP* GradDrop, ablated minus intact", 0.938),
    "growth": ("growth", 0.941),
    "ratio": ("ratio", 0.984),
}

_SEED_15 = "IOI logit difference, seed 15"
# 2.1.0 fixes its prompts and seeds, and the run uses those.
_FIXED = (
    figure("clean 15", f"{_SEED_15}, intact", 2.49027, 0, exact=True),
    figure("without primary 15", f"{_SEED_15}, without the primaries", 2.14813, 2.49027, exact=True),
    *(
        figure(f"auc {key}", f"2.1.0 AUC, {text}", value, _CHANCE, exact=True)
        for key, (text, value) in _AUCS.items()
    ),
    figure("average_precision growth", "2.1.0 average precision, growth", 0.557, _SHARE, exact=True),
    figure("average_precision ratio", "2.1.0 average precision, ratio", 0.821, _SHARE, exact=True),
)
_V1_ENERGIES = (
    figure("v1 auc single", "v1 AUC, single ablation", 0.33, _CHANCE),
    figure("v1 auc growth", "v1 AUC, growth", 0.91, _CHANCE),
    figure("v1 hits growth", "v1 documented backups in growth's top 20", 6, 20 * _SHARE),
    below("v1 p", "v1 p for growth beating GradDrop", 0.05),
)
_V1_BY_LATER_METHODS = (
    figure("auc atp", "v1 AUC, AtP", 0.60, _CHANCE),
    figure("auc eap_ig", "v1 AUC, EAP-IG", 0.70, _CHANCE),
    figure("drop growth", "v1 drop, primaries and growth's top eight", 1.76, _DROP),
    figure("accuracy growth", "v1 accuracy without growth's top eight too", 0.70, _ACCURACY),
    figure("gap growth", "v1 accuracy, growth's eight minus the documented", -0.02, _ACCURACY - _DOCUMENTED),
)
_SAMPLED = (
    figure("v1 auc grad_drop", "v1 AUC, AtP* GradDrop with the skip path cut", 0.82, _CHANCE),
    figure("auc co_activation", "v1 AUC, co-activation", 0.92, _CHANCE),
    figure("wake-up documented", "Wake-up: the documented backups' norm over its intact value", 1.15, 1),
    figure("hand-off primary", "Direct attribution of a primary", 0.76, 0),
    figure("hand-off intact documented", "Direct attribution of a documented backup, intact", 0.07, 0),
    figure(
        "hand-off after documented",
        "Direct attribution of a documented backup, without the primaries",
        0.21,
        0.07,
    ),
    figure("freeze growth", "Loss from freezing growth's top eight", 0.90, 0),
    figure("freeze documented", "Loss from freezing the documented backups", 0.57, 0),
    figure("freeze random", "Loss from freezing eight random heads", 0.27, 0),
    figure("freeze co_activation", "Loss from freezing co-activation's top eight", 1.97, 0),
    figure("drop primary", "Drop in logit difference, primaries", _DROP, 0),
    figure("drop growth", "2.1.0 drop, primaries and growth's top eight", 1.08, _DROP),
    figure("drop documented", "Drop, primaries and documented backups", 1.22, _DROP),
    figure("accuracy primary", "Accuracy without the primaries", _ACCURACY, _CHANCE),
    figure("accuracy growth", "2.1.0 accuracy without growth's top eight too", 0.78, _ACCURACY),
    figure("accuracy documented", "Accuracy without the documented backups too", _DOCUMENTED, _ACCURACY),
    figure("accuracy single", "Accuracy without single ablation's top eight too", 0.24, _ACCURACY),
    figure("accuracy random", "Accuracy without eight random heads too", 0.81, _ACCURACY),
    *(
        figure(f"{PYTHIA} induction {key}", f"Induction on Pythia-160M: {text}'s drop over random's", drop, 1)
        for key, text, drop in (("growth", "growth", 1.88), ("single", "single ablation", 2.04))
    ),
)
_GREATER_THAN = tuple(
    figure(f"greater-than {units} confirmed", f"Greater-than: {units} confirmed as backups", 0, 1)
    for units in ("heads", "neurons")
)
# The paper's benchmark has gated vectors and no network. lesion's planted networks are among its checks.
_SYNTHETIC = (
    figure("vectors auc growth", "Synthetic benchmark, AUC of growth", 0.90, _CHANCE, None),
    figure(
        "vectors auc intact", "Synthetic benchmark, AUC of intact-state scores", 0.42, 1, None, up_to=0.51
    ),
)


def claims(options: ReproduceOptions) -> list[Claim]:
    rows = [*_FIXED, *_SAMPLED, *map(_wake_up, (GPT2, *LARGER))]
    for family, name in ({"Pythia": PYTHIA} | FAMILIES).items():
        text = f"v1 induction on {family}: growth's drop over random's"
        rows.append(figure(f"{name} induction growth", text, 2.1, 1, f"--model {name}", up_to=12))
    return [
        *rows,
        *_SYNTHETIC,
        *measured_on("" if options.full else "32 prompts of one seed", _V1_ENERGIES),
        *measured_on("2.1.0's method", _V1_BY_LATER_METHODS),
        *measured_on("lesion's own search", _GREATER_THAN),
    ]


def checks(options: ReproduceOptions) -> list[Claim]:
    chosen = [] if options.model is None else [options.model]
    rows = [
        figure("gap gain", "Accuracy, lesion's top eight minus the documented", 0, _ACCURACY - _DOCUMENTED),
        figure("planted auc growth", "Planted backups, AUC of growth", 1, _CHANCE),
    ]
    rows += [
        figure(f"planted auc {key}", f"Planted backups, AUC of {_AUCS[key][0]}", _CHANCE, 1)
        for key in ("single", "atp", "eap_ig", "grad_drop")
    ]
    for name in dict.fromkeys([GPT2, SMALL[1], *chosen]):
        if name not in (PYTHIA, *FAMILIES.values()):
            text = f"Induction on {name}: growth's drop over random's"
            rows.append(above(f"{name} induction growth", text, 1, f"--model {name}"))
    return rows + [_wake_up(name) for name in chosen if name not in (GPT2, *LARGER)]


def _wake_up(name: str) -> Claim:
    return above(f"{name} wake-up", f"Wake-up of growth's top eight on {name}", 1, f"--model {name}")
