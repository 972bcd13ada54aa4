"""How a launch's grid follows the kernel's dimensions, learned by evaluating the launch at several shapes."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.launch import Geometry
from kopt_daemon.model.shape import Shape

AXES = "xyz"
WARP = 32
_MOST_BLOCKS_IN_Y = 65535
_LONGEST_TESTED_DIMENSION = 70001

_Probe = tuple[Shape, Geometry]
_Evaluator = Callable[[str], float | None]
"""Gives the value of an expression over the file's constants."""


@dataclass(frozen=True)
class Axis:
    threads: int
    extent: tuple[str, ...] = ()
    """The dimensions whose product the grid covers along this axis."""
    tile: int = 1
    """Items that one block covers."""
    blocks: int = 1
    """The grid's size where no dimension decides it."""
    follows: int | None = None
    """The axis of the block whose size the tile is proportional to."""
    threads_name: str | None = None
    """The constant by which the kernel knows `threads`; the block may not change without it."""
    tile_name: str | None = None
    repeats: str | None = None
    """A constant that multiplies the tile."""
    covers: tuple[str, int] | None = None
    """The name and value of a constant that stands for the extent. A grid must go on following it."""

    def grid_text(self) -> str:
        if self.covers and not self.extent and self.blocks == -(-self.covers[1] // self.threads):
            return f"({self.covers[0]} + {self.threads - 1}) / {self.threads}"
        if not self.extent:
            return str(self.blocks)
        extent = self.extent[0] if len(self.extent) == 1 else f"(size_t){' * '.join(self.extent)}"
        if self.repeats:
            tile = f"{self.tile_name or self.tile} * {self.repeats}"
            return f"({extent} + {tile} - 1) / ({tile})"
        if self.tile_name:
            return f"({extent} + {self.tile_name} - 1) / {self.tile_name}"
        return extent if self.tile == 1 else f"({extent} + {self.tile - 1}) / {self.tile}"


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    shared_bytes: int = 0

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(axis.threads for axis in self.axes)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def rank(self) -> int:
        """How many axes the launch uses."""
        used = [index for index, axis in enumerate(self.axes) if axis.extent or axis.threads * axis.blocks > 1]
        return max(used, default=0) + 1

    def with_axis(self, index: int, axis: Axis) -> "Layout":
        return replace(self, axes=(*self.axes[:index], axis, *self.axes[index + 1 :]))

    def with_block(self, block: Sequence[int]) -> "Layout | None":
        """The same work under another block, or None if a tile would not be whole or the grid would not fit."""
        axes = []
        for index, (axis, threads) in enumerate(zip(self.axes, block, strict=True)):
            tile, blocks, rest = axis.tile, axis.blocks, 0
            if axis.follows is not None and axis.extent:
                tile, rest = divmod(tile * block[axis.follows], self.block[axis.follows])
            elif axis.covers and axis.follows == index:
                blocks = -(-axis.covers[1] // threads)
            elif axis.follows is not None:
                blocks, rest = divmod(blocks * self.block[axis.follows], block[axis.follows])
            too_tall = index > 0 and tile < axis.tile and tile * _MOST_BLOCKS_IN_Y < _LONGEST_TESTED_DIMENSION
            if rest or too_tall or (axis.threads_name and threads != axis.threads):
                return None
            axes.append(replace(axis, threads=threads, tile=tile, blocks=blocks))
        return Layout(tuple(axes), self.shared_bytes * math.prod(block) // self.threads)

    def in_terms_of(self, sizes: Sequence[str]) -> "Layout":
        """Names each tile after the block's size that it follows, so that a later edit of one cannot miss the other."""
        axes = list(self.axes)
        for index, axis in enumerate(axes):
            if axis.follows is not None and axis.follows < len(sizes) and axis.extent and not axis.tile_name:
                size = sizes[axis.follows]
                share, rest = divmod(self.block[axis.follows], axis.tile)
                if not rest:
                    axes[index] = replace(axis, tile_name=size if share == 1 else f"({size} / {share})")
        return replace(self, axes=tuple(axes))

    def grid_text(self) -> str:
        return _dim3([axis.grid_text() for axis in self.axes])

    def block_text(self) -> str:
        return _dim3([axis.threads_name or str(axis.threads) for axis in self.axes])


def _dim3(sizes: list[str]) -> str:
    while len(sizes) > 1 and sizes[-1] == "1":
        sizes.pop()
    return sizes[0] if len(sizes) == 1 else f"dim3({', '.join(sizes)})"


def learn_layout(
    geometry_at: Callable[[Shape], Geometry], shape: Shape, kernel_text: str, value_of: _Evaluator = lambda _: None
) -> Layout | None:
    """None where the block varies with the shape, or the grid is not a rounded-up quotient of dimensions."""
    base = _probe(geometry_at, [shape])
    varied = {
        name: _probe(geometry_at, [{**shape, name: other} for other in (4099, 6144, value // 2 + 1, value * 2)])
        for name, value in shape.items()
    }
    probes = [*base, *(probe for group in varied.values() for probe in group)]
    if not base or any(geometry.block != base[0][1].block for _, geometry in probes):
        return None
    first = base[0][1]
    axes = []
    for index in range(len(AXES)):
        extent = tuple(name for name in shape if any(g.grid[index] != first.grid[index] for _, g in varied[name]))
        tile = _tile(index, extent, probes) if extent else 1
        if tile is None:
            return None
        axis = Axis(first.block[index], extent, tile, blocks=1 if extent else first.grid[index])
        axis = _read_indexing(axis, index, first.block, kernel_text)
        axes.append(axis if extent else replace(axis, covers=_covered(axis, index, kernel_text, value_of)))
    steady = all(geometry.shared_bytes == first.shared_bytes for _, geometry in probes)
    per_thread = steady and first.shared_bytes % math.prod(first.block) == 0
    return Layout(tuple(axes), first.shared_bytes if per_thread else 0)


def _probe(geometry_at: Callable[[Shape], Geometry], shapes: list[Shape]) -> list[_Probe]:
    probes = []
    for shape in shapes:
        try:
            probes.append((shape, geometry_at(shape)))
        except InputError:
            continue  # The shape breaks an assumption or overflows; the others are enough.
    return probes


def _tile(index: int, extent: tuple[str, ...], probes: list[_Probe]) -> int | None:
    samples = [(math.prod(shape[name] for name in extent), geometry.grid[index]) for shape, geometry in probes]
    items, blocks = max(samples)
    if blocks < 2:
        return None
    tiles = range(-(-items // blocks), (items - 1) // (blocks - 1) + 1)
    fitting = [tile for tile in tiles if all(-(-count // tile) == grid for count, grid in samples)]
    # Several fit when the probes are few; real tiles are the round ones.
    return max(fitting, key=lambda tile: tile & -tile, default=None)


def _covered(axis: Axis, index: int, kernel_text: str, value_of: _Evaluator) -> tuple[str, int] | None:
    """The constant that the kernel keeps this axis's index below, if the grid just covers it."""
    position = re.search(rf"(\w+)\s*=[^;,=]*blockIdx\.{AXES[index]}", kernel_text)
    for name in re.findall(rf"\b{position[1]}\s*(?:<|>=)\s*([A-Za-z_]\w*)", kernel_text) if position else ():
        value = value_of(name)
        is_whole = isinstance(value, int) and value_of(f"{name} + 1") == value + 1  # Unlike `#define N 1 << 20`.
        if value and is_whole and axis.follows == index and -(-value // axis.threads) == axis.blocks:
            return name, int(value)
    return None


def _read_indexing(axis: Axis, index: int, block: Sequence[int], kernel_text: str) -> Axis:
    """Adds what the kernel multiplies its block index by: the block's own size, or a constant equal to it."""
    name = AXES[index]
    cast = r"(?:\(\s*[\w ]+\s*\)|static_cast<[\w :]+>)?[\s(]*"
    after = re.search(rf"blockIdx\.{name}[\s)]*\*\s*{cast}([\w.]+)", kernel_text)
    before = re.search(rf"([\w.]+)[\s)]*\*\s*{cast}blockIdx\.{name}", kernel_text)
    factor = match[1] if (match := after or before) else ""
    if factor in ("blockDim.x", "blockDim.y", "blockDim.z"):
        return replace(axis, follows=AXES.index(factor[-1]))
    if re.fullmatch(r"\w+", factor) and axis.tile == block[index] > 1:
        if re.search(rf"\b{factor}\s*=[^;]*blockDim\.{name}", kernel_text):
            return replace(axis, follows=index)
        return replace(axis, threads_name=factor, tile_name=factor)
    return axis
