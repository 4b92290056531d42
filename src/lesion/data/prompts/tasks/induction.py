"""Induction (Olsson et al. 2022): a list of random words starts over, and must be continued."""

from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.tasks.words import SIZE, Encode, fill, same_length
from lesion.stats.seeds import stream

_WORDS = (  # noqa: SIM905
    "apple army bird blood bridge brush card chair cloud coat corn desk door dream dust engine field "
    "fire fish flag forest glass gold grass horse island judge king lake leaf lion milk money moon music "
    "night ocean paper piano plane queen rain river road rock salt ship snow song star stone sugar table "
    "tower train tree wall water wheel wind wolf wood"
).split()
_LISTED, _REPEATED = 10, 5


def induction(seed: int, encode: Encode) -> list[Prompt]:
    """The wrong answer is in the list too, so copying will not do. The counterfactual swaps the two."""
    pool = same_length(_WORDS, encode, 2 * _LISTED)
    template = (
        "Words:"
        + "".join(f" {{w{i}}}" for i in range(_LISTED))
        + "."
        + "".join(f" {{r{i}}}" for i in range(_REPEATED))
    )
    prompts = []
    for row in range(SIZE):
        rng = stream(seed, "induction", row)
        words = [str(word) for word in rng.choice(pool, _LISTED, replace=False)]
        fields = {f"w{i}": word for i, word in enumerate(words)} | {
            f"r{i}": words[i] for i in range(_REPEATED)
        }
        cue, target, other = f"w{_REPEATED - 1}", f"w{_REPEATED}", f"w{_LISTED - 2}"
        text, spans = fill(template, {"cue": cue, "target": target, "other": other}, **fields)
        swapped = template.format(**fields | {target: fields[other], other: fields[target]})
        prompts.append(Prompt(text, (f" {fields[target]}",), (f" {fields[other]}",), swapped, spans=spans))
    return prompts
