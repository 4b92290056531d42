"""One closed-form fit of a GPT-2 dictionary, beside fine-tuning it to the same held-out error.

python benchmarks/adaptation.py DICTIONARY TEXT
"""

import sys
from dataclasses import replace

from timing import Row, timed

import lesion
from lesion.data.corpus.corpus import read_text
from lesion.data.corpus.windows import split_windows
from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.files import open_dictionary
from lesion.dictionaries.site_values import read_site
from lesion.dictionaries.training import Recipe, Trainer
from lesion.engine.forward.runner import running
from lesion.methods.adaptation.refit import Refitter, Setting
from lesion.stats.seeds import stream

TOKENS = 2048


def rows(path, text):
    model, opened = lesion.load("openai-community/gpt2"), open_dictionary(path)
    dictionary, original = opened.dictionary, Decoder.of(opened.dictionary)
    encoder = Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)
    used, held_out = split_windows(read_text(text), encoder, 128, (520, 32), 0)
    used = [used[i] for i in stream(0, "order").permutation(len(used))]
    with running(model) as runner:

        def collect(tokens):
            return [own[:tokens] for own in read_site(runner, opened.site, used[: -(-tokens // 127)])]

        test = read_site(runner, opened.site, held_out)
        (reading, pair), encoded = timed(lambda: collect(TOKENS)), encode(dictionary, *test)
        print(
            f"{len(dictionary):,} features. Error {encoded.fvu(original):.3f}. Collecting takes "
            f"{reading:.2f} s."
        )

        def fit(setting):
            """From activations to a decoder, with nothing cached."""
            return Refitter(original, [encode(dictionary, *pair)]).fit(setting)

        refitter = Refitter(original, [encode(dictionary, *pair)])
        grid = [Setting("ridge", penalty=refitter.regression.unit * 2**power) for power in range(-1, 6)]
        ridge = min(grid, key=lambda setting: encoded.fvu(refitter.fit(setting)))
        gae = replace(ridge, method="gae", rank=512, geometry_penalty=ridge.penalty / 2)
        for setting in (gae, ridge):
            seconds, decoder = timed(lambda setting=setting: fit(setting), 3)
            print(f"{setting.method}: {seconds:.2f} s, error {(target := encoded.fvu(decoder)):.3f}")

        def tune(inputs, targets):
            recipe = Recipe(len(dictionary), k=dictionary.k)
            trainer = Trainer(recipe, inputs.numpy(), targets.numpy(), model.device, dictionary)
            while trainer.step < trainer.steps:
                trainer.advance()
            return trainer.dictionary

        for tokens in (TOKENS * 2**power for power in range(6)):
            collecting, more = timed(lambda tokens=tokens: collect(tokens))
            training, tuned = timed(lambda more=more: tune(*more))
            error = encode(tuned, *test).fvu(Decoder.of(tuned))
            print(
                f"Fine-tuning on {tokens:,} tokens: {training:.1f} s, error {error:.3f}, "
                f"{training / seconds:.0f}× the ridge fit, or "
                f"{(collecting + training) / (reading + seconds):.0f}× with collecting."
            )
            if error <= target:
                break
    other = f"Fine-tuning on {tokens:,} tokens, {'to as low an' if error <= target else 'to a higher'} error"
    return [Row(f"Ridge refit of {len(dictionary):,} features, {TOKENS:,} tokens", seconds, other, training)]


if __name__ == "__main__":
    rows(*sys.argv[1:])
