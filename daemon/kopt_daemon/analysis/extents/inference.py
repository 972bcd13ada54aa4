"""Decides which buffers hold indices and which dimensions must stay as the program has them, then fits the rest."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

from kopt_daemon.analysis.extents.formulas import Fit, Formula, IrregularError, fit_formulas, starting_shape
from kopt_daemon.analysis.extents.prober import NoFitError, Prober
from kopt_daemon.analysis.footprint import ON_CHIP
from kopt_daemon.model.build import Binary
from kopt_daemon.model.launch import Launch
from kopt_daemon.model.plan import Range
from kopt_daemon.model.shape import Shape

_SMALL_SETTING = 16
_PROBED_INDICES = 256
"""The range for indices that no extent depends on: the scan has gone past it without harm."""
_HUGE_INDEX = 30_000


@dataclass(frozen=True)
class Extent:
    formula: Formula | None
    """None for a buffer that the kernel never touches."""
    values: Range | None = None
    read: bool = False
    written: bool = False
    widest: int = 0

    @property
    def elements(self) -> str:
        return self.items(1)

    def items(self, lanes: int) -> str:
        """The extent in items of `lanes` elements each."""
        if self.formula is None:
            return "1"
        terms = self.formula.polynomial
        if any(factor.numerator % lanes for term, factor in terms.items() if term):
            return f"({self.formula} + {lanes - 1}) // {lanes}"
        scaled = {term: factor / lanes if term else Fraction(-(-factor // lanes)) for term, factor in terms.items()}
        return str(Formula({term: factor for term, factor in scaled.items() if factor}, self.formula.units))


@dataclass(frozen=True)
class Extents:
    buffers: dict[str, Extent] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    dimensions: tuple[str, ...] = ()
    """New ones, each for the rows of a table that a buffer of indices points into."""
    reason: str | None = None


def infer_extents(
    binary: Binary,
    launch_at: Callable[[Shape], Launch],
    dimensions: Sequence[str],
    seen: Mapping[str, int] | None = None,
) -> Extents:
    """`launch_at` raises InputError at a shape that it refuses. `seen` holds the values in the user's own program."""
    prober = Prober(binary, launch_at, tuple(dimensions))
    known = {name: value for name, value in (seen or {}).items() if name in dimensions}
    try:
        limits = _index_limits(prober, known)
        result = _fit_with(prober, limits, known)
        if (settled := _settle(limits, result, prober.dimensions)) != limits:
            with suppress(NoFitError):
                result, limits = _fit_with(prober, settled, known), settled
    except NoFitError as error:
        return Extents(reason=str(error))
    buffers = {}
    for name in prober.buffers:
        uses = prober.uses.get(name, [])
        buffers[name] = Extent(
            result.formulas.get(name),
            Range(low="0", high=limits[name]) if name in limits else None,
            any(use.read for use in uses),
            any(use.written for use in uses),
            max((use.widest for use in uses), default=0),
        )
    return Extents(buffers, tuple(result.assumptions), _new_dimensions(prober, limits))


def _new_dimensions(prober: Prober, limits: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(limit for limit in limits.values() if limit not in prober.dimensions and not limit.isdigit())


def _fit_with(prober: Prober, limits: Mapping[str, str], known: Shape) -> Fit:
    """Holds dimensions at the program's own values where nothing else fits: small settings first, and all at last."""
    if limits:
        prober.limit_values(limits)
    names = prober.dimensions + _new_dimensions(prober, limits)
    settings = {name: value for name, value in known.items() if value <= _SMALL_SETTING}
    pinned: Shape = {}
    while True:
        try:
            return _admitting(prober, fit_formulas(prober, names, pinned, known), known)
        except NoFitError as error:
            if pinned == known:
                raise
            name = error.dimension if isinstance(error, IrregularError) else None
            culprit = {key: value for key, value in known.items() if key == name}
            singly = ({key: settings[key]} for key in reversed(settings))  # a divisor tends to be declared last
            options = (culprit if name in settings else {}, *singly, culprit, known)
            pinned = pinned | next(option for option in options if not option.keys() <= pinned.keys())


def _admitting(prober: Prober, result: Fit, known: Shape) -> Fit:
    """The program's own shape runs, so a limit below it only marks where the formulas stop being tight."""
    for name, limit in result.limits.items():
        if known.get(name, 0) > limit:
            shape = result.base | known
            if prober.overruns(shape, result.sizes(shape)):
                raise IrregularError(name)
            result.limits[name] = known[name]
    return result


def _index_limits(prober: Prober, known: Shape) -> dict[str, str]:
    """For each buffer of indices, the dimension that its values must stay below."""
    try:
        base = starting_shape(prober, prober.dimensions, {})
    except NoFitError:
        _refuse_structured_data(prober)
        base = starting_shape(prober, prober.dimensions, known)
    _refuse_structured_data(prober)
    limits = {}
    for name, buffer in prober.buffers.items():
        is_free = buffer.values is None and not buffer.element.is_float and buffer.element.size > 1
        if is_free and any(use.indexes for use in prober.uses.get(name, ())):
            limits[name] = _guarding_dimension(prober, base, name) or f"{name}_limit"
    return limits


def _refuse_structured_data(prober: Prober) -> None:
    for name, uses in prober.uses.items():
        buffer = prober.buffers[name]
        if buffer.values is None and any(use.bounds_loop and not use.atomic for use in uses):
            raise NoFitError(f"the values in `{name}` decide how long a loop runs")
        tables = sorted({table for use in uses for table in use.indexes} - {ON_CHIP})
        if buffer.values is None and buffer.element.is_float and tables:
            raise NoFitError(f"the floating-point values in `{name}` decide where it goes in `{tables[0]}`")


def _guarding_dimension(prober: Prober, base: Shape, buffer: str) -> str | None:
    """The dimension that the kernel keeps indices below, or the length of a row that it goes through anyway."""

    def reach(shape: Shape, limit: int) -> int:
        prober.limit_values({buffer: str(limit)})
        return sum((prober.counts(shape) or {}).values())

    def is_edge(shape: Shape, value: int) -> bool:
        below, at, above = (reach(shape, value + step) for step in (-1, 0, 1))
        return below == at < above or below < at >= max(above, reach(shape, _HUGE_INDEX))

    for name, value in base.items():
        if is_edge(base, value) and is_edge(base | {name: 2 * value}, 2 * value):
            return name
    return None


def _settle(limits: Mapping[str, str], result: Fit, dimensions: Sequence[str]) -> dict[str, str]:
    """Replaces a new dimension by what the fit shows it to be: an array's length, a row's, or an unused parameter."""
    used = {name for formula in result.formulas.values() for term in formula.polynomial for name in term}
    unused = [name for name in dimensions if name not in used and name not in result.pinned]
    meanings = {
        **{limit: str(_PROBED_INDICES) for limit in limits.values() if limit not in used},
        **(
            dict.fromkeys(limits.values(), unused[0])
            if len(unused) == len(limits) == 1 and used.issuperset(limits.values())
            else {}
        ),
        **{width: stride for stride, width in result.strides if stride in dimensions},
        **{name: str(limit) for name, limit in result.limits.items()},
    }
    return {buffer: limit if limit in dimensions else meanings.get(limit, limit) for buffer, limit in limits.items()}
