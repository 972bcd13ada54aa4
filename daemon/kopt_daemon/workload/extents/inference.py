"""The entry to extent inference: fits polynomials, then products, then holds dimensions at the program's values."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

from kopt_daemon.core.build import Binary
from kopt_daemon.core.element import Element
from kopt_daemon.core.expression import substitute
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.plan import Range
from kopt_daemon.core.shape import Shape
from kopt_daemon.workload.extents.formulas import Fit, Formula, IrregularError, fit_formulas, relax
from kopt_daemon.workload.extents.indices import index_limits, settle_limits
from kopt_daemon.workload.extents.prober import LaunchAt, NoFitError, NoFitKind, Prober
from kopt_daemon.workload.extents.products import fit_products

_EPSILON = {Element.F32: 2.0**-23, Element.F64: 2.0**-52}
_SMALL_SETTING = 16
_SLOW_WORK = 200_000
"""About a second."""


@dataclass(frozen=True)
class Extent:
    formula: Formula | None
    """None for a buffer that the kernel never touches."""
    values: Range | None = None
    written: bool = False
    meanings: Mapping[str, str] = field(default_factory=dict)
    """What the formula's names stand for, where that is not the dimension itself."""

    def items(self, lanes: int) -> str:
        """The extent in items of `lanes` elements each."""
        if self.formula is None:
            return "1"
        terms = self.formula.polynomial
        if any(factor.numerator % lanes for term, factor in terms.items() if term):
            return substitute(f"({self.formula} + {lanes - 1}) // {lanes}", self.meanings)
        scaled = {term: factor / lanes if term else Fraction(-(-factor // lanes)) for term, factor in terms.items()}
        whole = Formula({term: factor for term, factor in scaled.items() if factor}, self.formula.units)
        return substitute(str(whole), self.meanings)


@dataclass(frozen=True)
class Extents:
    buffers: dict[str, Extent] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    dimensions: tuple[str, ...] = ()
    """New ones, each for the rows of a table that a buffer of indices points into."""
    reason: str | None = None
    kind: NoFitKind | None = None
    unknown: frozenset[str] = frozenset()
    """The buffers that the reason is about. Empty if it may be about any."""
    pinned: tuple[str, ...] = ()
    """Dimensions that are held at or near the program's values only because nothing fits otherwise."""


@dataclass
class Effort:
    """Remembers the slow searches among one kernel's instances, so that each is made only once."""

    slow: set[tuple[str, ...]] = field(default_factory=set)
    """The dimensions of launches whose formulas took long to find, or were not found."""
    _failures: dict[object, NoFitError] = field(default_factory=dict)

    def index_limits(self, prober: Prober, known: Shape) -> dict[str, str]:
        launches = (prober.launch(dict.fromkeys(prober.dimensions, size)) for size in (128, 32, 4))
        buffers = next((each.buffers for each in launches if each), ())
        key = (prober.dimensions, *(each.name for each in buffers if not each.values))
        if key in self._failures:
            raise self._failures[key]
        try:
            return index_limits(prober, known)
        except NoFitError as error:
            self._failures |= {key: error} if prober.work > _SLOW_WORK and buffers else {}
            raise


def infer_extents(
    binary: Binary,
    launch_at: LaunchAt,
    dimensions: Sequence[str],
    seen: Shape | None = None,
    sized: Collection[str] = (),
    effort: Effort | None = None,
) -> Extents:
    """`seen` holds the values in the user's own program.

    The buffers in `sized` have an extent already, so they are left out if they stand in the way.
    """
    known = {name: value for name, value in (seen or {}).items() if name in dimensions}
    found, effort = Extents(), effort or Effort()
    for ignored in dict.fromkeys([frozenset(), frozenset(sized)]):
        prober = Prober(binary, launch_at, tuple(dimensions), ignored)
        try:
            return _infer(prober, known, sized, effort)
        except NoFitError as error:
            found = Extents(reason=str(error), kind=error.kind, unknown=error.buffers or frozenset(prober.unreached))
        if prober.buffers.keys() <= set(sized):
            break
    return found


def infer_in_groups(
    binary: Binary,
    launch_at: LaunchAt,
    dimensions: Sequence[str],
    divisors: Mapping[str, str],
    sized: Collection[str],
    effort: Effort | None = None,
) -> Extents:
    """For sizes that are whole multiples of others, as query heads are of key heads: their ratios are fitted."""

    def in_groups(shape: Shape) -> Launch:
        return launch_at(shape | {name: shape[name] * shape[divisor] for name, divisor in divisors.items()})

    found = infer_extents(binary, in_groups, dimensions, None, sized, effort)
    ratios = {name: f"{name} / {divisor}" for name, divisor in divisors.items()}
    buffers = {
        name: replace(each, meanings=ratios, values=each.values and substituted_range(each.values, ratios))
        for name, each in found.buffers.items()
    }
    whole = (f"{name} % {divisor} == 0" for name, divisor in divisors.items())
    assumptions = (*whole, *(substitute(each, ratios) for each in found.assumptions))
    return replace(found, buffers=buffers, assumptions=assumptions)


def index_ranges(
    binary: Binary, launch_at: LaunchAt, dimensions: Sequence[str], effort: Effort
) -> dict[str, Range] | None:
    """The values of the buffers that hold indices or lengths. None where contents need more structure than a range."""
    prober = Prober(binary, launch_at, tuple(dimensions), frozenset())
    try:
        limits = effort.index_limits(prober, {})
    except NoFitError:
        return None
    return (
        None
        if prober.offsets
        else {name: Range(low="0", high=high) for name, high in (prober.lengths | limits).items()}
    )


def substituted_range(values: Range, known: Mapping[str, str]) -> Range:
    return values.with_bounds(lambda bound: substitute(bound, known))


def _infer(prober: Prober, known: Shape, sized: Collection[str], effort: Effort) -> Extents:
    limits = effort.index_limits(prober, known)
    result = _fit_with(prober, limits, known)
    if (settled := settle_limits(limits, result, prober)) != limits:
        with suppress(NoFitError):
            result, limits = _fit_with(prober, settled, known), settled
    buffers, highs = {}, prober.lengths | limits
    for name in (name for name in prober.buffers if name not in prober.ignored or name in highs):
        kinds = {"offsets": name in prober.offsets, "trip_counts": name in prober.trip_counts}
        values = Range(low="0", high=highs[name], **kinds) if name in highs else _around_key(prober, name)
        buffers[name] = Extent(result.formulas.get(name), values, prober.is_written(name))
    # The rows of an input may overlap, as windows do, unless its stated extent counts on whole rows.
    assumptions = tuple(result.assumptions([name for name, each in buffers.items() if each.written or name in sized]))
    return Extents(buffers, assumptions, _new_dimensions(prober, limits), pinned=(*result.pinned, *result.cut_short))


def _around_key(prober: Prober, name: str) -> Range | None:
    """Random floats never equal a key. These are the key and its neighbours, which tell `==` from any other test."""
    key, element = prober.keys.get(name), prober.buffers[name].element
    is_alone = sum(prober.buffers[each].element.is_float for each in prober.keys) == 1  # Any other may be data.
    if not (isinstance(key, float) and key and is_alone and element in _EPSILON):
        return None
    return Range(low=repr(key - abs(key) * _EPSILON[element]), high=repr(key + abs(key) * _EPSILON[element]))


def _new_dimensions(prober: Prober, limits: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(limit for limit in limits.values() if limit not in prober.dimensions and not limit.isdigit())


def _fit_with(prober: Prober, limits: Mapping[str, str], known: Shape) -> Fit:
    if limits:
        prober.limit_values(limits)
    names = prober.dimensions + _new_dimensions(prober, limits)
    try:
        return _fit_polynomials(prober, names, {}, known)
    except NoFitError as error:
        failure = error
    try:
        prober.renew_budget()
        return fit_products(prober, names, {})
    except NoFitError as error:
        failure = error if error.buffers else failure
    # A resize's output size makes no input grow, just as a padding does not, and yet is no small setting.
    with suppress(NoFitError):
        if failure.buffers and not known:
            prober.renew_budget()
            return fit_products(prober, names, {}, all_sizes=True)
    prober.renew_budget()
    result = _fit_pinned(prober, names, known, failure)
    # A size that must be a multiple of a pinned value, as channels are of heads, may be all that was in the way.
    divisors = {name: by for name, step in result.steps.items() for by, value in result.pinned.items() if step == value}
    with suppress(NoFitError):
        return fit_products(prober, names, divisors) if divisors else result
    return result


def _fit_pinned(prober: Prober, names: tuple[str, ...], known: Shape, failure: NoFitError) -> Fit:
    """Holds dimensions at the program's own values where nothing else fits: small settings first, and all at last."""
    settings = {name: value for name, value in known.items() if value <= _SMALL_SETTING}
    pinned: Shape = {}
    while pinned != known:
        name = failure.dimension if isinstance(failure, IrregularError) else None
        culprit = {key: value for key, value in known.items() if key == name}
        singly = ({key: settings[key]} for key in reversed(settings))  # a divisor tends to be declared last
        options = (culprit if name in settings else {}, *singly, culprit, known)
        pinned = pinned | next(option for option in options if not option.keys() <= pinned.keys())
        try:
            return _fit_polynomials(prober, names, pinned, known)
        except NoFitError as error:
            failure = error
    raise failure


def _fit_polynomials(prober: Prober, names: tuple[str, ...], pinned: Shape, known: Shape) -> Fit:
    result = relax(prober, fit_formulas(prober, names, pinned, known))
    # The program's own shape runs, so a limit below it only marks where the formulas stop being tight.
    for name, limit in result.limits.items():
        if known.get(name, 0) > limit:
            shape = result.base | known
            if prober.overruns(shape, result.sizes(shape)):
                raise IrregularError(name)
            result.limits[name] = known[name]
    return result
