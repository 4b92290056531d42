"""What `--no-text` can promise of weights that were fitted to the user's text."""

from lesion.errors import LesionError
from lesion.sites import Site


def check_site(site: Site) -> None:
    """In and around the first layer an activation is little more than its token."""
    if site.point.layer == 0 or site.depth == 1:
        raise LesionError(
            f"A dictionary fitted at {site} is close to a list of the text's tokens, so --no-text cannot "
            "keep them out of the result. Leave out --no-text, or choose a later site."
        )


def caution(folder: str) -> str:
    return (
        f"The weights in {folder}/ were fitted to the text, and can give away words that are frequent in it. "
        "To share none, leave that subfolder out."
    )
