"""Subject-verb agreement (Linzen et al. 2016): the verb follows the subject, not a noun in between."""

from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.tasks.words import SIZE, Encode, fill
from lesion.stats.seeds import stream

_TEMPLATE = "The {subject} {preposition} the {attractor}"
_SUBJECTS = (  # noqa: SIM905
    "actor artist author doctor driver engineer farmer lawyer manager nurse officer pilot senator soldier "
    "student teacher"
).split()
_ATTRACTORS = (  # noqa: SIM905
    "boat bridge building car chair door garden house kitchen statue table tower tree truck wall window"
).split()
_PREPOSITIONS = ("near", "behind", "beside", "by", "opposite")
_VERBS = ((" is", " are"), (" was", " were"), (" has", " have"))
_NUMBERS = ("singular", "plural")


def agreement(seed: int, encode: Encode) -> list[Prompt]:
    """Both numbers of both nouns, equally often. The counterfactual changes the subject's number."""
    level = [noun for noun in _SUBJECTS if len(encode(f" {noun}")) == len(encode(f" {noun}s"))]
    prompts = []
    for row in range(SIZE):
        rng = stream(seed, "agreement", row)
        noun, verbs = str(rng.choice(level if len(level) >= 8 else _SUBJECTS)), _VERBS[row // 4 % len(_VERBS)]
        plural, attractor_plural = row % 2, row // 2 % 2
        scene = {
            "preposition": rng.choice(_PREPOSITIONS),
            "attractor": rng.choice(_ATTRACTORS) + "s" * attractor_plural,
        }
        text, spans = fill(
            _TEMPLATE,
            {"subject": "subject", "preposition": "preposition", "attractor": "attractor"},
            subject=noun + "s" * plural,
            **scene,
        )
        prompts.append(
            Prompt(
                text,
                answers=(verbs[plural],),
                wrong_answers=(verbs[1 - plural],),
                counterfactual=_TEMPLATE.format(subject=noun + "s" * (1 - plural), **scene),
                labels={
                    "subject_number": _NUMBERS[plural],
                    "attractor_number": _NUMBERS[attractor_plural],
                    "preposition": str(scene["preposition"]),
                },
                spans=spans,
            )
        )
    return prompts
