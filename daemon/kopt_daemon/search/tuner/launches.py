"""Joins what was learned of a launch by evaluating it with what its text says, for every launch of a kernel."""

import re
from dataclasses import dataclass, replace
from functools import partial

from tree_sitter import Node

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.lexicon import only_code
from kopt_daemon.core.shape import Shape
from kopt_daemon.search.tuner.body import bare, children, mentions
from kopt_daemon.search.tuner.constants import current_value
from kopt_daemon.search.tuner.layout import GridAxis, GridLayout, learn_layout, read_indexing
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.edits.launch_names import AXES, LaunchNames
from kopt_daemon.source.edits.rewrite import write_launches
from kopt_daemon.source.launches.sites import every_launch_site
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.text.brackets import split_list, strip_casts, variables_in, wrapped
from kopt_daemon.source.text.syntax import descendants, parse_code
from kopt_daemon.workload.binding import geometry_of

_NAME = re.compile(r"(?<![\w.>])[A-Za-z_]\w*(?:\.[xyz]\b)?")
_DIVIDES_UP = re.compile(r"ceil|cdiv|div_?up|div_?round_?up|updiv", re.IGNORECASE)
_PREFIX = "int v = "


@dataclass(frozen=True)
class Quotient:
    """A grid's size of the form `(items + tile - 1) / tile`, in any of its usual spellings, or `items / tile`."""

    items: str
    tile: str
    rounds_up: bool
    is_positive: bool = False
    """Whether it is `(items - 1) / tile + 1`, which launches a block even for no items."""


class LaunchTerms:
    def __init__(self, names: LaunchNames, grid: str, block: str, shared: str | None, threads: tuple[int, ...]) -> None:
        """`threads` is the block as the plan has it, which stands in for a size that only a caller knows."""
        self.names, self.shared, self.grid_text, self.block_text = names, shared, grid, block
        self.grid, self.block = names.sizes(grid), names.sizes(block)
        values = [None if names.choices(size) else names.value(size) for size in self.block]
        self.is_given = tuple(value != planned for value, planned in zip(values, threads, strict=True))
        """For each axis, whether the block's size is anything but the planned constant."""
        self.threads = tuple(value or planned for value, planned in zip(values, threads, strict=True))
        self._aliases = [self._aliases_of(axis) for axis in range(len(AXES))]
        self.quotients = tuple(self._quotient(size) for size in self.grid)

    def follows(self, text: str, axis: int) -> bool:
        """Whether the text depends on a name that stands for the block's size along the axis."""
        return self.resized(text, axis, "?") != text

    def resized(self, text: str, axis: int, size: str) -> str:
        """The text with `size` for each name of the block's size along the axis, also inside the variables it reads."""

        def replaced(match: re.Match[str]) -> str:
            if match[0] in self._aliases[axis]:
                return wrapped(size)
            value = self.names.definition(match[0])
            inner = value and self.resized(value, axis, size)
            return wrapped(inner) if inner and inner != value else match[0]

        return bare(_NAME.sub(replaced, text)) if _NAME.sub(replaced, text) != text else text

    def shares_name(self, axis: int, other: int) -> bool:
        return not self._aliases[axis].isdisjoint(self._aliases[other])

    def value(self, text: str) -> int | None:
        for axis, threads in enumerate(self.threads):
            text = self.resized(text, axis, str(threads))
        return self.names.value(text)

    def _aliases_of(self, axis: int) -> set[str]:
        aliases = {f"{self.block_text}.{AXES[axis]}"} if self.names.is_dim3(self.block_text) else set()
        size: str | None = self.block[axis]
        while (
            size and _NAME.fullmatch(size := strip_casts(size)[0]) and (size not in aliases or size == self.block[axis])
        ):
            aliases.add(size)
            size = self.names.definition(size)
        return aliases

    def _quotient(self, size: str) -> Quotient | None:
        text = strip_casts(size)[0]
        if value := self.names.definition(text):
            return self._quotient(value)
        parsed = _Parsed(text)
        node = parsed.root
        if node is None:
            return None
        if node.type == "call_expression":
            return self._called(parsed, node)
        if (parts := parsed.operands(node, "+")) and "1" in map(parsed.of, parts):
            division = parsed.operands(parts[parsed.of(parts[0]) == "1"], "/")
            less_one = division and parsed.operands(division[0], "-")
            if division and less_one and parsed.of(less_one[1]) == "1":
                return Quotient(parsed.of(less_one[0]), parsed.of(division[1]), True, is_positive=True)
            if division and (self.value(parsed.of(division[1])) or 0) > 1:  # `n / 256 + 1` covers one item more.
                return Quotient(f"{wrapped(parsed.of(division[0]))} + 1", parsed.of(division[1]), True)
        if (division := parsed.operands(node, "/")) is None:
            return None
        whole, tile = parsed.of(division[0]), parsed.of(division[1])
        left, count = division[0], self.value(tile)
        while parts := parsed.operands(left, "+", "-"):
            left = parts[0]
            rest = parsed.text[left.end_byte : _unwrapped(division[0]).end_byte]
            if count and self.value(f"0{rest}") == count - 1:
                return Quotient(parsed.of(left), tile, True)
            if count and self.value(f"0{rest}") == count:
                return Quotient(f"{parsed.of(left)} + 1", tile, True)
        return Quotient(whole, tile, False) if left == division[0] and count else None

    def _called(self, parsed: "_Parsed", call: Node) -> Quotient | None:
        function, listed = children(call)
        name, arguments = parsed.of(function).removeprefix("std::"), children(listed)
        if name in ("ceil", "ceilf") and arguments and (division := parsed.operands(arguments[0], "/")):
            items, tile = (re.sub(r"^(\d+)\.0*f?$", r"\1", strip_casts(parsed.of(each))[0]) for each in division)
            is_real = re.search(r"\b(float|double)\b|\d\.", parsed.of(arguments[0]))
            return (
                Quotient(items, tile, bool(is_real))
                if not re.search(r"\b(float|double)\b|\d\.", items + tile)
                else None
            )
        if len(arguments) == 2 and _DIVIDES_UP.search(name):
            return Quotient(parsed.of(arguments[0]), parsed.of(arguments[1]), True)
        return None


class _Parsed:
    def __init__(self, expression: str) -> None:
        self.text = f"{_PREFIX}{expression};"
        tree = parse_code(self.text)
        declarator = None if tree.has_error else next(descendants(tree, "init_declarator"), None)
        self.root = declarator and declarator.child_by_field_name("value")

    def of(self, node: Node) -> str:
        return bare(self.text[node.start_byte : node.end_byte])

    def operands(self, node: Node, *operators: str) -> list[Node] | None:
        node = _unwrapped(node)
        operator = node.child_by_field_name("operator")
        return children(node) if node.type == "binary_expression" and operator and operator.type in operators else None


def _unwrapped(node: Node) -> Node:
    return _unwrapped(children(node)[0]) if node.type == "parenthesized_expression" else node


@dataclass(frozen=True)
class TunableLaunches:
    layout: GridLayout
    terms: tuple[LaunchTerms, ...]
    """One for each launch site, or the annotation's alone."""
    is_annotated: bool


def read_launches(prepared: CompiledKernel, shape: Shape, kernel_text: str) -> TunableLaunches | None:
    """None where the launch may not change, is not understood, or divides the work in more than one way."""
    build, source, kernel = prepared.builds[0], prepared.source, prepared.kernel
    sites = every_launch_site(source, kernel)
    layout = None if build.plan.fixed_geometry else learn_layout(partial(geometry_of, build), shape, kernel_text)
    if layout is None or not sites:
        return None
    if noted := read_annotations(source, kernel).launch:
        grid, block, *rest = split_list(noted.text)
        names = LaunchNames(sites[0], kernel)
        names.locals, names.parameters = {}, {}  # An annotation is in the kernel's own names.
        terms = [LaunchTerms(names, grid, block, rest[0] if rest else None, layout.block)]
    else:
        terms = [
            LaunchTerms(
                LaunchNames(site, kernel),
                site.grid.text,
                site.block.text,
                site.shared and site.shared.text,
                layout.block,
            )
            for site in sites
        ]
    axes = [_with_written_extent(axis, terms, layout.block, kernel_text) for axis in layout.axes]
    are_alike = len(prepared.builds) == 1 or len({each.names.expanded(" ".join(each.grid)) for each in terms}) == 1
    if not are_alike and not all(_divides_alike(axis, each, layout.block) for axis in axes for each in terms):
        return None
    is_given = any(each.is_given[axis.origin] and not axis.threads_name for axis in axes for each in terms)
    stated = (_with_statement(axis, axes, terms, prepared) for axis in axes)
    return TunableLaunches(GridLayout(tuple(stated), is_given), tuple(terms), noted is not None)


def _with_written_extent(
    axis: GridAxis, terms: list[LaunchTerms], block: tuple[int, ...], kernel_text: str
) -> GridAxis:
    """No shape moves `(kRows + 7) / 8`, and `(n / 2 + 7) / 8` is not 16 items a block, so the text decides."""
    quotient = terms[0].quotients[axis.origin]
    tile = quotient and terms[0].value(quotient.tile)
    if not quotient or not tile or not all(each.quotients[axis.origin] for each in terms):
        return axis
    if axis.extent and axis.tile == tile:
        return axis
    return read_indexing(GridAxis(axis.threads, (quotient.items,), tile, origin=axis.origin), block, kernel_text)


def _divides_alike(axis: GridAxis, terms: LaunchTerms, block: tuple[int, ...]) -> bool:
    if not axis.extent:
        return True
    quotient = terms.quotients[axis.origin]
    if quotient is None:
        return axis.tile == 1 and axis.follows is None
    tile = axis.tile if axis.follows is None else axis.tile * terms.threads[axis.follows] // block[axis.follows]
    return terms.value(quotient.tile) == tile or quotient.tile == axis.tile_name


def _with_statement(
    axis: GridAxis, axes: list[GridAxis], terms: list[LaunchTerms], prepared: CompiledKernel
) -> GridAxis:
    sizes = {bare(each.names.expanded(each.block[axis.origin])) for each in terms}
    if len(sizes) > 1 or any(each.is_given[axis.origin] for each in terms):
        return axis
    size, kernel = sizes.pop(), prepared.kernel
    unit = recent_unit(prepared.source, kernel.project)
    above = (each for each in symbols_of(unit).pieces if each.file is not unit.main or each.end <= kernel.span.start)
    if not set(variables_in(size)) <= {name for each in above for name in each.names}:
        return axis
    written = {each.block[axis.origin] for each in terms}
    name = size if size.isidentifier() or len(written) > 1 else written.pop()
    is_private = name.isidentifier() and _is_private(name, axes, terms, prepared)
    return replace(axis, stated=size, private=name if is_private else None)


def _is_private(name: str, axes: list[GridAxis], terms: list[LaunchTerms], prepared: CompiledKernel) -> bool:
    """Whether the constant gives nothing but the block's size, and the tiles that follow it."""
    source, kernel = prepared.source, prepared.kernel
    if not source.path.endswith(".cu") or not (current_value(source, kernel, name) or "").isdecimal():
        return False
    for each in terms:
        extents = [quotient.items for quotient in each.quotients if quotient]
        unrelated = [each.grid[axis.origin] for axis in axes if axis.follows is None]
        derived = [size for size in each.block if name not in (size, bare(each.names.expanded(size)))]
        if name in each.names.reads(*extents, *unrelated, *derived):
            return False
    without = write_launches(source, kernel, [["1", "1", "0"]] * len(every_launch_site(source, kernel)))
    if without is None:
        return False
    # That takes a launcher's own constant away, and leaves the definition of a file's.
    files = (without, *without.others)
    return sum(mentions(only_code(re.sub(r"//+\s*kopt:", "", file.text)), name) for file in files) == (
        name not in terms[0].names.locals
    )
