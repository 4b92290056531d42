"""A canary is planted in every input, and must be in nothing that `--no-text` writes or prints."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lesion
from lesion.papers.planted import key_prompts, word_tokenizer
from tests import needles, spectra, tiny
from tests.dictionaries import samples

CANARY = "zanzibar"
TEXT = "--text texts --length 16"
FIT = f"{TEXT} --tokens 300 --eval-windows 4"


@pytest.fixture
def inputs(cli):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens([CANARY])
    for part in (tiny.network("gpt2"), tokenizer):
        part.save_pretrained("model")
    samples.saved(samples.random("2.resid_pre"), Path("sae"))
    samples.saved(samples.random("0.resid_pre"), Path("first"))
    Path("texts").mkdir()
    rows = [text.replace("w9", CANARY) for text in samples.AWAY]
    pd.DataFrame({"text": rows + rows[:9], "who": [f"{CANARY}{n % 9}" for n in range(129)]}).to_csv(
        "texts/t.csv"
    )
    Path("texts/headless.csv").write_text(f"{CANARY} w1,3\nw2,4")
    Path("texts/about.json").write_text(f'{{"{CANARY}": 1}}')
    prompts = pd.DataFrame(key_prompts(24)).replace({"w9": CANARY, "k1": CANARY}, regex=True)
    prompts.assign(side=[f"{CANARY} a", f"{CANARY} b"] * 12, template=CANARY).to_csv("p.csv", index=False)
    # A model that retrieves, and whose word for the answer w1 is the canary.
    for part in (needles.network(), word_tokenizer()):
        part.save_pretrained("retriever")
    (words := Path("retriever/tokenizer.json")).write_text(words.read_text().replace('"w1"', f'"{CANARY}"'))
    found = pd.DataFrame(needles.NEEDLES).replace("w1", CANARY).assign(relation=CANARY)
    found.to_json("n.json", orient="records")
    Path("hay.txt").write_text(needles.HAYSTACK[0])


@pytest.mark.parametrize(
    "arguments",
    [
        f"prune {TEXT} --group-by who --sparsity 0.1 --no-baselines --windows 8 --eval-windows 4",
        f"spectrum {TEXT} --size 4 --windows 32 --layers 0",
        f"train-dictionary {FIT} --group-by who --init sae",
        f"adapt {FIT} --group-by who --dictionary sae --reference texts",
        "sweep --prompts p.csv --units mlps",
        "circuit --prompts p.csv --method eap --columns answer=,wrong_answer=",
        "backups --prompts p.csv --primary L1H0 --text texts",
        "audit --prompts p.csv --circuit L1H0 --text texts",
        "probe --prompts p.csv --target side --layers 1 --no-untrained",
        "retrieval --needles n.json --haystack hay.txt --length 24 --trials 32 --top 1 --max-new-tokens 1",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_no_command_gives_the_canary_away(cli, inputs, arguments, monkeypatch):
    command, *flags = arguments.split()
    status, out, err = cli(
        command, "retriever" if command == "retrieval" else "model", *flags, "--no-text", "--out", "r"
    )
    assert (status, CANARY in out + err) == (0, False), err
    # A pruned model comes with the tokenizer, which has the word whatever the input.
    written = [path for path in Path("r").rglob("*.*") if not path.name.startswith("tokenizer")]
    assert [path for path in written if CANARY.encode() in path.read_bytes()] == []
    # What a dictionary's feature stands for can be looked up.
    assert not any("feature" in table for table in lesion.load_result("r").tables.values())


@pytest.mark.parametrize("arguments", ["train-dictionary --site 0.resid_pre", "adapt --dictionary first"])
def test_a_dictionary_of_the_embeddings_is_refused_before_the_model_is_loaded(cli, inputs, arguments):
    status, _, err = cli(*arguments.split(), "model", *FIT.split(), "--no-text")
    assert (status, "list of the text's tokens" in err, "Loading" in err) == (2, True, False)


def test_from_python_too(tmp_path):
    model, sae = tiny.model("gpt2"), samples.saved(samples.random("0.resid_post"), tmp_path)
    with pytest.raises(lesion.LesionError, match="list of the text's tokens"):
        lesion.train_dictionary(model, samples.HOME, site="0.mlp_in", keep_text=False)
    with pytest.raises(lesion.LesionError, match="list of the text's tokens"):
        lesion.adapt_dictionary(model, sae, samples.HOME, keep_text=False)


def test_a_spectrum_keeps_its_eigenvalues_and_not_the_components_that_name_its_words():
    model, text = tiny.model("llama"), samples.text(5, 11)
    shown, hidden = (spectra.fit(model, text, layers=0, size=6, keep_text=keep) for keep in (True, False))
    centred = model.hf_model.get_input_embeddings().weight.detach().numpy() - shown.arrays["0.mean"]
    inside = np.linalg.norm(centred @ shown.arrays["0.components"], axis=1) / np.linalg.norm(centred, axis=1)
    assert np.flatnonzero(inside > 0.999).tolist() == [5, 6, 7, 8, 9, 10]
    assert hidden.arrays == {}
    assert hidden.tables["eigenvalues"].equals(shown.tables["eigenvalues"])
    with pytest.raises(lesion.LesionError, match="--no-text"):
        lesion.Koopman(hidden)
