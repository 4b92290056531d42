"""Dictionaries under distribution shift: GAE against trained baselines, its theory and its case study."""

from lesion.papers.dictionaries.protocol import measure
from lesion.papers.dictionaries.reported import PAPER, checks, claims

__all__ = ["PAPER", "checks", "claims", "measure"]
