"""Greater-than (Hanna et al. 2023): a span of years must end after it starts."""

from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.tasks.words import SIZE, Encode, fill
from lesion.stats.seeds import stream

_TEMPLATES = (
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
    """Every later year of the century is right and every other is wrong. The counterfactual starts early."""
    years = {century: _splitting(century, encode) for century in _CENTURIES}
    # Where no token ends with the century, whole years are scored.
    years = {c: own for c, own in years.items() if len(own) >= 50} or {17: [f"{y:02}" for y in range(1, 100)]}
    prompts = []
    for row in range(SIZE):
        rng = stream(seed, "greater-than", row)
        century, template = int(rng.choice(list(years))), _TEMPLATES[row % len(_TEMPLATES)]
        own, scene = years[century], {"event": rng.choice(_EVENTS), "century": century}
        start = int(rng.integers(len(own) // 10, len(own) - len(own) // 10))
        text, spans = fill(template, {"event": "event", "year": "year"}, year=own[start], **scene)
        prompts.append(
            Prompt(
                text,
                answers=tuple(own[start + 1 :]),
                wrong_answers=tuple(own[: start + 1]),
                counterfactual=template.format(year=own[0], **scene),
                labels={"year": own[start], "template": str(row % len(_TEMPLATES))},
                spans=spans,
            )
        )
    return prompts


def _splitting(century: int, encode: Encode) -> list[str]:
    """The years whose tokens start with the century's. GPT-2 has one token for 1700, for example."""
    start = tuple(encode(f"year {century}"))
    years = (f"{year:02}" for year in range(1, 100))
    return [year for year in years if tuple(encode(f"year {century}{year}"))[: len(start)] == start]
