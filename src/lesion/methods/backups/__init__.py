"""Backup heads by conditional co-ablation (CoAx; Gong et al., arXiv 2607.01940)."""

from lesion.methods.backups.find import find_backups

__all__ = ["find_backups"]
