"""The options of a first look."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lesion.methods.common.declaring import BadValueError, Option, count, listed, path, refuse_if, spell_all
from lesion.methods.common.options import IN_MEMORY, DictionaryOptions, PromptOptions, TextOptions
from lesion.methods.directions.options import read_site
from lesion.units import SCALARS, Kind, Target, parse_units

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus, TextLike
    from lesion.data.prompts.sources import PromptSet
    from lesion.methods.directions.files import GivenDirection

_MOST_UNITS = 64


def _units(value: object) -> list[Target]:
    if not 0 < len(units := parse_units(value)) <= _MOST_UNITS or any(x.kind not in SCALARS for x in units):
        raise BadValueError(f"Give up to {_MOST_UNITS} neurons or features, as in L3N120 or F77, or experts.")
    return units


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip(" "):
        raise BadValueError("Give some text.")
    return value


@dataclass(kw_only=True)
class LookOptions(DictionaryOptions, TextOptions, PromptOptions):
    """See predictions, the logit lens and attention. Or find the text that excites a neuron or a feature."""

    command = function = "look"
    tables = ("prompts", "predictions", "lens", "attribution", "attention", "passages")

    prompt: Option[str | None] = Option(None, "One prompt, in place of --prompts.", "TEXT", _text)
    answer: Option[str | None] = Option(None, "Its right continuation.", "TEXT", _text)
    wrong_answer: Option[str | None] = Option(None, "One to compare that with.", "TEXT", _text)
    top: Option[int] = count(10, "How many predictions, or passages, to keep for each.", most=100)
    text: "Option[TextLike | Corpus | None]" = path(
        None, "Text in which to find the passages that most excite --units or --direction.", IN_MEMORY
    )
    units: Option[list[Target] | None] = listed(
        None, "Neurons, experts or features, as in L3N120,F77.", "UNITS", _units, spell=spell_all
    )
    direction: Option[Any] = path(
        None, "A result of `lesion direction`, or a tensor's file with --site.", "It may also be a tensor."
    )
    site: Option[str | None] = Option(None, "Where the direction or the dictionary sits.", "SITE")
    tokens: Option[int] = count(50_000, "How many tokens of the text to read, from its start.", least=2)

    @cached_property
    def source(self) -> "PromptSet | None":
        from lesion.data.prompts.sources import read_prompts

        if self.text is not None:
            return None
        source = read_prompts([self.prompt], join=self.join) if self.prompt else super().source
        if not self.answer:
            return source
        refuse_if(
            not source or source.path or len(source.prompts) > 1,
            "--answer is for one prompt. For several, give them a column named 'answer'.",
        )
        assert source
        answers: dict[str, Any] = {
            "answers": (self.answer,),
            "wrong_answers": (*filter(None, [self.wrong_answer]),),
        }
        spaced = [warning for warning in source.warnings if not warning.startswith("A space ends")]
        return replace(source, prompts=[replace(source.prompts[0], **answers)], warnings=(*spaced,))

    @cached_property
    def given(self) -> "GivenDirection | None":
        from lesion.methods.directions.files import read_direction

        if self.direction is None:
            return None
        return read_direction(self.direction, None, read_site(self.site) if self.site else None)

    def check(self) -> None:
        inputs = [self.prompt, self.prompts, self.task, self.text]
        refuse_if(
            sum(each is not None for each in inputs) != 1,
            "Give one of --prompt TEXT, --prompts FILE, --task NAME and --text FILE.",
        )
        refuse_if(
            (self.text is None) == bool(self.units or self.direction is not None),
            "--text goes with --units or --direction: it is searched for what excites them.",
        )
        refuse_if(self.answer and self.text is not None, "--answer is for a prompt, and not for --text.")
        refuse_if(self.wrong_answer and not self.answer, "--wrong-answer needs --answer.")
        refuse_if(self.metric is not None, "A look measures no metric. Leave out --metric.")
        refuse_if(not self.keep_text, "A look shows text, so it cannot take --no-text.")
        refuse_if(
            any(unit.kind is Kind.FEATURES for unit in self.units or ()) != (self.dictionary is not None),
            "Features, as in --units F77, and --dictionary go together.",
        )
        refuse_if(
            self.site and self.dictionary is None and self.direction is None,
            "--site says where a --direction or a --dictionary sits. Give one, or leave it out.",
        )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"site": self.site, "tokens": None if self.text is None else self.tokens}
