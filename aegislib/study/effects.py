"""Effect sizes between two samples, positive where the first is larger, and intervals for a mean."""

import math
from typing import Any

import numpy as np
from scipy import stats


def cliffs_delta(a: Any, b: Any) -> float:
    """P(a > b) - P(a < b)."""
    return float(2 * stats.mannwhitneyu(a, b, method="asymptotic").statistic / (len(a) * len(b)) - 1)


def cohens_d(a: Any, b: Any) -> float:
    """The difference in means over the pooled deviation: 0 for equal constants, and infinite for unequal ones."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    if np.ptp(a) == np.ptp(b) == 0:
        return 0.0 if a[0] == b[0] else math.copysign(math.inf, a[0] - b[0])
    pooled = (a.var() * len(a) + b.var() * len(b)) / (len(a) + len(b) - 2)
    return float((a.mean() - b.mean()) / math.sqrt(pooled))


def hedges_g(a: Any, b: Any) -> float:
    """Cohen's d with Hedges' (1981) exact correction for small samples."""
    half = (len(a) + len(b) - 2) / 2
    return cohens_d(a, b) * math.exp(math.lgamma(half) - math.lgamma(half - 0.5)) / math.sqrt(half)


def bootstrap_interval(values: Any, confidence: float = 0.95, seed: int = 0) -> tuple[float, float]:
    """The percentile interval of the mean, from 9,999 resamples."""
    values = np.asarray(values, float)
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    resampled = stats.bootstrap(
        (values,), np.mean, confidence_level=confidence, method="percentile", batch=1_000, rng=seed
    )
    return float(resampled.confidence_interval.low), float(resampled.confidence_interval.high)
