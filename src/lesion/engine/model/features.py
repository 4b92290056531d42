"""A dictionary's features as units of the model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lesion.units import HookPoint, Kind


@dataclass(frozen=True, eq=False)
class Features:
    """Editing a feature adds its change times its direction to the site, so the dictionary's error is kept.

    The first token has no features: dictionaries are rarely trained on its outlying values.
    """

    site: HookPoint
    """The features are edited before the site itself is."""
    source: HookPoint
    """What they are computed from: the site, or for a transcoder the stream before the MLP."""
    encode: Callable[[Tensor], Tensor]
    """[N, ...] values at the source → [N, features] in float32."""
    directions: Tensor
    """[features, the site's values side by side]."""
    identity: object = None
    """Data that decides all of the above."""

    @property
    def point(self) -> HookPoint:
        return HookPoint(self.site.layer, Kind.FEATURES)

    def edited(
        self, values: Tensor, source: Tensor, positions: Tensor, edit: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The site's [N, ...] values once `edit` has acted on the [N, features] activations."""
        later = (positions > 0)[:, None]
        before = self.encode(source).where(later, 0)
        if (after := edit(before)) is before:
            return values
        change, directions = (after - before).where(later, 0), self.directions
        if not change.requires_grad:
            moved = change.any(0)
            change, directions = change[:, moved], directions[moved]
        return values + (change @ directions).view(values.shape).to(values.dtype)
