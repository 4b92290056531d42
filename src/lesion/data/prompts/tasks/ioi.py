"""Indirect object identification (Wang et al. 2022): name the person who was mentioned only once."""

from collections.abc import Sequence

import numpy as np

from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.tasks.words import SIZE, Encode, fill, same_length
from lesion.stats.seeds import stream

# {A} and {B} are the two people in order of mention, and {S} is the one who is named again.
TEMPLATES = (
    "When {A} and {B} got to the {place}, {S} handed a {thing} to",
    "After {A} and {B} left the {place}, {S} gave the {thing} to",
    "While {A} and {B} were waiting at the {place}, {S} passed a {thing} to",
    "Yesterday {A} and {B} met at the {place}, and {S} gave a {thing} to",
    "As {A} and {B} walked into the {place}, {S} offered a {thing} to",
    "Once {A} and {B} had reached the {place}, {S} showed the {thing} to",
    "On Monday, {A} and {B} visited the {place}. {S} brought a {thing} to",
    "Before {A} and {B} went into the {place}, {S} lent a {thing} to",
    "Last week {A} and {B} were at the {place}. {S} wanted to give a {thing} to",
    "Since {A} and {B} both worked at the {place}, {S} sent a {thing} to",
    "That evening, {A} and {B} sat outside the {place}, and {S} tossed the {thing} to",
    "The day {A} and {B} found a {thing} near the {place}, {S} handed it to",
)
_NAMES = (  # noqa: SIM905
    "Adam Alice Amy Andrew Ben Brian Carl Chris Claire Daniel Eric Frank George Grace Helen Henry "
    "Jack Jane Jason Julia Kevin Laura Linda Lisa Maria Mike Nancy Rachel Robert Ryan Sam Susan"
).split()
_PLACES = ("airport", "bank", "beach", "church", "farm", "hospital", "hotel", "museum", "restaurant", "zoo")
_THINGS = ("bag", "basket", "camera", "coin", "hat", "key", "letter", "map", "pen", "ticket")

_PAPER_TEMPLATE = "When {IO} and {S1} went to the {place}, {S} gave a {thing} to"
_PAPER_NAMES = (  # noqa: SIM905
    "John Mary Tom James Dan Sid Martin Anna Paul Kate Mark Lucy Peter Sarah David Emma"
).split()
_PAPER_PLACES = ("store", "park", "school", "office", "garden", "station", "market", "library")
_PAPER_THINGS = ("drink", "book", "ball", "ring", "kiss", "snack", "bone", "note")


def ioi(seed: int, encode: Encode, templates: Sequence[str] = TEMPLATES, size: int = SIZE) -> list[Prompt]:
    """Prompts over all templates and both name orders. Each counterfactual names three other people."""
    names = same_length(_NAMES, encode, 5)
    prompts = []
    for row in range(size):
        rng = stream(seed, "ioi", row)
        target, subject, *others = map(str, rng.choice(names, 5, replace=False))
        scene = {"place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        number = row // 2 % len(templates)
        first, second, order = (subject, target, "BABA") if row % 2 else (target, subject, "ABBA")
        fields = {"io": "B", "s1": "A", "s2": "S"} if row % 2 else {"io": "A", "s1": "B", "s2": "S"}
        text, spans = fill(templates[number], fields, A=first, B=second, S=subject, **scene)
        prompts.append(
            Prompt(
                text=text,
                answers=(f" {target}",),
                wrong_answers=(f" {subject}",),
                counterfactual=templates[number].format(A=others[0], B=others[1], S=others[2], **scene),
                labels={"template": str(number), "order": order},
                spans=spans,
            )
        )
    return prompts


def ioi_coax(seed: int, encode: Encode) -> list[Prompt]:
    """The 96 prompts of Gong et al.'s protocol for this seed: one template, one name order."""
    rng = np.random.default_rng(seed)
    prompts = []
    for _ in range(96):
        target, subject = rng.choice(_PAPER_NAMES, 2, replace=False)
        place, thing = rng.choice(_PAPER_PLACES), rng.choice(_PAPER_THINGS)
        words = {"IO": target, "S1": subject, "S": subject, "place": place, "thing": thing}
        text, spans = fill(_PAPER_TEMPLATE, {"io": "IO", "s1": "S1", "s2": "S"}, **words)
        prompts.append(Prompt(text, (f" {target}",), (f" {subject}",), spans=spans))
    return prompts
