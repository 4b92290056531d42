"""The options of `lesion reproduce`."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lesion.errors import LesionError, quote
from lesion.methods.common.declaring import REQUIRED, Option, count, path, refuse_if, switch
from lesion.methods.common.options import EVAL_TEXT, TextOptions

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus, TextLike

GPT2 = "openai-community/gpt2"
PAPERS = {
    "backups": (),
    "pruning": ("text", "eval_text", "text_column"),
    "retrieval": ("data",),
    "digits": ("train", "epochs"),
    "dictionaries": ("text", "eval_text", "text_column", "shift"),
    "spectrum": ("text", "text_column"),
}
"""Each paper, with the options that it reads and some other paper does not."""
BENCHMARKS = ("nolima.json", "haystack.txt", "musique.jsonl", "babilong.jsonl")


@dataclass
class ReproduceOptions(TextOptions):
    """Run a paper's protocol, and judge its claims. One rule judges them all."""

    command = "reproduce"
    tables = ("claims", "checks", "measurements")

    name: Option[str] = Option(REQUIRED, "The paper.", typed=None)
    _: KW_ONLY
    full: Option[bool] = switch(False, "Use more data and the larger models. It takes hours on a CPU.")
    model: Option[str | None] = Option(None, "Run what applies on this model instead of the paper's.", "NAME")
    eval_text: "Option[TextLike | Corpus | None]" = EVAL_TEXT
    shift: "Option[TextLike | Corpus | None]" = path(None, "For dictionaries: one more kind of shifted text.")
    data: Option[str | None] = Option(None, "For retrieval: a folder with the paper's benchmarks.", "DIR")
    train: Option[bool] = switch(False, "For digits: train the small model anew, under runs/. It resumes.")
    epochs: Option[int | None] = count(
        None, "For digits: train one model of the paper's size for this many epochs."
    )
    keep_text: Option[bool] = Option(True, "No flag: a reproduction saves no text.", spell=None, typed=None)

    def check(self) -> None:
        name = self.name
        refuse_if(name not in PAPERS, f"There is no paper {quote(name)}. Use one of: {', '.join(PAPERS)}.")
        ignored = set().union(*PAPERS.values()) - set(PAPERS[name])
        for option in self.declared():
            if option.name in ignored and getattr(self, option.name) is not option.default:
                raise LesionError(f"The {name} protocol does not use {option.flag}. Leave it out.")
        refuse_if(
            name == "retrieval" and self.full != (self.data is not None),
            f"--full and --data go together. The folder holds {', '.join(BENCHMARKS)}.",
        )
        refuse_if(
            name == "digits" and sum(map(bool, (self.model, self.full or self.train, self.epochs))) > 1,
            "--full, --train and --epochs each make their own models. Give one of them, or --model.",
        )

    @cached_property
    def corpora(self) -> "dict[str, Corpus]":
        from lesion.data.corpus.corpus import read_texts

        text, eval_text, column = self.text, self.eval_text, self.text_column
        if self.shift is None:
            return read_texts(text, eval_text, column, None)
        others = {} if text is None and eval_text is None else read_texts(text, eval_text, column, None)
        return others | {"shift": read_texts(self.shift, None, column, None)["text"]}

    @property
    def text_stand_in(self) -> str:
        """What takes the place of real text, if none was given."""
        return "the model's own text, for want of --text" * (self.text is None)
