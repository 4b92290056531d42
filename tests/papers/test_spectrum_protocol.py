import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import lesion
from lesion.data.corpus.corpus import read_text
from lesion.data.prompts import tasks
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.training.options import TrainOptions
from lesion.papers import spectrum
from lesion.papers.protocol import GPT2, Run
from lesion.papers.run import reproduce
from lesion.papers.spectrum import replicas, saes, systems
from lesion.progress import SILENT


def test_the_protocol_measures_every_claim_that_names_no_other_model(monkeypatch):
    torch.manual_seed(0)
    network = GPT2LMHeadModel(GPT2Config(n_embd=12, n_inner=4, n_head=1, n_layer=9, n_positions=16)).eval()
    model = lesion.wrap(network, AutoTokenizer.from_pretrained(GPT2))
    text = read_text(
        [" ".join(map(str, np.random.default_rng(row).integers(500, size=400))) for row in range(8)]
    )
    prompts = tasks.TASKS["ioi-coax"]
    monkeypatch.setitem(tasks.TASKS, "ioi-coax", lambda *arguments: prompts(*arguments)[:4])
    monkeypatch.setitem(SpectrumOptions.__init__.__kwdefaults__, "size", 8)
    monkeypatch.setitem(TrainOptions.__init__.__kwdefaults__, "eval_windows", 2)
    for module, name, value in (
        (spectrum, "_WINDOWS", 32),
        (saes, "_TOKENS", 256),
        (saes, "_WINDOWS", 16),
        (replicas, "_STEPS", 2),
        (replicas, "_WINDOWS", 16),
        (replicas, "_SIZE", 4),
        (systems, "_SAMPLES", 2),
    ):
        monkeypatch.setattr(module, name, value)

    result = reproduce("spectrum", Run(lambda _: model, texts={"text": text}, progress=SILENT))
    claims, checks = result.tables["claims"], result.tables["checks"]
    assert claims["quantity"][claims["measured"].isna()].tolist() == [
        f"{name} exponent" for name in spectrum.LARGER
    ]
    assert checks["measured"].notna().all()
    assert not claims["quantity"].str.startswith("synthetic").any()
    # Random weights must not bear the paper out.
    assert result.summary["claims"]["figure matches"] == 0
