"""Built-in tasks. Their templates and word lists are model-written, except for a paper's protocol."""

from collections import Counter
from collections.abc import Callable, Sequence
from string import Formatter

import numpy as np

from lesion.data.prompts.prompt import LAST_TOKEN, Prompt
from lesion.stats.seeds import stream

Encode = Callable[[str], Sequence[int]]
SIZE = 128


def _fill(template: str, spans: dict[str, str], **words: object) -> tuple[str, dict[str, tuple[int, int]]]:
    """The text, and the character range of each span. `spans` maps a span's name to its field.

    The span `end` is always added: the last token.
    """
    text, ranges = "", {}
    for literal, name, _, _ in Formatter().parse(template):
        text += literal
        if name:
            ranges[name] = len(text), len(text) + len(str(words[name]))
            text += str(words[name])
    named = sorted(((span, ranges[name]) for span, name in spans.items()), key=lambda item: item[1])
    return text, dict(named) | {"end": LAST_TOKEN}


def _same_length(words: Sequence[str], encode: Encode, least: int) -> list[str]:
    """The words with the commonest number of tokens, so that a counterfactual is as long as its prompt.

    If they are fewer than `least`, all the words. Spans then line the pairs up.
    """
    lengths = {word: len(encode(f" {word}")) for word in words}
    usual = Counter(lengths.values()).most_common(1)[0][0]
    chosen = [word for word in words if lengths[word] == usual]
    return chosen if len(chosen) >= least else list(words)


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
    """Indirect object identification (Wang et al. 2022): name the person who was mentioned only once.

    The prompts cover all templates and both name orders. Each counterfactual names three other people.
    """
    names = _same_length(_NAMES, encode, 5)
    prompts = []
    for row in range(size):
        rng = stream(seed, "ioi", row)
        target, subject, *others = map(str, rng.choice(names, 5, replace=False))
        scene = {"place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        number = row // 2 % len(templates)
        first, second, order = (subject, target, "BABA") if row % 2 else (target, subject, "ABBA")
        fields = {"io": "B", "s1": "A", "s2": "S"} if row % 2 else {"io": "A", "s1": "B", "s2": "S"}
        text, spans = _fill(templates[number], fields, A=first, B=second, S=subject, **scene)
        counterfactual = templates[number].format(A=others[0], B=others[1], S=others[2], **scene)
        labels = {"template": str(number), "order": order}
        prompts.append(Prompt(text, (f" {target}",), (f" {subject}",), counterfactual, labels, spans=spans))
    return prompts


def ioi_coax(seed: int, encode: Encode) -> list[Prompt]:
    """The 96 prompts of Gong et al.'s protocol for this seed: one template, one name order."""
    rng = np.random.default_rng(seed)
    prompts = []
    for _ in range(96):
        target, subject = rng.choice(_PAPER_NAMES, 2, replace=False)
        place, thing = rng.choice(_PAPER_PLACES), rng.choice(_PAPER_THINGS)
        words = {"IO": target, "S1": subject, "S": subject, "place": place, "thing": thing}
        text, spans = _fill(_PAPER_TEMPLATE, {"io": "IO", "s1": "S1", "s2": "S"}, **words)
        prompts.append(Prompt(text, (f" {target}",), (f" {subject}",), spans=spans))
    return prompts


_WORDS = (  # noqa: SIM905
    "apple army bird blood bridge brush card chair cloud coat corn desk door dream dust engine field "
    "fire fish flag forest glass gold grass horse island judge king lake leaf lion milk money moon music "
    "night ocean paper piano plane queen rain river road rock salt ship snow song star stone sugar table "
    "tower train tree wall water wheel wind wolf wood"
).split()
_LISTED, _REPEATED = 10, 5


def induction(seed: int, encode: Encode) -> list[Prompt]:
    """Induction (Olsson et al. 2022): a list of random words starts over, and must be continued.

    The wrong answer is in the list too, so copying will not do. The counterfactual swaps the two.
    """
    pool = _same_length(_WORDS, encode, 2 * _LISTED)
    listed, repeated = [f"w{i}" for i in range(_LISTED)], [f"r{i}" for i in range(_REPEATED)]
    template = "Words: {" + "} {".join(listed) + "}. {" + "} {".join(repeated) + "}"
    cue, target, other = listed[_REPEATED - 1], listed[_REPEATED], listed[-2]
    prompts = []
    for row in range(SIZE):
        rng = stream(seed, "induction", row)
        words = [str(word) for word in rng.choice(pool, _LISTED, replace=False)]
        fields = dict(zip(listed + repeated, words + words[:_REPEATED], strict=True))
        text, spans = _fill(template, {"cue": cue, "target": target, "other": other}, **fields)
        swapped = template.format(**fields | {target: fields[other], other: fields[target]})
        prompts.append(Prompt(text, (f" {fields[target]}",), (f" {fields[other]}",), swapped, spans=spans))
    return prompts


_YEAR_TEMPLATES = (
    "The {event} continued from the year {century}{year} to the year {century}",
    "The {event} stretched from the year {century}{year} until the year {century}",
    "The {event} ran from the year {century}{year} to the year {century}",
)
_EVENTS = (  # noqa: SIM905
    "alliance campaign conflict dispute drought dynasty expedition famine feud occupation rebellion reign "
    "rivalry siege truce voyage"
).split()
_CENTURIES = range(11, 18)


def greater_than(seed: int, encode: Encode) -> list[Prompt]:
    """Greater-than (Hanna et al. 2023): a span of years must end after it starts.

    Every later year of the century is right and every other is wrong. The counterfactual starts early.
    """
    usable = {century: years for century in _CENTURIES if len(years := _splitting(century, encode)) >= 50}
    # Where no token ends with the century, whole years are scored.
    usable = usable or {17: [f"{year:02}" for year in range(1, 100)]}
    prompts = []
    for row in range(SIZE):
        rng, number = stream(seed, "greater-than", row), row % len(_YEAR_TEMPLATES)
        century, template = int(rng.choice(list(usable))), _YEAR_TEMPLATES[number]
        years, scene = usable[century], {"event": rng.choice(_EVENTS), "century": century}
        start = int(rng.integers(len(years) // 10, len(years) - len(years) // 10))
        text, spans = _fill(template, {"event": "event", "year": "year"}, year=years[start], **scene)
        later, earlier = tuple(years[start + 1 :]), tuple(years[: start + 1])
        counterfactual = template.format(year=years[0], **scene)
        labels = {"year": years[start], "template": str(number)}
        prompts.append(Prompt(text, later, earlier, counterfactual, labels, spans=spans))
    return prompts


def _splitting(century: int, encode: Encode) -> list[str]:
    """The years whose tokens start with the century's. GPT-2 has one token for 1700, for example."""
    start = tuple(encode(f"year {century}"))
    years = (f"{year:02}" for year in range(1, 100))
    return [year for year in years if tuple(encode(f"year {century}{year}"))[: len(start)] == start]


_NOUN_PHRASE = "The {subject} {preposition} the {attractor}"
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
    """Subject-verb agreement (Linzen et al. 2016): the verb follows the subject, not a noun in between.

    Both nouns are singular and plural equally often. The counterfactual changes the subject's number.
    """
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
        fields = {name: name for name in ("subject", *scene)}
        text, spans = _fill(_NOUN_PHRASE, fields, subject=noun + "s" * plural, **scene)
        counterfactual = _NOUN_PHRASE.format(subject=noun + "s" * (1 - plural), **scene)
        labels = {
            "subject_number": _NUMBERS[plural],
            "attractor_number": _NUMBERS[attractor_plural],
            "preposition": str(scene["preposition"]),
        }
        right, wrong = verbs[plural], verbs[1 - plural]
        prompts.append(Prompt(text, (right,), (wrong,), counterfactual, labels, spans=spans))
    return prompts


TASKS: dict[str, Callable[[int, Encode], list[Prompt]]] = {
    "ioi": ioi,
    "ioi-coax": ioi_coax,
    "induction": induction,
    "greater-than": greater_than,
    "agreement": agreement,
}
