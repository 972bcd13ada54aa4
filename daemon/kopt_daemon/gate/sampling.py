"""The sampling loop, when it stops, and medians with their confidence intervals. No distribution is assumed."""

import functools
import math
import statistics
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple

from kopt_daemon.core.choices import Aggregator
from kopt_daemon.core.outcome import ShapeComparison, Timing
from kopt_daemon.core.shape import Shape

Series = Sequence[Sequence[float]]
"""Microseconds: for each thing that is timed, one sample a round."""
Combination = Aggregator | Literal["last", "total time"]

MIN_ROUNDS = 6
"""The fewest samples whose range holds the median with 95% confidence."""
_MAX_ROUNDS = 600
_TIGHT = 0.002
_CLEAR = 0.03
_PATIENCE_US = 1e6
_CHEAP_US = 5e3


class Estimate(NamedTuple):
    median: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2 / self.median


@functools.cache
def _trim(count: int) -> int:
    """How many samples can go from each end while the rest still hold the median with 95% confidence."""
    outside = 0
    for trimmed in range(count):
        outside += math.comb(count, trimmed)
        if 40 * outside > 2**count:
            return max(trimmed - 1, 0)
    return 0


def estimate(samples: Sequence[float]) -> Estimate:
    ordered, trim = sorted(samples), _trim(len(samples))
    return Estimate(statistics.median(ordered), ordered[trim], ordered[-1 - trim])


def speedup(original: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """From the ratios of neighbouring launches, so that a drift in the card's speed cancels."""
    return estimate([before / after for before, after in zip(original, candidate, strict=True)])


def timing_of(shape: Shape, samples: Sequence[float]) -> Timing:
    median, low, high = estimate(samples)
    return Timing(shape=shape, median_us=median, interval_us=(low, high), samples=len(samples))


def comparison_of(
    original: Timing, candidate: Timing, ratio: Estimate, compiled: Timing | None = None
) -> ShapeComparison:
    pair: dict[str, Any] = {"original": original, "candidate": candidate}
    return ShapeComparison(shape=original.shape, **pair, speedup=ratio.median, interval=ratio[1:], compiled=compiled)


def aggregate(speedups: Sequence[Estimate], weights: Sequence[float], aggregator: Combination) -> Estimate:
    """One speedup from those at several shapes. For `total time`, the weights are the original's times."""

    def combine(values: Sequence[float]) -> float:
        if aggregator == "worst":
            return min(values)
        if aggregator == "last":
            return values[-1]
        if aggregator == "total time":
            return statistics.harmonic_mean(values, weights)
        return math.exp(statistics.fmean(map(math.log, values), weights if aggregator == "weighted" else None))

    return Estimate(*map(combine, zip(*speedups, strict=True)))


def decide(ratio: Estimate, epsilon: float) -> Literal["faster", "same", "slower"]:
    if ratio.low > 1 + epsilon:
        return "faster"
    return "slower" if ratio.high < 1 / (1 + epsilon) else "same"


async def collect(count: int, take: Callable[[int], Awaitable[Series]], rule: Callable[[Series], int]) -> Series:
    """Samples `count` things, taking as many more rounds as `rule` asks for until it asks for none."""
    series: list[list[float]] = [[] for _ in range(count)]
    while rounds := rule(series):
        for taken, new in zip(series, await take(rounds), strict=True):
            taken += new
    return series


def more_rounds(series: Series, epsilon: float | None = None) -> int:
    """How many more rounds to take, for one kernel or for an original and a candidate; 0 when done.

    Sampling stops when the interval is within 0.2%, or within 3% and clear of the verdict's thresholds, or after 600
    rounds or a second of device time.
    """
    taken, spent = len(series[0]), sum(map(sum, series))
    if taken < MIN_ROUNDS:
        return MIN_ROUNDS - taken
    result = estimate(series[0]) if epsilon is None else speedup(*series)
    # A short kernel's samples fall on the timer's ticks, and a few equal ones only look tight.
    settled = taken >= 16 * MIN_ROUNDS or spent >= _CHEAP_US
    clear = epsilon is not None and result.half_width <= _CLEAR and _far_from_thresholds(result, epsilon)
    if (settled and (clear or result.half_width <= _TIGHT)) or spent >= _PATIENCE_US or taken >= _MAX_ROUNDS:
        return 0
    return min(taken, _MAX_ROUNDS - taken, math.ceil((_PATIENCE_US - spent) / spent * taken))


def _far_from_thresholds(ratio: Estimate, epsilon: float) -> bool:
    """Looking at an interval again and again spends its confidence, so an early stop asks for twice the margin."""
    margin = (ratio.high - ratio.low) / 2
    return all(not ratio.low - margin <= edge <= ratio.high + margin for edge in (1 + epsilon, 1 / (1 + epsilon)))
