"""Confidence intervals for a ratio. They are taken on logarithms, of one value from each run."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

import numpy as np

LARGEST_EXPONENT = 700  # beyond it `exp` overflows


@functools.lru_cache(maxsize=4096)
def t_quantile(confidence: float, freedom: float) -> float:
    """Returns the two-sided critical value of Student's t, by numerical integration.

    With t = sqrt(freedom) tan(a), the density is cos(a)^(freedom - 1).
    """
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    mass = np.concatenate([[0], np.cumsum(density)])
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, angles))


@dataclass(frozen=True)
class Estimate:
    """A mean, or a difference of means. `errors` has each mean's variance and degrees of freedom."""

    value: float
    errors: tuple[tuple[float, int], ...]

    @staticmethod
    def of(values: Sequence[float]) -> "Estimate":
        """Returns the estimate of the values' mean."""
        count = len(values)
        return Estimate(fmean(values), ((variance(values) / count if count > 1 else 0.0, count - 1),))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.errors + other.errors)

    def half_width(self, confidence: float) -> float | None:
        """Returns half the interval's width, with Welch's degrees of freedom. It is None if a mean is of one value."""
        if not all(freedom for _, freedom in self.errors):
            return None
        if (total := sum(error for error, _ in self.errors)) <= 1e-30:
            return 0.0
        freedom = total**2 / sum(error**2 / freedom for error, freedom in self.errors)
        return t_quantile(confidence, round(freedom, 1)) * math.sqrt(total)

    def interval(self, confidence: float) -> tuple[float, float] | None:
        """Returns the interval of the ratio, for an estimate of its logarithm."""
        if (half := self.half_width(confidence)) is None:
            return None
        return math.exp(min(self.value - half, LARGEST_EXPONENT)), math.exp(min(self.value + half, LARGEST_EXPONENT))
