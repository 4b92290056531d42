"""The options that methods share. Each method's `options.py` inherits the groups that it needs.

In Python, a flag is a keyword: `--group-by x` is `group_by="x"`, and `--no-backups` is `backups=False`. The
one exception is `--no-text`, which is `keep_text=False`. `progress=False` keeps stderr quiet.

The flags about devices and precision are arguments of `lesion.load`, and `--out` and `--overwrite` are those
of `Result.save`. Only the command line has `--json` and `--strict`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from lesion.data.tokens.examples import Metric, Scorer
from lesion.methods.common.declaring import (
    Declared,
    Option,
    count,
    listed,
    number,
    one_of,
    path,
    read_layers,
    refuse_if,
    switch,
)
from lesion.progress import Progress

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus, TextLike
    from lesion.data.prompts.sources import ColumnsLike, PromptSet, PromptsLike
    from lesion.dictionaries.files import DictionaryLike, Opened
    from lesion.engine.model.model import Model

ABLATIONS = ("zero", "mean", "resample")
METRICS = [metric.value for metric in Metric if metric is not Metric.CUSTOM]
IN_MEMORY = "It may also be a DataFrame, or an iterable of strings or records."

SEED = count(0, "Fixes the built-in prompts, the splits and every random draw.", least=0)
CHAT = switch(False, "Write the prompts in the tokenizer's chat template.")
BOS = switch(False, "Start each prompt with a BOS token, if the tokenizer does not.")
LAYERS = listed(None, "Only these layers, such as 0-5,9.", "LIST", read_layers)
TEXT = path(None, "Ordinary text: a file, a folder or a table. By default the model writes some.", IN_MEMORY)
EVAL_TEXT = path(None, "Text to measure on. By default a held-out part of --text.")
GROUP_BY = Option[Any](None, "A column of the text. Each group stays on one side of the split.", "COLUMN")
SITE = Option[Any](None, "Where the dictionary sits, such as 6.resid_pre, if its file does not say.", "SITE")


def holdout(default: float) -> Option[float]:
    return number(default, "The share of prompts kept for the causal checks. 0 skips them.", least=0, below=1)


@dataclass(kw_only=True)
class Options(Declared):
    """Those of every method. A subclass's docstring is its command's help."""

    command: ClassVar[str]
    """The command's name, and its result's `kind`."""
    function: ClassVar[str]
    """The entry point's name in `lesion`."""
    tables: ClassVar[tuple[str, ...]]
    """Every table that the result may have, so that a clash in `--out` is found before the run."""

    keep_text: Option[bool] = switch(
        True, "Keep the input's text and tokens in the result.", flag="--no-text"
    )
    seed: Option[int] = SEED
    progress: Option[Progress] = Option(
        True, "Report progress on stderr.", parse=lambda on: Progress(shown=bool(on)), spell=None, typed=None
    )

    def other_files(self) -> list[str]:
        """The subfolders and files that the result will have for other tools."""
        return []

    def weights(self) -> list[str]:
        """The folders of dictionaries and other models that were read, which the result must not replace."""
        return []

    def load_models(self, load: "Callable[[str], Model]") -> None:
        """On the command line, another model comes as a name. This is called once it may be loaded."""


@dataclass
class PromptOptions(Options):
    prompts: "Option[PromptsLike | PromptSet | None]" = path(
        None,
        "A table (CSV, TSV, JSON, Parquet or a dataset's folder) with a prompt column and, optionally, "
        "answer, wrong_answer, counterfactual and span:NAME. Or one prompt a line.",
        IN_MEMORY,
        typed=Path,
    )
    _: KW_ONLY
    task: Option[str | None] = Option(
        None, "Built-in prompts: ioi, ioi-coax, induction, greater-than or agreement.", "NAME"
    )
    columns: "Option[ColumnsLike | None]" = Option(
        None,
        "Which column plays which role, as in prompt=query,answer=capital.",
        "ROLE=NAME",
        typed=list[str],
    )
    join: Option[str] = Option("auto", "What precedes an answer where you wrote no space.", "auto|space|none")
    metric: Option[str | Scorer | None] = Option(
        None,
        "What to measure. By default the answers decide.",
        "|".join(METRICS),
        parse=lambda metric: metric if callable(metric) else one_of(METRICS)(metric),
        spell=lambda metric: Metric.CUSTOM.value if callable(metric) else metric,
        python="It may also be a function from [B, vocabulary] next-token logits and their [B] rows of the "
        "input to [B] values, all torch tensors.",
    )
    chat: Option[bool] = CHAT
    bos: Option[bool] = BOS

    @cached_property
    def source(self) -> "PromptSet | None":
        """None for a built-in task, whose prompts depend on the tokenizer."""
        from lesion.data.prompts import sources

        sources.check_choice(self.prompts, self.task)
        if self.prompts is not None:
            return sources.read_prompts(self.prompts, columns=self.columns, join=self.join)
        refuse_if(
            self.columns or self.join != "auto",
            "--columns and --join are for a file of prompts. Add --prompts FILE.",
        )
        return None

    def settings(self) -> dict[str, Any]:
        read = self.source
        return super().settings() | {
            "prompts": read and read.path,
            "columns": (read and ",".join(f"{role}={name}" for role, name in read.given.items())) or None,
            "join": read.join if read and read.join != "auto" else None,
        }


@dataclass(kw_only=True)
class TextOptions(Options):
    text: "Option[TextLike | Corpus | None]" = TEXT
    text_column: Option[str | None] = Option(None, "A table's column of text, if not named text.", "COLUMN")

    @cached_property
    def corpora(self) -> "dict[str, Corpus]":
        """The texts that were given, by their options' names."""
        from lesion.data.corpus.corpus import read_texts

        return read_texts(self.text, None, self.text_column, None)


@dataclass
class WindowOptions(TextOptions):
    """For methods whose main input is text, which they cut into windows."""

    text: "Option[TextLike | Corpus | None]" = TEXT
    _: KW_ONLY
    length: Option[int] = count(128, "Tokens in a window of text, at most the model's context.", least=4)


@dataclass(kw_only=True)
class DictionaryOptions(Options):
    dictionary: "Option[DictionaryLike | Opened | None]" = path(
        None,
        "An SAE or transcoder whose features are units: a folder, or OWNER/REPOSITORY/SUBFOLDER on the hub.",
        "It may also be a result that holds one.",
    )
    site: Option[str | None] = SITE

    @cached_property
    def opened(self) -> "Opened | None":
        if self.dictionary is None:
            return None
        from lesion.dictionaries.files import open_dictionary

        return open_dictionary(self.dictionary, self.site)

    def weights(self) -> list[str]:
        return self.opened.provenance["folders"] if self.opened else []

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"site": self.opened.site_given} if self.opened else {})
