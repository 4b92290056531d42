"""Whether a space stands between a prompt and an answer, where the user wrote none."""

import re
import unicodedata

_UNSPACED_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HALFWIDTH",
)


def spellings(prompt: str, answer: str, join: str = "auto") -> tuple[str, ...]:
    """The answer as it follows the prompt. If the text leaves it open: the usual spelling, then the other."""
    if not prompt or prompt[-1].isspace() or answer[0].isspace() or join == "none":
        return (answer,)
    spaced = f" {answer}"
    last, first, end = prompt[-1], answer[0], prompt[-40:]
    if join == "space" or (re.search(r"[^\W\d_][:?!]\Z", end) and first.isalpha() and first.isascii()):
        return (spaced,)
    unspaced = [unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS) for char in (last, first)]
    if (
        unicodedata.category(last) in ("Ps", "Pi")  # After an opening bracket.
        or (first == '"' and prompt.count('"') % 2 == 1)
        or unicodedata.category(first) in ("Pe", "Pf")
        or (first in ".,;:!?%" and not answer[1:2].isalnum())
        or all(unspaced)
    ):
        return (answer,)
    joined = (
        last in "-/_@#"
        or unicodedata.category(last) == "Sc"
        or any(unspaced)
        or (first in ".,;:!?%'" and not answer[1:2].isdigit())
        or re.search(r"""(\A|[\s(\[{=:])(["']|\*+|`+)\Z""", end)  # An opening quotation mark or emphasis.
        or (first.isdigit() and re.search(r"\d\.?\Z", end))
    )
    return (answer, spaced) if joined else (spaced, answer)
