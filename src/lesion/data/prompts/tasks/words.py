"""What the tasks share: templates that know where their words are, and words that suit a tokenizer."""

from collections import Counter
from collections.abc import Callable, Sequence
from string import Formatter

from lesion.data.prompts.prompt import LAST_TOKEN

Encode = Callable[[str], Sequence[int]]
SIZE = 128


def fill(template: str, spans: dict[str, str], **words: object) -> tuple[str, dict[str, tuple[int, int]]]:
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


def same_length(words: Sequence[str], encode: Encode, least: int) -> list[str]:
    """The words with the commonest number of tokens, which keep a prompt and its counterfactual level.

    If they are fewer than `least`, all the words. Spans then line the pairs up.
    """
    lengths = {word: len(encode(f" {word}")) for word in words}
    usual = Counter(lengths.values()).most_common(1)[0][0]
    chosen = [word for word in words if lengths[word] == usual]
    return chosen if len(chosen) >= least else list(words)
