"""Puts the check of generated tokens into words."""

from ..results.diff import TokenAgreement
from . import text as t


def agreement_lines(found: TokenAgreement) -> list[str]:
    """Returns what was measured: the KL divergence and top-1 agreement, and where free generation parts."""
    if found.kl_mean is None:
        return []
    figures = (
        f"KL divergence {found.kl_mean:.3g} (limit {found.kl_limit:.3g}, largest {found.kl_max:.3g}); "
        f"same top token at {found.top1_percent:.4g}% of {t.count(found.positions, 'position')}"
    )
    if found.first_diverging is None:
        return [figures, "generating freely, both give the same tokens"]
    tie = ", a near tie" if found.near_tie else ""
    return [
        figures,
        f"generating freely, they part at token {found.first_diverging}: A's margin is {found.margin:.3g}{tie}",
    ]
