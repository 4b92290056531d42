"""Add the direction at several strengths: what it does to answers, to other text, and to generation."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from lesion.engine.forward.edits import INTACT, Affine, Edits, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import generation, likelihood
from lesion.engine.measure.generation_rules import own_rules
from lesion.engine.measure.interchange import resumable
from lesion.methods.audit.verdicts import Check, judged, verdict_of
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import beside_controls
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.directions.fitting import SiteValues
from lesion.methods.directions.options import DirectionOptions
from lesion.methods.directions.swaps import Swaps
from lesion.methods.directions.use import random_bases
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, as_columns
from lesion.stats.shares import grouped_share
from lesion.units import Target

_STRENGTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
_WEAKER = (1 / 8, 1 / 16, 1 / 32)
_SHOWN = (-4, -1, 0, 1, 4)
"""Multiples of the tested strength. That alone seldom changes the likeliest token."""
_MOST_KL = 0.1
"""In nats a token, as Arditi et al. (2024) allow."""
_LEAST_GAIN, _WRONG_WAY = 0.05, 0.25
CONTROLS, _SAMPLES, _NEW_TOKENS = 4, 4, 24


class Cost:
    """The KL from the intact model on ordinary text, with a vector added at every token but the first."""

    def __init__(self, runner: Runner, collateral: Collateral) -> None:
        self._runner, self.collateral = runner, collateral

    def of(self, vectors: Sequence[tuple[Target, Floats]], n_windows: int | None = None) -> Floats:
        """[vectors, windows] in nats a token."""
        windows = self.collateral.windows[:n_windows]
        edits = [added(self._runner, replace(x, at=(*range(1, len(windows[0])),)), own) for x, own in vectors]
        found = likelihood.divergences(self._runner, windows, edits, self.collateral.progress)
        check_finite(found)
        return found.clip(0)


def added(runner: Runner, site: Target, vector: Floats) -> Edits:
    offset = torch.tensor(vector).float().view(runner.model.shape(site))
    return ablate([resumable(runner.model, site)], Affine(1, offset))


def responses(site: SiteValues, swaps: Swaps, vectors: Sequence[Floats]) -> Floats:
    """[sets of vectors, P] half the gain from subtracting a set to adding it. Each is [classes, width]."""
    gains = _gains(site, swaps, [sign * own for own in vectors for sign in (1, -1)])[0]
    halves: Floats = (gains[::2] - gains[1::2]) / 2
    return halves


def _gains(
    site: SiteValues, swaps: Swaps, vectors: Sequence[Floats], progress: Progress = SILENT
) -> tuple[Floats, Floats]:
    """[sets, P] the gain in log-odds of the steered class's answer, and whether that answer then wins.

    Of two classes, the last is the steered one. Of more, it is each donor's.
    """
    toward = site.classes.levels[swaps.donors]
    signs = 2 * toward - 1 if len(site.classes.names) == 2 else np.ones_like(toward)
    arms = [signs[:, None] * own[toward] for own in vectors]
    metric = site.moved(swaps, arms, progress, steering=True).metric
    return signs * (metric - swaps.before), (signs * metric > 0).astype(float)


class Steering:
    def __init__(
        self, site: SiteValues, vectors: Floats, swaps: Swaps, cost: Cost, options: DirectionOptions
    ) -> None:
        """`vectors` is [classes, width], at strength 1."""
        self._site, self._vectors, self._swaps, self._cost, self._options = (
            site,
            vectors,
            swaps,
            cost,
            options,
        )
        # Of two classes, the first's vector is minus the last's.
        dearest = vectors[-1 if len(vectors) == 2 else np.linalg.norm(vectors, axis=1).argmax()]
        self._kl = {0.0: np.zeros(len(cost.collateral.windows))}
        for some in ([*_STRENGTHS, *filter(None, [options.strength])], _WEAKER):
            doses = sorted({sign * strength for strength in some for sign in (1, -1)})
            self._kl |= zip(doses, cost.of([(site.site, dose * dearest) for dose in doses]), strict=True)
            cheap = [strength for strength in some if self._harm(strength).high <= _MOST_KL]
            if cheap or options.strength:
                break
        self.strength: float = options.strength or max(cheap, default=_WEAKER[-1])
        doses, progress = sorted(self._kl), options.progress.at("Steering at each strength")
        gains, wins = _gains(site, swaps, [dose * vectors for dose in doses], progress)
        self._gains, self._wins = dict(zip(doses, gains, strict=True)), wins.mean(1)
        self.slopes = (self._gains[self.strength] - self._gains[-self.strength]) / 2
        """[P] each prompt's response at the strength."""
        sizes = self.strength * np.linalg.norm(vectors, axis=1, keepdims=True)
        signs = np.array([[-1], [1]]) if len(vectors) == 2 else 1
        others = random_bases((vectors.shape[1], 1), swaps.seed, CONTROLS)
        self._random = responses(site, swaps, [signs * sizes * other.T for other in others])
        (self.effect,) = beside_controls(self.slopes[None], swaps.bootstrap, None)

    def _harm(self, strength: float) -> Estimate:
        """Of the dearer sign."""
        dearer = max((self._kl[strength], self._kl[-strength]), key=np.mean)
        return beside_controls(dearer[None], self._cost.collateral.bootstrap, None)[0]

    def checks(self) -> dict[str, Check]:
        effect, typical = self.effect, float(np.sqrt(np.square(self._random.mean(1)).mean()))
        band, harm = (max(2 * typical, _LEAST_GAIN), math.inf), self._harm(self.strength)
        moves = (
            f"At strength {self.strength:g}, it moves the log-odds by {effect.value:z.2f} nats, and random "
            f"directions of that norm by about {typical:.2f}."
        )
        wrong, by_chance = (
            grouped_share(1.0 * (x <= 0), self._swaps.groups) for x in (self.slopes, self._random[0])
        )
        costs = f"At that strength it costs a KL of {harm.value:.3f} nats a token on ordinary text."
        return {
            "steers": Check(verdict_of(effect, band), moves, "", effect, Estimate(typical), band).advised(
                "Try other layers, or more prompts."
            ),
            "reliable": judged(
                f"{wrong} of the prompts move the wrong way.", wrong, by_chance, (-math.inf, _WRONG_WAY)
            ).advised("Its effect depends on the prompt. Read `responses` to see for which it fails."),
            "harmless": Check(
                verdict_of(harm, (-math.inf, _MOST_KL)), costs, "", harm, band=(-math.inf, _MOST_KL)
            ).advised("Lower --strength."),
        }

    def part(self) -> PartialResult:
        swaps, doses = self._swaps, sorted(self._kl)
        effects = beside_controls(
            np.stack([self._gains[x] for x in doses]), swaps.bootstrap, None, len(doses)
        )
        kl = beside_controls(
            np.stack([self._kl[x] for x in doses]), self._cost.collateral.bootstrap, None, len(doses)
        )
        columns = (
            {"strength": doses} | as_columns("gain", effects) | {"wins": self._wins} | as_columns("kl", kl)
        )
        rows = self._site.classes.rows[swaps.bases]
        tables = {
            "dose": pd.DataFrame(columns),
            "responses": pd.DataFrame({"row": rows, "response": self.slopes}),
        }
        summary = {
            "strength": self.strength,
            "wins": float(self._wins[doses.index(self.strength)]),
            "wins_intact": float(self._wins[doses.index(0.0)]),
            "wrong_way": float((self.slopes <= 0).mean()),
            "kl": self._harm(self.strength).value,
            "text_source": self._cost.collateral.source,
        }
        return PartialResult(
            summary, tables | ({"samples": self._samples()} if self._options.keep_text else {})
        )

    def _samples(self) -> pd.DataFrame:
        """Greedy continuations of the first held-out prompts, steered away, not at all, and toward."""
        site, model, encoder = self._site, self._site.runner.model, self._site.classes.dataset.encoder
        examples = [*{e.context: e for e in reversed(self._swaps.examples)}.values()][::-1][:_SAMPLES]
        rows = dict(
            zip((e.row for e in self._swaps.examples), site.classes.rows[self._swaps.bases], strict=True)
        )
        longest = max(len(example.context) for example in examples)
        count = min(_NEW_TOKENS, (model.max_tokens or _NEW_TOKENS + longest) - longest + 1)
        decoding, found = generation.Decoding(count, model.stop_tokens, rules=own_rules(model, count, 0)), []
        for dose in (times * self.strength for times in _SHOWN):
            edits = added(site.runner, site.steered, dose * self._vectors[-1]) if dose else INTACT
            new = generation.generate(site.runner, examples, edits, decoding)
            for example, tokens in zip(examples, new, strict=True):
                text = encoder.text_after(
                    example.context, tokens[: -1 if tokens[-1] in decoding.stop else None]
                )
                found.append((int(rows[example.row]), float(dose), text))
        return pd.DataFrame(found, columns=["row", "strength", "text"])
