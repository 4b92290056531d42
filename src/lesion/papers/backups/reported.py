"""The paper's figures. `v1` is its first version, and `2.1.0` the later release of its code."""

import math

from lesion.papers.claims import Claim, above, near
from lesion.papers.protocol import GPT2, Run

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
_AUC, _PRECISION, _ACCURACY = 0.03, 0.05, 0.08

_IOI = (
    near("clean 15", "IOI logit difference, seed 15, intact", 2.49027, 0.001),
    near("without primary 15", "IOI logit difference, seed 15, without the primaries", 2.14813, 0.001),
    near("auc single", "2.1.0 AUC, single ablation", 0.603, _AUC),
    near("auc atp", "2.1.0 AUC, AtP", 0.650, _AUC),
    near("auc eap_ig", "2.1.0 AUC, EAP-IG", 0.581, _AUC),
    near("auc grad_drop", "2.1.0 AUC, AtP* GradDrop", 0.665, _AUC),
    near("auc atp_growth", "2.1.0 AUC, AtP, ablated minus intact", 0.911, _AUC),
    near("auc grad_drop_growth", "2.1.0 AUC, AtP* GradDrop, ablated minus intact", 0.938, _AUC),
    near("auc growth", "2.1.0 AUC, growth", 0.941, _AUC),
    near("auc ratio", "2.1.0 AUC, ratio", 0.984, _AUC),
    near("average_precision growth", "2.1.0 average precision, growth", 0.557, _PRECISION),
    near("average_precision ratio", "2.1.0 average precision, ratio", 0.821, _PRECISION),
    near("v1 auc single", "v1 AUC, single ablation", 0.33, _AUC),
    near("auc atp", "v1 AUC, AtP", 0.60, _AUC),
    near("auc eap_ig", "v1 AUC, EAP-IG", 0.70, _AUC),
    near("v1 auc grad_drop", "v1 AUC, AtP* GradDrop with the skip path cut", 0.82, _AUC),
    near("auc co_activation", "v1 AUC, co-activation", 0.92, _AUC),
    near("v1 auc growth", "v1 AUC, growth", 0.91, _AUC),
    near("v1 hits growth", "v1 documented backups in growth's top 20", 6, 1),
    Claim("v1 p", "v1 p for growth beating GradDrop: under 0.05", 0.05, (0, 0.05)),
    near("wake-up documented", "Wake-up: the documented backups' norm over its intact value", 1.15, 0.05),
    near("hand-off primary", "Direct attribution of a primary", 0.76),
    near("hand-off intact documented", "Direct attribution of a documented backup, intact", 0.07),
    near(
        "hand-off after documented", "Direct attribution of a documented backup, without the primaries", 0.21
    ),
    near("freeze growth", "Loss from freezing growth's top eight", 0.90),
    near("freeze documented", "Loss from freezing the documented backups", 0.57),
    near("freeze random", "Loss from freezing eight random heads", 0.27),
    near("freeze co_activation", "Loss from freezing co-activation's top eight", 1.97),
    near("drop primary", "Drop in logit difference, primaries", 0.22),
    near("drop growth", "v1 drop, primaries and growth's top eight", 1.76),
    near("drop growth", "2.1.0 drop, primaries and growth's top eight", 1.08),
    near("drop documented", "Drop, primaries and documented backups", 1.22),
    near("accuracy primary", "Accuracy without the primaries", 0.97, _ACCURACY),
    near("accuracy growth", "v1 accuracy without growth's top eight too", 0.70, _ACCURACY),
    near("accuracy growth", "2.1.0 accuracy without growth's top eight too", 0.78, _ACCURACY),
    near("accuracy documented", "Accuracy without the documented backups too", 0.72, _ACCURACY),
    near("accuracy single", "Accuracy without single ablation's top eight too", 0.24, _ACCURACY),
    near("accuracy random", "Accuracy without eight random heads too", 0.81, _ACCURACY),
    Claim(
        "gap growth",
        "Knock-out accuracy, growth's eight minus the documented",
        -0.02,
        (-_ACCURACY, _ACCURACY),
    ),
    Claim("gap gain", "The same for lesion's own top eight", math.nan, (-_ACCURACY, _ACCURACY)),
)
_CLEAN_STATE = {"single": "single ablation", "atp": "AtP", "eap_ig": "EAP-IG", "grad_drop": "GradDrop"}
_OTHER = (
    Claim(
        "planted auc growth", "Planted backups, AUC of growth: at least the paper's", 0.90, (0.90, math.inf)
    ),
    *(
        Claim(
            f"planted auc {key}",
            f"Planted backups, AUC of {label}: near chance (0.42 to 0.51)",
            0.5,
            (0.4, 0.6),
        )
        for key, label in _CLEAN_STATE.items()
    ),
    Claim("greater-than heads confirmed", "Greater-than: heads confirmed as backups", 0, (0, 0)),
    Claim("greater-than neurons confirmed", "Greater-than: neurons confirmed as backups", 0, (0, 0)),
    near(f"{PYTHIA} induction growth", "Induction on Pythia-160M: growth's drop over random's", 1.88),
    near(
        f"{PYTHIA} induction single", "Induction on Pythia-160M: single ablation's drop over random's", 2.04
    ),
)


def claims(run: Run) -> list[Claim]:
    rows, own = [*_IOI, *_OTHER], [] if run.model is None else [run.model]
    for family, name in ({"Pythia": PYTHIA} | FAMILIES).items():
        text = f"v1 induction on {family} ({name}): growth's drop is 2.1 to 12 times random's"
        rows.append(Claim(f"{name} induction growth", text, 2.1, (2.1, 12), f"--model {name}"))
    for name in dict.fromkeys([GPT2, SMALL[1], *own]):
        if name not in (PYTHIA, *FAMILIES.values()):
            text = f"Induction on {name}: growth's drop over random's is above 1"
            rows.append(above(f"{name} induction growth", text, 1, f"--model {name}", ours=True))
    for name in dict.fromkeys([GPT2, *LARGER, *own]):
        text = f"Wake-up on {name}: the norm of growth's top eight rises"
        rows.append(above(f"{name} wake-up", text, 1, f"--model {name}", ours=name not in (GPT2, *LARGER)))
    return rows
