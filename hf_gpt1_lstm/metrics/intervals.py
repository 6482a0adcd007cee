"""95% confidence intervals of metrics."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from hf_gpt1_lstm.metrics.class_counts import MatchTable, Values

TAIL_PROBABILITY = 0.025
Z_SCORE = NormalDist().inv_cdf(1 - TAIL_PROBABILITY)
RESAMPLE_COUNT = 1000
MAX_CHUNK_ENTRIES = 2**21

type Intervals = dict[str, list[float]]  # metric name -> [lower bound, upper bound]


def compute_wilson_interval(proportion: float, count: int) -> list[float]:
    """Wilson (1927), which has a width at a proportion of 0 or 1 too."""
    ratio = Z_SCORE**2 / count
    radius = math.sqrt(ratio * proportion * (1 - proportion) + ratio**2 / 4)
    low, high = ((proportion + ratio / 2 + offset) / (1 + ratio) for offset in (-radius, radius))
    return [low if proportion > 0 else 0.0, high if proportion < 1 else 1.0]  # exactly, despite rounding


def compute_correlation_interval(correlation: float, count: int, is_ranked: bool) -> list[float]:
    """Fisher's transformation. For Spearman's correlation the variance is that of Bonett and Wright (2000)."""
    if count <= 3:
        return [-1.0, 1.0]
    radius = math.tanh(Z_SCORE * math.sqrt((1 + is_ranked * correlation**2 / 2) / (count - 3)))
    return [(correlation + offset) / (1 + correlation * offset) for offset in (-radius, radius)]  # tanh of a sum


def compute_bootstrap_intervals(
    table: MatchTable, compute_metrics: Callable[[np.ndarray], Values], fallback_count: int
) -> Intervals:
    """Percentile intervals from seeded resamples of the rows, extended to contain the estimate.

    Without any error, every resample has the same value. The interval is then Wilson's for `fallback_count` trials.
    """
    generator, row_count = np.random.default_rng(0), table.row_count
    draws = generator.multinomial(row_count, np.full(row_count, 1 / row_count), RESAMPLE_COUNT)
    chunk_count = math.ceil(RESAMPLE_COUNT * (len(table.bins) + 3 * table.class_count) / MAX_CHUNK_ENTRIES)
    chunks = [compute_metrics(table.count_items(weights)) for weights in np.array_split(draws, chunk_count or 1)]
    intervals = {}
    for name, estimate in compute_metrics(table.count_items()).items():
        samples, value = np.concatenate([chunk[name] for chunk in chunks]), float(estimate)
        low, high = np.quantile(samples, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
        if low == high and value >= 0:
            low, high = compute_wilson_interval(min(value, 1.0), fallback_count)
        intervals[name] = [min(low, value), max(high, value)]
    return intervals
