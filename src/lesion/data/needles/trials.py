"""Hide needles in filler, and write the prompts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from lesion.data.corpus.corpus import Corpus
from lesion.data.needles import built_in
from lesion.data.needles.needle import Needle, gist
from lesion.data.prompts import chat
from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.encoder import Encoder
from lesion.errors import LesionError, quote
from lesion.stats.overlap import gives_away
from lesion.stats.seeds import stream

NEEDLE, HAYSTACK = "needle", "haystack"
"""The names of a trial's spans. The haystack's holds the needle's."""
_NO_TITLE = r"(?<!\b[A-Z])(?<!\b(?:St|Mr|Ms|Dr|Mt))(?<!\bMrs)"
_END = rf"""(?:{_NO_TITLE}\.|[!?])["')\u201d\u2019]*(?=\s)|[\u3002\uff01\uff1f]|\n\n|\Z"""
# Text with no sentences is cut at a space, or anywhere.
_SENTENCE = re.compile(rf"\S.{{0,400}}?(?:{_END})|\S.{{0,200}}\s|\S.{{200}}", re.DOTALL)


@dataclass(frozen=True)
class Trial:
    needle: Needle
    """With its name filled in. If it has no text, the prompt is only the filler and the question."""
    before: str = ""
    after: str = ""
    depth: float = 0
    """The share of the filler's tokens that come before the needle."""
    length: int = 0
    fact: str = ""
    """The same for all trials of one needle, whatever the name and the question."""

    def prompt(self, as_chat: bool) -> Prompt:
        needle = self.needle
        haystack = " ".join(filter(None, (self.before, needle.text, self.after)))
        head, tail = (x.replace("{question}", needle.question) for x in needle.template.split("{haystack}"))
        messages = [("system", needle.system)] * bool(needle.system)
        messages += [("user", head.lstrip() + haystack + tail)]
        start = len(chat.joined(tuple(messages))) - len(haystack + tail)
        place = start + len(self.before) + bool(self.before)
        spans = {HAYSTACK: (start, start + len(haystack)), NEEDLE: (place, place + len(needle.text))}
        messages += [("assistant", needle.prefix)] * bool(as_chat and needle.prefix)
        text = chat.joined(tuple(messages))
        return Prompt(
            text if as_chat else f"{text}\nAnswer: {needle.prefix}".rstrip(),
            needle.answers,
            place=needle.place,
            spans=spans if needle.text else {},
            messages=tuple(messages) if as_chat else (),
            at_once=True,
        )


def linked(needles: Sequence[Needle]) -> list[list[Needle]]:
    """Groups that share no needle, and no answer except a character's name, in order of first use."""
    sets = DisjointSet()
    for needle in needles:
        # Where the answer is a name drawn for each trial, the question stands for it.
        for text in (needle.text, *(needle.question if a == "{CHAR}" else a for a in needle.answers)):
            sets.add(key := gist(text))
            sets.merge(gist(needle.text), key)
    groups: dict[str, list[Needle]] = {}
    for needle in needles:
        groups.setdefault(sets[gist(needle.text)], []).append(needle)
    return list(groups.values())


def split_needles(needles: Sequence[Needle], holdout: float, seed: int) -> tuple[list[Needle], list[Needle]]:
    """(to detect with, held out). Each group of `linked` stays whole."""
    groups = linked(needles)
    groups = [groups[i] for i in stream(seed, "needles").permutation(len(groups))]
    # Taking every nth in order of relation gives each relation its share.
    groups.sort(key=lambda group: group[0].relation)
    found, held = list[Needle](), list[Needle]()
    for place, group in enumerate(groups):
        (held if int((place + 1) * holdout) > int(place * holdout) else found).extend(group)
    if holdout and not held and len(groups) > 1:
        return [needle for group in groups[:-1] for needle in group], groups[-1]
    return found, held


class Builder:
    """Makes trials: it fills the room around each needle with sentences that do not hold its answer."""

    def __init__(self, encoder: Encoder, haystack: Corpus | None, seed: int, *, strict: bool) -> None:
        """With `strict`, an answer in the user's haystack is an error, and is otherwise skipped."""
        self._encoder, self._haystack, self._seed, self._strict = encoder, haystack, seed, strict
        self._sentences = built_in.filler()
        if haystack is not None:
            found = chain.from_iterable(_SENTENCE.findall(document.text) for document in haystack.documents)
            self._sentences = [" ".join(sentence.split()) for sentence in found]
        self._size = cache(lambda text: len(encoder.raw(f" {text}")))
        self.skipped: set[str] = set()
        """The answers that the user's haystack held."""

    def trials(
        self, needles: Sequence[Needle], rows: range, lengths: Sequence[int], depths: Sequence[float]
    ) -> list[Trial]:
        """Relations take turns. A name and filler are drawn for each row."""
        relations: dict[str, list[Needle]] = {}
        for needle in needles:
            relations.setdefault(needle.relation, []).append(needle)
        ranked = (pair for related in relations.values() for pair in enumerate(related))
        turns = [needle for _, needle in sorted(ranked, key=lambda pair: pair[0])]
        cells = [(depth, length) for depth in depths for length in lengths]
        made = []
        for place, row in enumerate(rows):
            rng = stream(self._seed, "trial", row)
            # Each sweep of the cells is shuffled, so that no needle keeps to one depth.
            order = stream(self._seed, "cells", rows.start + place // len(cells)).permutation(len(cells))
            depth, length = cells[order[place % len(cells)]]
            needle = turns[place % len(turns)]
            made.append(replace(self._trial(_named(needle, rng), depth, length, rng), fact=gist(needle.text)))
        return made

    def _trial(self, needle: Needle, depth: float, length: int, rng: np.random.Generator) -> Trial:
        needle.check_hidden()
        room = length - self._count(Trial(needle))
        if room < 0:
            raise LesionError(
                f"The needle at {needle.place}, {quote(needle.text)}, needs {length - room:,} tokens with "
                f"its question, and does not fit a length of {length:,}. Raise --length."
            )
        chosen, left = [], room
        for sentence in self._filler(needle, rng):
            if self._size(sentence) > left:
                # Cut the last sentence, or a long one would leave the trial far too short.
                chosen += [_shortened(sentence, left / self._size(sentence))] * (left > 16)
                break
            chosen.append(sentence)
            left -= self._size(sentence)
        else:
            raise LesionError(
                f"The haystack is too short: it has {room - left:,} usable tokens, and a length of "
                f"{length:,} needs {room:,}. Give more text, or lower --length."
            )
        while True:
            ends = np.cumsum([0, *map(self._size, chosen)])
            cut = int(np.abs(ends - depth * ends[-1]).argmin())
            before, after = (" ".join(part).strip() for part in (chosen[:cut], chosen[cut:]))
            trial = Trial(needle, before, after, float(ends[cut] / max(ends[-1], 1)), length)
            if self._count(trial) <= length:
                return trial
            last = chosen.pop()
            chosen += [_shortened(last, 0.9)] * (self._size(last) > 16)

    def _filler(self, needle: Needle, rng: np.random.Generator) -> Iterator[str]:
        """The user's text from a random sentence on, once through. Ours shuffled, without end."""
        answers = (*needle.answers, *(needle.literal.answers if needle.literal else ()))
        size, previous = len(self._sentences), ""
        while True:
            start = int(rng.integers(size))
            for index in rng.permutation(size) if self._haystack is None else range(start - size, start):
                sentence = self._sentences[index]
                # An answer may stand across what was taken for a sentence's end.
                if not (held := [a for a in answers if gives_away(f"{previous} {sentence}", a)]):
                    previous = sentence
                    yield sentence
                elif self._haystack is not None and self._strict:
                    raise LesionError(
                        f"The haystack already holds {quote(held[0])}, the answer at {needle.place}: "
                        f"{quote(sentence, 90)}. Remove one of the two."
                    )
                elif self._haystack is not None:
                    self.skipped.add(held[0])
            if self._haystack is not None:
                return

    def _count(self, trial: Trial) -> int:
        prompt = replace(trial.prompt(self._encoder.chat), spans={})
        text = chat.templated(prompt, self._encoder.tokenizer).text if self._encoder.chat else prompt.text
        return len(self._encoder.prefix) + len(self._encoder.raw(text))


def _shortened(sentence: str, share: float) -> str:
    """Cut at a space, unless that would lose much more."""
    start = sentence[: int(len(sentence) * share)]
    whole = start.rpartition(" ")[0]
    return whole if 2 * len(whole) > len(start) else start


def _named(needle: Needle, rng: np.random.Generator, name: str | None = None) -> Needle:
    if not needle.names:
        return needle
    name = name or needle.names[rng.integers(len(needle.names))]
    text, question, prefix, *answers = (
        part.replace("{CHAR}", name)
        for part in (needle.text, needle.question, needle.prefix, *needle.answers)
    )
    twin = needle.literal and _named(needle.literal, rng, name)
    return replace(needle, text=text, question=question, prefix=prefix, answers=tuple(answers), literal=twin)
