"""Small results with every option on, like those saved under fixtures/format-1."""

import lesion
from benchmarks import known_directions as known
from lesion.dictionaries.files import Opened
from lesion.papers.options import ReproduceOptions
from lesion.papers.planted import WORDS, key_prompts, word_tokenizer
from lesion.papers.run import reproduce
from lesion.sites import parse_site
from tests import circuits, needles, probes, spectra, tiny
from tests.dictionaries import samples

TEXT = [" ".join(WORDS[3 + (row + 1) * place % 28] for place in range(16)) for row in range(12)]
SAE = Opened(samples.identity("1.heads", 64), parse_site("1.heads"), None, None, None)


def small():
    network = tiny.network("gpt2", hidden_size=8, num_hidden_layers=2, num_attention_heads=2, n_positions=128)
    return lesion.wrap(network, word_tokenizer())


def checks(planted):
    options = {"known": "L4H1,L0H3", "synergy": "L2H0,L4H1", "until_gone": True, "text": TEXT}
    return lesion.find_backups(planted, key_prompts(24), primary="L2H0", progress=False, **options)


def retrieval(_):
    questions = [{"context": f"w9 k{i} w10", "question": "?", "answer": f"w{i}"} for i in range(2)]
    return needles.find(ablation="output", trials=16, questions=questions, cache=True, rescue=True)


def dictionary(text=samples.HOME, **options):
    return lesion.train_dictionary(small(), text, tokens=600, epochs=20, length=16, progress=False, **options)


def adapt(_):
    options = {"reference": samples.HOME, "method": "ridge", "tokens": 200, "length": 16, "eval_windows": 8}
    return lesion.adapt_dictionary(
        small(), dictionary(site="1.resid_pre"), samples.AWAY, progress=False, **options
    )


def spectrum(_):
    sae = dictionary(site="1.resid_pre")
    return spectra.fit(small(), compare=small(), dictionary=sae, size=4, windows=32)


def audit(_):
    rows = [
        own | {"template": "ab"[i % 2], "needle": own["key"]} for i, own in enumerate(circuits.prompts(48))
    ]
    options = {
        "target": "key",
        "dictionary": SAE,
        "max_units": 1,
        "keep_text": False,
        "thresholds": "necessary=0.6",
    }
    return circuits.audit(circuits.network(), None, rows, **options)


def direction(_):
    model, rows = lesion.wrap(known.planted(0).network, known.tokenizer()), known.prompts(40, 0, agreeing=0.7)
    return lesion.find_direction(model, rows, target="number", text=known.ordinary_text(0), progress=False)


MAKERS = {
    "audit-edges": lambda _: circuits.audit(circuits.network(), "input->a1.h0<v>@key,a1.h0->logits"),
    "direction": direction,
    "look": lambda _: lesion.look(small(), key_prompts(4), top=2, progress=False),
    "look-passages": lambda _: lesion.look(small(), text=TEXT, units="L1N3", top=2, progress=False),
    "audit": audit,
    "circuit": lambda _: lesion.find_circuit(circuits.network(), circuits.prompts(32), progress=False),
    "spectrum": spectrum,
    "adapt": adapt,
    "train-dictionary": lambda _: dictionary(samples.AWAY, init=dictionary(site="1.mlp_in")),
    "backups-checks": checks,
    "prune": lambda _: lesion.prune(small(), TEXT, length=16, windows=8, eval_windows=2, progress=False),
    "retrieval": retrieval,
    "probe": lambda _: lesion.probe(
        probes.network(), probes.prompts(48), target="key", routes=True, keep_text=False, progress=False
    ),
    "reproduce": lambda _: reproduce(
        ReproduceOptions("pruning", model="small", progress=False), lambda _: small()
    ),
}
