"""The activations at one site, and the three ways to find a subspace in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from lesion.engine.forward.edits import INTACT, Edits, Intervention
from lesion.engine.forward.readout import Swept
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import capture, sweep
from lesion.engine.measure.interchange import Minibatches, shifted
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.dataset import check_finite
from lesion.methods.directions.classes import CONTRAST, REPLY, Classes
from lesion.methods.directions.options import DAS, PROBE
from lesion.methods.directions.swaps import Swaps
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices, Ridge
from lesion.stats.seeds import stream
from lesion.units import CONTINUATION, Target

_AT_ONCE, _FOLDS, _PENALTIES = 128, 5, (1e-3, 1e-2, 1e-1, 1, 10)
_PAIRS, _RATE = 16, 0.125
"""In a step of DAS: how many swaps, and about how far a unit vector may move."""


@dataclass(frozen=True)
class SiteValues:
    """At a place of several tokens, a text's value is their mean, and an offset is added to each."""

    runner: Runner
    classes: Classes
    site: Target
    values: Floats
    """[texts, width]."""
    fitted: Indices
    """The texts that may be used to find the subspace."""

    @property
    def steered(self) -> Target:
        """What steers the last token also steers those that are generated after it."""
        at = (-1, CONTINUATION) if self.site.at in ((-1,), (REPLY,)) else self.site.at
        return Target(self.site.layer, self.site.kind, self.site.index, at)

    @property
    def means(self) -> Floats:
        """[classes, width]."""
        values, levels = self.values[self.fitted], self.classes.levels[self.fitted]
        return np.stack([values[levels == level].mean(0) for level in range(len(self.classes.names))])

    @property
    def spread(self) -> Floats:
        """[fitted, width] centred. In a contrast, each pair is centred, which takes its question out."""
        values = self.values[self.fitted]
        if self.classes.mode == CONTRAST:
            return (values - self.values[self.classes.partners[self.fitted]]) / 2
        centred: Floats = values - values.mean(0)
        return centred

    def vectors(self, basis: Floats) -> Floats:
        """[classes, width] each class's mean less that of the others, within the [width, rank] basis."""
        means = self.means
        vectors: Floats = (means - means.mean(0)) * len(means) / (len(means) - 1) @ basis @ basis.T
        return vectors

    def differences(self, swaps: Swaps) -> Floats:
        """[P, width] donor less base."""
        return self.values[swaps.donors] - self.values[swaps.bases]

    def edits(self, swaps: Swaps, offsets: Floats, *, steering: bool = False) -> Edits:
        site = self.steered if steering else self.site
        return shifted(self.runner.model, site, torch.from_numpy(offsets), swaps.examples)

    def moved(
        self, swaps: Swaps, arms: Sequence[Floats], progress: Progress = SILENT, *, steering: bool = False
    ) -> Swept:
        """With each of the [P, width] offsets."""
        return measure(self.runner, swaps, [self.edits(swaps, x, steering=steering) for x in arms], progress)

    def fit(
        self, method: str | None, rank: int, swaps: Swaps, steps: int = 0, progress: Progress = SILENT
    ) -> Floats:
        """[width, rank] orthonormal columns. DAS starts from the means' differences."""
        means = self.means
        start = orthonormal((self._probe() if method == PROBE else means - means.mean(0)).T, rank)
        if method != DAS:
            return start
        more = stream(swaps.seed, "start of DAS").normal(size=(len(start), rank - start.shape[1]))
        return self._trained(np.linalg.qr(np.hstack([start, more]))[0], swaps, steps, progress)

    def _probe(self) -> Floats:
        """[classes, width] the weights of a ridge classifier, whose penalty is cross-validated."""
        ridge, targets = (
            Ridge(spread := self.spread),
            np.eye(len(self.classes.names))[self.classes.levels[self.fitted]],
        )
        groups = np.unique([self.classes.texts[i].original for i in self.fitted], return_inverse=True)[1]
        folds = [np.flatnonzero(groups % _FOLDS == fold) for fold in range(_FOLDS)]
        penalties = np.multiply(_PENALTIES, np.square(spread).sum() / min(spread.shape) + 1e-30)
        errors = [np.square(own).sum() for own in ridge.errors(targets, folds, penalties)]
        return ridge.weights(targets, penalties[np.argmin(errors)]).T

    def _trained(self, start: Floats, swaps: Swaps, steps: int, progress: Progress) -> Floats:
        """Distributed alignment search (Geiger et al., 2023), by Adam on the answers' cross-entropy."""
        batches, rng = Minibatches(self.runner, swaps.examples, self.site, _PAIRS), stream(swaps.seed, "DAS")
        differences, weights = torch.tensor(self.differences(swaps)).float(), torch.tensor(start).float()
        # To be surer than the donor gains nothing. That would reward any idle path that adds to the effect.
        wanted = torch.tensor(swaps.before + swaps.whole).float().sigmoid()
        optimiser = torch.optim.Adam([weights.requires_grad_()], _RATE / math.sqrt(len(start)), (0.8, 0.95))
        schedule, queue = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, max(steps, 1)), list[int]()
        for _ in progress.track(range(steps), steps):
            queue = queue or rng.permutation(len(batches.groups)).tolist()
            optimiser.zero_grad()
            for indices in batches.groups[queue.pop()]:
                with torch.enable_grad():
                    basis = torch.linalg.qr(weights)[0]
                    log_odds = batches.metric(indices, differences[indices] @ basis @ basis.T)
                    if log_odds.requires_grad:  # Else the site comes too late to reach the answer.
                        loss = functional.binary_cross_entropy_with_logits(log_odds.cpu(), wanted[indices])
                        torch.autograd.backward(loss * len(indices) / _PAIRS)
            if weights.grad is not None:
                optimiser.step()
                schedule.step()
                weights /= weights.norm(dim=0)
        found: Floats = torch.linalg.qr(weights.detach().double())[0].numpy()
        check_finite(found)
        return found


def measure(runner: Runner, swaps: Swaps, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Swept:
    found = sweep.measure(runner, swaps.examples, [Intervention(edits) for edits in edit_sets], progress)
    check_finite(found.metric)
    return found


def orthonormal(columns: Floats, most: int) -> Floats:
    """[width, n] → a basis of at most this many of their leading directions. It is empty if they are zero."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    basis: Floats = vectors[:, sizes > 1e-6 * sizes.max(initial=0)][:, :most]
    return basis


def read_values(
    runner: Runner, classes: Classes, sites: Sequence[Target], texts: Indices, progress: Progress = SILENT
) -> list[SiteValues]:
    """Only the values of these texts are read, and the rest stay zero."""
    found = [np.zeros((len(classes.texts), width_of(runner.model, site))) for site in sites]
    starts = range(0, len(texts), _AT_ONCE)
    for some in (texts[first : first + _AT_ONCE] for first in progress.track(starts, len(starts))):
        captured = capture.capture(runner, [classes.texts[i] for i in some], sites, INTACT)
        for values, site in zip(found, sites, strict=True):
            values[some] = torch.stack([own.flatten(1).double().mean(0) for own in captured[site]]).numpy()
            if not np.isfinite(values[some]).all():
                raise LesionError(f"The values of {site} are not finite. Use float32.")
    fitted = texts[~classes.held[texts]]
    return [SiteValues(runner, classes, site, own, fitted) for site, own in zip(sites, found, strict=True)]


def width_of(model: Model, site: Target) -> int:
    return math.prod(model.shape(site))
