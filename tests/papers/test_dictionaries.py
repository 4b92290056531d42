import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lesion
from lesion.methods.common.fidelity import HeldOut
from lesion.papers.claims import Log
from lesion.papers.dictionaries import planted, protocol, theory
from lesion.papers.options import ReproduceOptions
from lesion.papers.run import reproduce
from lesion.stats.bootstrap import Bootstrap
from tests import tiny
from tests.dictionaries import samples


def test_every_claim_is_measured_on_a_small_model(monkeypatch):
    monkeypatch.setattr(protocol, "LENGTH", 24)
    monkeypatch.setattr(protocol, "WINDOWS", {"home": 100, "shift": 40, "choice": 4, "test": 8})
    monkeypatch.setattr(planted, "_SEEDS", 2)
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


def test_the_rotation_undoes_a_turn_and_harms_a_decoder_that_is_still_right():
    turned, _, kept = (
        planted.error_ratio(np.random.default_rng(0), *case) for case in planted.CASES.values()
    )
    assert turned < 0.5
    assert kept > 2


def test_theorem_1_is_an_equality_in_a_plane():
    """With variances 9 and 1, a line at 30° loses 8 · sin²(30°) more than the best, of 10 in all."""
    values = np.tile(np.array([[3, 1], [3, -1], [-3, 1], [-3, -1]], "f"), (4, 1))
    test = HeldOut.__new__(HeldOut)
    test.pair, test.windows, test.bootstrap = (None, torch.tensor(values)), range(4), Bootstrap(range(4), 0)
    theory.measure_theorem(log := Log(), np.array([[3**0.5, 1]], "f"), values, test, 1)
    assert log.table()["value"].tolist() == pytest.approx([0.2, 1, 0.1], rel=1e-4)
