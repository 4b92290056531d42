"""Windows of text for the methods that fit something to it, and what a result may say of that text."""

from collections.abc import Sequence

from lesion.data.corpus import windows as cutting
from lesion.data.corpus.corpus import Corpus
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Tokens
from lesion.engine.forward.runner import running
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.options import WindowOptions
from lesion.methods.common.part import PartialResult
from lesion.sites import Site


def encoder_of(model: Model, *, bos: bool = False, chat: bool = False) -> Encoder:
    return Encoder(model.tokenizer, bos, model.max_tokens, model.anatomy.vocabulary, chat)


def window_length(options: WindowOptions, *models: Model) -> int:
    return min(options.length, *(model.max_tokens or options.length for model in models))


def cut_text(
    model: Model,
    corpus: Corpus | None,
    length: int,
    counts: Sequence[int],
    options: WindowOptions,
    floor: float = 0,
) -> Sequence[list[Tokens]]:
    """Up to `counts[0]` windows to fit on, and then a held-out set for each further count.

    Without a corpus, the model writes the text. A short corpus still gives a held-out set `floor` of itself.
    """
    if corpus is None:
        with running(model) as runner:
            progress = options.progress.at("Sampling text from the model")
            sampled = iter(own_text(runner, length, sum(counts), options.seed, progress))
        return [[next(sampled) for _ in range(count)] for count in counts]
    if len(counts) == 1:
        return [cutting.windows(corpus, encoder_of(model), length, counts[0])]
    parts = cutting.split_windows(corpus, encoder_of(model), length, counts, options.seed, floor)
    cutting.check_enough(corpus, parts[1:], length)
    return parts


def with_text(
    part: PartialResult,
    model: Model,
    options: WindowOptions,
    shown: Sequence[Tokens],
    *,
    fitted: bool = False,
) -> PartialResult:
    """Add the texts' hashes and warnings, and unless `--no-text`, the first few of the `shown` windows.

    `fitted` says that the result's subfolder holds weights that were fitted to the user's text.
    """
    part = PartialResult.of_text(options.corpora) | part
    if options.keep_text:
        return part | PartialResult(tables={"text": cutting.shown(shown, encoder_of(model))})
    cautions = [
        f"The weights in {folder}/ were fitted to the text, and can give away words that are frequent in it. "
        "To share none, leave that subfolder out."
        for folder in part.subfolders
    ]
    return part | PartialResult(warnings=cautions * fitted)


def too_few_tokens(got: int, asked: int) -> list[str]:
    """A warning, or none."""
    return [f"The text gave only {got:,} of the {asked:,} tokens that were asked for."] * (got < 0.9 * asked)


def check_private(site: Site) -> None:
    """Refuse `--no-text` in and around the first layer, where an activation is little more than its token."""
    if site.point.layer == 0 or site.depth == 1:
        raise LesionError(
            f"A dictionary fitted at {site} is close to a list of the text's tokens, so --no-text cannot "
            "keep them out of the result. Leave out --no-text, or choose a later site."
        )
