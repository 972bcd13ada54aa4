"""How a launch's grid follows the kernel's dimensions, learned by evaluating the launch at several shapes."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.shape import Shape
from kopt_daemon.source.edits.launch_names import AXES

_Probe = tuple[Shape, LaunchConfig]


@dataclass(frozen=True)
class GridAxis:
    threads: int
    extent: tuple[str, ...] = ()
    """What the grid covers along this axis: a product of dimensions, or the launch's own constant expression."""
    tile: int = 1
    """Items that one block covers, before `repeats`."""
    blocks: int = 1
    """The grid's size where it covers no extent."""
    varies: bool = False
    """Whether `blocks` holds at one shape only. A block may then be split, but not merged with its neighbours."""
    follows: int | None = None
    """The axis of the block whose size the tile is proportional to."""
    threads_name: str | None = None
    """The constant by which the kernel knows `threads`; the block may not change without it."""
    tile_name: str | None = None
    repeats: tuple[str, int] | None = None
    """The name and value of a constant that multiplies the tile."""
    origin: int = 0
    """The axis of the launch as written that this one came from."""
    stated: str | None = None
    """`threads` as the kernel's file can write it and stay true to the launch; None where it cannot."""
    private: str | None = None
    """The constant that gives `threads` to this launch alone, and so takes a new size."""

    @property
    def span(self) -> int:
        """Items that one block covers."""
        return self.tile * (self.repeats[1] if self.repeats else 1)


@dataclass(frozen=True)
class GridLayout:
    axes: tuple[GridAxis, ...]
    is_given: bool = False
    """Whether callers choose the block, or the launches differ in it. Then it must stay, and may have any size."""

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(axis.threads for axis in self.axes)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    def with_axis(self, index: int, axis: GridAxis) -> "GridLayout":
        return replace(self, axes=(*self.axes[:index], axis, *self.axes[index + 1 :]))

    def with_block(self, block: Sequence[int]) -> "GridLayout | None":
        """The same work under another block, or None if a tile would not be whole."""
        axes = []
        for axis, threads in zip(self.axes, block, strict=True):
            tile, blocks, rest = axis.tile, axis.blocks, 0
            if axis.follows is not None and axis.extent:
                tile, rest = divmod(tile * block[axis.follows], self.block[axis.follows])
            elif axis.follows is not None:
                blocks, rest = divmod(blocks * self.block[axis.follows], block[axis.follows])
                rest = rest or (axis.varies and self.block[axis.follows] % block[axis.follows])
            if rest or (axis.threads_name and threads != axis.threads):
                return None
            alike = {size for other, size in zip(self.axes, block, strict=True) if other.private == axis.private}
            private = axis.private if len(alike) == 1 else None
            is_kept = private and axis.stated == private if axis.private else threads == axis.threads
            stated = axis.stated if is_kept else str(threads)
            axes.append(replace(axis, threads=threads, tile=tile, blocks=blocks, stated=stated, private=private))
        return replace(self, axes=tuple(axes))


def learn_layout(geometry_at: Callable[[Shape], LaunchConfig], shape: Shape, kernel_text: str) -> GridLayout | None:
    """None where the block varies with the shape. An axis that is no rounded-up quotient of dimensions gets no extent,
    and is left to the launch's own expression."""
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
        extent = extent if tile else ()
        blocks = 1 if extent else first.grid[index]
        axis = GridAxis(first.block[index], extent, tile or 1, blocks, varies=tile is None, origin=index)
        axes.append(read_indexing(axis, first.block, kernel_text))
    return GridLayout(tuple(axes))


def _probe(geometry_at: Callable[[Shape], LaunchConfig], shapes: list[Shape]) -> list[_Probe]:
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


def read_indexing(axis: GridAxis, block: Sequence[int], kernel_text: str) -> GridAxis:
    """Adds what the kernel multiplies its block index by: the block's own size, or a constant equal to it."""
    index = axis.origin
    name = AXES[index]
    cast = r"(?:\([\w: ]+\))?\(*"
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
