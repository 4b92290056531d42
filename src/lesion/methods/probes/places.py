"""The positions that are probed, and the tokens that each stands for."""

from dataclasses import dataclass, replace

from lesion.data.tokens.examples import Example
from lesion.errors import LesionError
from lesion.methods.common.dataset import Dataset
from lesion.units import CONTINUATION, Place, spell_place

LAST: Place = (-1,)
ANSWER: Place = (-1, CONTINUATION)
"""The queries that predict the answer's tokens."""


@dataclass(frozen=True)
class Position:
    name: str
    is_last: bool

    @property
    def token(self) -> Place:
        """Its last token, which is the only one that has seen all of it."""
        return (f"token {self.name}",)

    @property
    def span(self) -> str:
        """Its tokens but the prompt's last, so that no route leads from a token to itself."""
        return f"span {self.name}"

    @property
    def own(self) -> str:
        """The same, less those of any smaller position that overlaps it."""
        return f"own {self.name}"


def locate(study: Dataset, asked: list[Place] | None) -> tuple[list[Position], list[Example]]:
    """From left to right, and `study.search` with their spans. Places that are always the same count once."""
    examples = study.search
    if asked is None:
        asked = [LAST, *((name,) for name, _ in examples[0].spans)]
    elif not asked:
        if len(lengths := {len(example.context) for example in examples}) > 1:
            raise LesionError(
                f"--at each needs prompts of one length, and these have {min(lengths)} to {max(lengths)} "
                "tokens. Name spans in span:NAME columns, or count from the end, as in --at=-2,-1."
            )
        asked = [(position,) for position in range(min(lengths))]
    found: dict[tuple[tuple[int, ...], ...], Place] = {}
    for place in asked:
        study.check_place(place)
        found.setdefault(tuple(tuple(example.positions(place)) for example in examples), place)
    order = sorted(found, key=lambda tokens: sum(own[-1] for own in tokens))
    last = tuple((len(example.context) - 1,) for example in examples)
    positions = [Position(spell_place(found[tokens]), tokens == last) for tokens in order]

    def marked(index: int, example: Example) -> Example:
        end, tokens = len(example.context) - 1, [own[index] for own in order]
        spans, taken = list(example.spans), {end}
        for own, position in sorted(zip(tokens, positions, strict=True), key=lambda pair: len(pair[0])):
            spans += [
                (f"token {position.name}", own[-1:]),
                (position.span, tuple(token for token in own if token != end)),
                (position.own, tuple(token for token in own if token not in taken)),
            ]
            taken.update(own)
        return replace(example, spans=tuple(spans), donor=None)

    return positions, [marked(index, example) for index, example in enumerate(examples)]
