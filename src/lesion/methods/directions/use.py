"""Does the model use the direction? Each check swaps it, or a part of it, between held-out prompts."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from lesion.methods.audit.verdicts import FAIL, INCONCLUSIVE, PASS, Check, judged, skipped
from lesion.methods.common.part import PartialResult
from lesion.methods.directions.classes import CONTRAST, FEWEST
from lesion.methods.directions.fitting import SiteValues, orthonormal
from lesion.methods.directions.swaps import Pairing, Swaps
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, as_columns, ratios
from lesion.stats.seeds import stream
from lesion.stats.shares import grouped_share
from lesion.units import Kind

_RANDOM, _COMPANION_SWAPS = 4, 64
_SUFFICIENT, _NECESSARY, _CONSISTENT, _NATIVE, _APART = 0.5, 0.25, 0.8, 0.5, 0.25
_MOVED, _SOME = 0.1, 0.05
"""The shares of the way at which one prompt has moved, and at which a direction does anything."""
_HOLDS = 0.75
"""Donors differ in other things too, so a whole site can go half of the way without holding the class."""
_STILL = 1e-3
"""Prompts do not vary along a direction where their spread is under this share of the largest."""
_TOO_LITTLE = skipped("The swap does too little to ask how it works.")
SWAP, REMOVAL, SITE = "the direction", "its removal", "the whole site"
READ, UNREAD = "its part that the next weights read", "its part that they ignore"
VARYING, CONSTANT, PATTERN = "its part where prompts vary", "its part where they do not", "what goes with it"


def random_bases(shape: tuple[int, ...], seed: int, count: int) -> list[Floats]:
    draws = (stream(seed, "random directions", draw).normal(size=shape) for draw in range(count))
    return [np.linalg.qr(draw)[0] for draw in draws]


def represented(site: SiteValues, basis: Floats) -> Check:
    """The share of each class's held-out texts that lie nearest to its mean, along the direction."""
    classes, held = site.classes, site.classes.side(held=True)
    levels, groups = classes.levels[held], [classes.texts[text].original for text in held]

    def right(basis: Floats) -> Floats:
        values, means = site.values @ basis, site.means @ basis
        if classes.mode == CONTRAST:  # Each answer is set against the other to its question.
            values = (values - values[classes.partners]) / 2 + means.mean(0)
        hits: Floats = 1.0 * (np.linalg.norm(values[held, None] - means, axis=-1).argmin(1) == levels)
        return np.full(len(hits), np.mean([hits[levels == level].mean() for level in set(levels)]))

    effect = grouped_share(right(basis), np.unique(groups, return_inverse=True)[1])
    control = Estimate(
        float(np.mean([right(x) for x in random_bases(basis.shape, classes.dataset.seed, _RANDOM)]))
    )
    reading = (
        f"It tells the classes apart on {effect} of the held-out prompts, and random directions on {control}."
    )
    return judged(reading, effect, control, ((1 + 1 / len(classes.names)) / 2, math.inf)).advised(
        "Try other layers and positions, or --method probe."
    )


def _parts(site: SiteValues, basis: Floats) -> Iterator[tuple[str, Floats]]:
    """The direction, split in two by what the next weights read, and by where the prompts vary."""
    _, sizes, rows = np.linalg.svd(site.spread, full_matrices=False)
    spaces = {(VARYING, CONSTANT): rows[sizes > _STILL * sizes[0]]}
    if site.site.kind is Kind.NEURONS:
        spaces = {(READ, UNREAD): _output_weights(site)} | spaces
    for names, space in spaces.items():
        span = orthonormal(space.T, len(space))
        inside = span @ (span.T @ basis)
        for name, part in zip(names, (inside, basis - inside), strict=True):
            # What is left of a direction that lies wholly on one side is only rounding.
            yield name, orthonormal(part * (np.linalg.norm(part) > 1e-4), basis.shape[1])


def _output_weights(site: SiteValues) -> Floats:
    """[stream's width, neurons]. The projection is called, since it may be quantised or carry an adapter."""
    model, width = site.runner.model, site.values.shape[1]
    down, columns = model.anatomy.layers[site.site.layer].down, []
    assert down is not None
    for neurons in torch.arange(width, device=model.device).split(1024):
        ones = torch.nn.functional.one_hot(neurons, width).to(model.dtype)[None]
        columns.append((down(ones) - down(0 * ones[:, :1]))[0].cpu().double())
    return torch.cat(columns).T.numpy()


class Patches:
    """The gain, in log-odds toward the donor, of each patch on each held-out swap."""

    def __init__(self, site: SiteValues, basis: Floats, swaps: Swaps, progress: Progress) -> None:
        self._site, self._basis, self._swaps = site, basis, swaps
        differences, spread = site.differences(swaps), site.spread
        across, away = differences @ basis, (site.means.mean(0) - site.values[swaps.bases]) @ basis
        # How the whole activation changes from prompt to prompt when its value along the direction does.
        pattern = np.linalg.lstsq(spread @ basis, spread, rcond=1e-9)[0]
        arms = {SWAP: across @ basis.T, REMOVAL: away @ basis.T, SITE: differences, PATTERN: across @ pattern}
        arms |= {name: differences @ part @ part.T for name, part in _parts(site, basis)}
        random = [
            x @ other.T for x in (across, away) for other in random_bases(basis.shape, swaps.seed, _RANDOM)
        ]
        found = site.moved(swaps, [*arms.values(), *random], progress)
        gains = found.metric - swaps.before
        self.gains = dict(zip(arms, gains, strict=False))
        self._random = gains[len(arms) :].reshape(2, _RANDOM, -1).mean(1)
        self._accuracy = dict(zip(arms, found.correct.mean(1), strict=False))
        self.effect, self._control = swaps.shares(np.stack([self.gains[SWAP], self._random[0]]))

    def part(self) -> PartialResult:
        swaps, gains = self._swaps, np.stack([*self.gains.values(), self._random[0]])
        table = pd.DataFrame(
            {"patch": [*self.gains, "a random direction"]} | as_columns("share", swaps.shares(gains))
        )
        table = table.assign(gain=gains.mean(1), accuracy=pd.Series([*self._accuracy.values()]))
        summary = {
            "interchange_accuracy": float(self._accuracy[SWAP]),
            "log_odds": float(-swaps.before.mean()),
        }
        return PartialResult(summary, {"patches": table})

    def sufficient(self) -> Check:
        (whole,) = self._swaps.shares(self.gains[SITE][None])
        reading = (
            f"Swapping it moves the answer {self.effect} of the way to the other class, and changes it on "
            f"{self._accuracy[SWAP]:.0%} of the prompts. Swapping the whole site moves it {whole}."
        )
        check = judged(reading, self.effect, self._control, (_SUFFICIENT, math.inf))
        return _beside_random(check).advised(
            "Try --method das, or a higher --rank." if whole.value > _HOLDS else "Try another site."
        )

    def necessary(self) -> Check:
        """The classes' mean is half way to the other class."""
        effect, control = self._swaps.shares(2 * np.stack([self.gains[REMOVAL], self._random[1]]))
        reading = (
            f"Replacing it by its mean takes away {effect} of the model's preference for the right answer."
        )
        return _beside_random(judged(reading, effect, control, (_NECESSARY, math.inf))).advised(
            "The model may hold the same thing in other directions or at other positions."
        )

    def consistent(self) -> Check:
        swaps, gains = self._swaps, self.gains[SWAP]
        effect, control = (
            grouped_share(1.0 * (own > _MOVED * np.abs(swaps.whole)), swaps.groups)
            for own in (gains, self._random[0])
        )
        reading = f"The swap moves {effect} of the prompts, and {(gains < 0).mean():.0%} go the wrong way."
        return judged(reading, effect, control, (_CONSISTENT, math.inf)).advised(
            "See what the other prompts have in common. The class may only go along with what the model uses."
        )

    def native(self) -> Check:
        """An illusion reads the class in one part, and acts through an idle one (Makelov et al., 2023)."""
        if not self.effect.low > _SOME:
            return _TOO_LITTLE
        names = [name for name in (READ, VARYING, PATTERN) if name in self.gains]
        kept = ratios(np.stack([self.gains[name] for name in names]), self.gains[SWAP], self._swaps.bootstrap)
        name, effect = min(zip(names, kept, strict=True), key=lambda pair: pair[1].value)
        how = {
            READ: "With only its part that the MLP's output weights read",
            VARYING: "With only its part along which prompts vary",
            PATTERN: "When the whole activation is moved as it varies between real prompts",
        }
        check = judged(
            f"{how[name]}, the swap has {effect} of its effect.", effect, Estimate(), (_NATIVE, math.inf)
        )
        return check.advised(
            "It works through a path that the model leaves idle. Try the residual stream, or --method mean."
        )

    def distinct(self, pairing: Pairing, target: str | None, keep_text: bool) -> Check:
        """Whether it is the class that matters, or only something that goes along with the class."""
        if not self.effect.low > _SOME:
            return _TOO_LITTLE
        checks, projector = list[Check](), self._basis @ self._basis.T
        for name, swaps in pairing.against_companions(target, _COMPANION_SWAPS) if target else ():
            gains = self._site.moved(swaps, [self._site.differences(swaps) @ projector]).metric - swaps.before
            (effect,) = swaps.shares(gains)
            what = (
                "their answer" if name == "answer" else f"their {name!r}" if keep_text else "another column"
            )
            reading = (
                f"On {len(swaps)} prompts whose class is unusual for {what}, with donors that share it, "
                f"the swap moves the answer {effect} of the way."
            )
            checks.append(judged(reading, effect, Estimate(), (_APART, math.inf)))
            if len(swaps) < FEWEST:
                checks[-1] = replace(checks[-1], advice="Add prompts in which the two part ways.")
        if not checks:
            return skipped(
                "The class always goes with the answer here, so the direction may stand for either."
            )
        worst = min(
            checks, key=lambda check: ([FAIL, INCONCLUSIVE, PASS].index(check.verdict), check.effect.value)
        )
        return worst.advised(
            "The class only goes along with what the model uses. Do not claim that it is used."
        )


def _beside_random(check: Check) -> Check:
    check = check.saying(f"Random directions, moved as far, get {check.control}.")
    if check.verdict == PASS and check.control.high > check.effect.value / 2:
        return replace(
            check, verdict=INCONCLUSIVE, advice="Any move this large does much. Try a lower --rank."
        )
    return check
