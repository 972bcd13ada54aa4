"""Fits polynomials exactly, and finds the values of each dimension at which a footprint follows one."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from kopt_daemon.core.shape import Shape
from kopt_daemon.workload.dimensions import least_where
from kopt_daemon.workload.extents.prober import Counts, Prober

Monomial: TypeAlias = tuple[str, ...]
"""Its factors, such as `("rows", "cols")`; empty for the constant term."""
Polynomial: TypeAlias = dict[Monomial, Fraction]
Point: TypeAlias = Mapping[str, int]

_HELD_OUT = 2
_MOST_SUBSETS = 6000


def value_at(polynomial: Polynomial, point: Point) -> Fraction:
    return sum((factor * math.prod(point[name] for name in term) for term, factor in polynomial.items()), Fraction())


def every_term(degrees: Mapping[str, int]) -> list[Monomial]:
    powers = [[(name,) * power for power in range(degree + 1)] for name, degree in degrees.items()]
    return sorted((tuple(itertools.chain(*parts)) for parts in itertools.product(*powers)), key=len, reverse=True)


def fit(terms: Sequence[Monomial], points: Sequence[Point], values: Sequence[int], most: int) -> Polynomial | None:
    """It has at `most` so many terms. The last points take no part in the solution; they only check it."""
    matrix = np.array([[math.prod(point[name] for name in term) for term in terms] for point in points], np.float64)
    known, target = matrix[:-_HELD_OUT], np.array(values, np.float64)
    for size in range(1, min(len(terms), len(known), most) + 1):
        if math.comb(len(terms), size) > _MOST_SUBSETS:
            continue
        subsets = np.array(list(itertools.combinations(range(len(terms)), size)))
        scales = known.max(axis=0)[subsets]
        factors = np.linalg.pinv(known.T[subsets].mT / scales[:, None]) @ target[:-_HELD_OUT] / scales
        errors = abs(np.einsum("pst,st->sp", matrix[:, subsets], factors) - target).max(axis=1)
        for close in np.flatnonzero(errors < 0.25):
            pairs = zip(subsets[close], factors[close], strict=True)
            found = {terms[term]: Fraction(factor).limit_denominator(12) for term, factor in pairs}
            found = {term: factor for term, factor in found.items() if factor}
            if all(value_at(found, point) == value for point, value in zip(points, values, strict=True)):
                return found
    return None


def write(polynomial: Polynomial, spellings: Mapping[str, str]) -> str:
    denominator = math.lcm(*(factor.denominator for factor in polynomial.values()))
    text = ""
    for term, factor in sorted(polynomial.items(), key=lambda item: (item[1] < 0, -len(item[0]))):
        factors = [spellings.get(name, name) for name in term]
        if abs(factor * denominator) != 1 or not term:
            factors.append(str(abs(factor * denominator)))
        product = " * ".join(f"({part})" if "//" in part and factors[1:] else part for part in factors)
        text += f" {'-' if factor < 0 else '+'} {product}"
    text = text.removeprefix(" + ").strip()
    return text if denominator == 1 else f"({text}) // {denominator}"


def row_strides(polynomial: Polynomial) -> list[tuple[str, Monomial]]:
    """Each `(ld, cols)` for which the polynomial reads `(rows - 1) * ld + cols`: rows overlap unless `ld >= cols`."""
    strides = [term[0] for term, factor in polynomial.items() if len(term) == 1 and factor == -1]
    if len(strides) > 1:  # Which axis is innermost is the caller's choice.
        return []
    added = [term for term, factor in polynomial.items() if term and factor == 1]
    return [
        (stride, width)
        for stride in strides
        for width in added
        if stride not in width and any(stride in whole and set(whole).isdisjoint(width) for whole in added)
    ]


_POWERS = tuple(2**power for power in range(14))
_ODD_STEPS = (3, 5, 6, 7)
_NEAR = 96
_FAR = 300
_FARTHEST = 1 << 15
_LEAST_LIMIT = 16


@dataclass(frozen=True)
class DimensionRange:
    step: int
    """The footprint follows the polynomial at multiples of this."""
    start: int
    degrees: dict[str, int]
    """For each buffer."""
    limit: int | None = None
    """The largest value that the kernel can take, if one was met."""


def scan(prober: Prober, base: Shape, name: str, extra_steps: Iterable[int], above: int = 0) -> DimensionRange | None:
    steps = dict.fromkeys([*sorted({*_POWERS, *extra_steps}), *_ODD_STEPS])
    for step in (step for step in steps if step > above):
        axis = _AffineFit(prober, base, name, step).axis()
        # Far out only a grid's edges are traced, so one with idle blocks at its end seems to stop growing.
        if axis and (step <= _FAR or any(axis.degrees.values())):
            return axis
        if _has_higher_degree(prober, base, name):
            break
    return None


def _has_higher_degree(prober: Prober, base: Shape, name: str) -> bool:
    """Whether a buffer has grown as the cube or fourth power over two stretches in turn. No step fits a quadratic to
    that, and the larger steps take the longest traces."""
    line = [(shape[name], counts) for shape, counts in prober.samples if shape == base | {name: shape.get(name)}]
    for buffer, degree in itertools.product(prober.buffers, (3, 4)):
        points = [(size, counts[buffer]) for size, counts in line if size >= _LEAST_LIMIT and counts.get(buffer)]
        stretches = [
            (start, end)
            for (start, before), (end, after) in itertools.permutations(points, 2)
            if end >= 1.15 * start and abs(math.log(after / before, end / start) - degree) < 0.15
        ]
        if any(a[1] == b[0] and b[1] >= 4 * a[0] for a, b in itertools.permutations(stretches, 2)):
            return True
    return False


def _extrapolate(values: Sequence[int], place: int) -> Fraction:
    """By Newton's formula, from values at 0, 1 and 2."""
    slope, bend = values[1] - values[0], values[2] - 2 * values[1] + values[0]
    return values[0] + slope * place + Fraction(bend * place * (place - 1), 2)


class _AffineFit:
    """The shapes that differ from `base` only in that `name` is a multiple of `step`."""

    def __init__(self, prober: Prober, base: Shape, name: str, step: int) -> None:
        self.prober, self.base, self.name, self.step = prober, base, name, step
        self.first = max(3, min(base[name], _NEAR) // step) | 1
        self.near: dict[str, list[int]] = {}

    def _shape(self, place: int) -> Shape:
        return self.base | {self.name: (self.first + place) * self.step}

    def _follows(self, place: int, counts: Counts | None) -> bool:
        return counts is not None and all(_extrapolate(self.near[name], place) == counts[name] for name in counts)

    def axis(self) -> DimensionRange | None:
        for place in range(3):
            counts = self.prober.counts(self._shape(place))
            if counts is None:
                return None
            self.near = {name: [*self.near.get(name, ()), count] for name, count in counts.items()}
        degrees = {name: 2 if c - b != b - a else int(a != b) for name, (a, b, c) in self.near.items()}
        if 2 in degrees.values() and not self._follows(3, self.prober.counts(self._shape(3))):
            return None
        far, counts = self._far()
        if self._follows(far, counts):
            return DimensionRange(self.step, self.first * self.step, degrees)
        if counts and not self._levels_off(far, counts):
            return None
        if counts and (counts := self.prober.counts_in_depth(self._shape(far))):
            if self._follows(far, counts) or self._has_capped_grid(far, counts):
                return DimensionRange(self.step, self.first * self.step, degrees)
            if not self._levels_off(far, counts):
                return None
        limit = self._limit(far)
        return DimensionRange(self.step, self.first * self.step, degrees, limit) if limit >= _LEAST_LIMIT else None

    def _levels_off(self, far: int, counts: Counts) -> bool:
        """Whether each buffer that leaves its polynomial has stopped growing, as under a fixed grid."""
        expected = {name: _extrapolate(values, far) for name, values in self.near.items()}
        if any(count > expected[name] for name, count in counts.items()):
            return False
        farther = self.prober.counts(self._shape(2 * far)) or {}
        return all(
            count == expected[name] or farther.get(name) == count < expected[name] for name, count in counts.items()
        )

    def _has_capped_grid(self, far: int, counts: Counts) -> bool:
        """Then only what holds a part for each block stops growing, and its formula merely leaves room to spare."""
        grows = any(_extrapolate(near, far) == counts[name] > near[0] for name, near in self.near.items())
        return grows and self._blocks(0) < self._blocks(far) == self._blocks(2 * far)

    def _far(self) -> tuple[int, Counts | None]:
        """A place several tiles away, at an odd multiple of the step."""
        blocks = self._blocks(0)
        nearest = max(4, _FAR // self.step // 2 * 2)
        places = [nearest * power for power in _POWERS if power == 1 or nearest * power * self.step <= _FARTHEST]
        far = nearest
        if self._blocks(places[-1]) > blocks:
            far = next((place for place in places if self._blocks(place) >= 3 * blocks), places[-1])
        while True:
            counts = self.prober.counts(self._shape(far))
            if far <= 4 or tuple(self._shape(far).values()) not in self.prober.unfinished:
                return far, counts
            far = max(4, far // 8 * 2)

    def _blocks(self, place: int) -> int:
        launch = self.prober.launch(self._shape(place))
        return math.prod(launch.geometry.grid) if launch else 0

    def _limit(self, bad: int) -> int:
        """Where a fixed array, a block's size or a fixed grid runs out."""
        first = least_where(2, bad, lambda place: not self._follows(place, self.prober.counts(self._shape(place))))
        return self._shape(first - 1)[self.name]
