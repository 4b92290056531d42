import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lesion
from lesion.papers.claims import Log
from lesion.papers.dictionaries import protocol, theory
from lesion.papers.options import ReproduceOptions
from lesion.papers.run import reproduce
from tests import tiny
from tests.dictionaries import samples


def test_every_claim_is_measured_on_a_small_model(monkeypatch):
    monkeypatch.setattr(protocol, "LENGTH", 24)
    monkeypatch.setattr(protocol, "WINDOWS", {"home": 100, "shift": 40, "choice": 4, "test": 8})
    core = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    model = lesion.wrap(tiny.network("gpt2", vocab_size=256), PreTrainedTokenizerFast(tokenizer_object=core))
    code = [document.text[:400] for document in protocol.texts.python_source().documents]
    texts = {"text": samples.HOME, "eval_text": code, "shift": samples.AWAY}
    options = ReproduceOptions("dictionaries", model="small", progress=False, **texts)
    result = reproduce(options, lambda _: model)
    claims, values = result.tables["claims"], result.tables["measurements"].set_index("quantity")["value"]
    assert (claims["measured"].isna() == claims["quantity"].str.contains("finance")).all()
    assert set(claims["status"]) == {"inconclusive", "not run"}
    assert result.tables["checks"]["measured"].notna().all()
    for method in ("fine-tuned", "SAEBoost", "ridge"):
        assert values[f"SAE domain {method} fvu"] < values["SAE domain fixed fvu"]


def test_the_mixtures_of_two_planted_domains():
    """The decoder spans the first axis. With enough of the other domain, the second is the best."""
    home, away = np.diag([3, 1, 0.5]).astype("f"), np.diag([1, 4, 0.5]).astype("f")
    theory.measure_mixtures(log := Log(), home[:1], home, away, 1)
    values = log.table().set_index("quantity")["value"]
    assert [values[f"mixture {share} gap"] for share in ("0%", "25%", "50%")] == pytest.approx([0, 0, 2**0.5])
    assert values["mixture 100% excess loss"] == pytest.approx((16 - 1) / 3)
    assert values["mixture 100% shift"] == pytest.approx(np.hypot(8, 15) / 3)
    assert values["gap over bound"] <= 1
