"""Runs chosen blocks of a launch for their addresses. Buffers hold no data: loads give plausible values."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from kopt_daemon.core.build import Binary
from kopt_daemon.core.element import Element
from kopt_daemon.core.hardware import WARP
from kopt_daemon.core.launch import Allocation, Argument, Dim3, Launch, LaunchConfig, Pointer, Struct, TensorMap
from kopt_daemon.ptx.machine import LOCAL, PARAMETERS, SHARED, Machine, Storage, base_of, region_of, round_up
from kopt_daemon.ptx.sites import AccessSite
from kopt_daemon.ptx.sliced import SlicedKernel
from kopt_daemon.ptx.steps import reader
from kopt_daemon.ptx.values import I32, TYPES, Lanes, Type

Fill: TypeAlias = Literal["usual", "low", "high"] | int | float
"""What buffers are taken to hold. Usually masks are true, bytes are at their largest and indices are valid."""

_FLOATS: dict[Fill, float] = {"usual": 0.5, "low": -60_000.0, "high": 60_000.0}


def _bytes_of(element: Element, value: float) -> bytes:
    if not element.is_float:
        return (int(value) % (1 << 8 * element.size)).to_bytes(element.size, "little")
    with np.errstate(over="ignore"):
        if element is Element.BF16:
            return np.float32(value).tobytes()[2:]
        return np.array(value, TYPES[element.value]).tobytes()


def _plausible(buffer: Allocation, fill: Fill) -> float:
    element = buffer.element
    if not isinstance(fill, str):
        is_valid = not buffer.values or buffer.values[0] <= fill < buffer.values[1]
        return fill if is_valid else _plausible(buffer, "usual")
    if buffer.values:
        low, high = buffer.values
        return low if fill == "low" else high - (high - low) / 1024 if element.is_float else high - 1
    if element.is_float:
        return _FLOATS[fill]
    if fill == "low" or element is Element.BOOL:
        return fill != "low"
    largest: int = 2 ** min(element.size * 8 - (element.value[0] == "i"), 30) - 1
    return largest if fill == "high" or element.size == 1 else 1


@lru_cache(maxsize=16)
def _thread_registers(block: Dim3, block_count: int) -> dict[str, Lanes]:
    """`%thread` and `%block` number the lanes; each block is padded to whole warps."""
    padded = round_up(math.prod(block), WARP)
    thread = np.tile(np.arange(padded, dtype=np.int32), block_count)
    lane = thread % WARP
    bit = np.uint32(1) << np.uint32(lane)
    indices = (thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1]))
    return {
        **{f"%tid.{axis}": index for axis, index, size in zip("xyz", indices, block, strict=True) if size > 1},
        **{f"%ntid.{axis}": np.int32(size) for axis, size in zip("xyz", block, strict=True)},
        "%thread": thread,
        "%block": np.repeat(np.arange(block_count), padded),
        "%laneid": lane,
        "%warpid": thread // WARP,
        "%lanemask_eq": bit,
        "%lanemask_lt": bit - 1,
        "%lanemask_le": bit | bit - 1,
        "%lanemask_gt": ~(bit | bit - 1),
        "%lanemask_ge": ~(bit - 1),
        "WARP_SZ": np.int32(WARP),
    }


def _special_registers(geometry: LaunchConfig, blocks: Sequence[Dim3]) -> dict[str, Lanes]:
    registers = dict(_thread_registers(geometry.block, len(blocks)))
    for axis, size, indices in zip("xyz", geometry.grid, zip(*blocks, strict=True), strict=True):
        registers[f"%nctaid.{axis}"] = np.int64(size)
        varies = len(set(indices)) > 1
        registers[f"%ctaid.{axis}"] = np.array(indices)[registers["%block"]] if varies else np.int64(indices[0])
    registers["%dynamic_smem_size"] = np.int64(geometry.shared_bytes)
    return registers


def blocks_at(grid: Dim3, ranks: Iterable[int]) -> list[Dim3]:
    """The `blockIdx` of each linear block number."""
    x, y, _ = grid
    return [(rank % x, rank // x % y, rank // (x * y)) for rank in ranks]


class Tracer(Machine):
    """Subclasses record the accesses."""

    def __init__(
        self, kernel: SlicedKernel, binary: Binary, launch: Launch, blocks: Sequence[Dim3], fill: Fill
    ) -> None:
        self.kernel, self.fill, layout = kernel, fill, kernel.layout
        variables = {variable.name: region for region, variable in layout.variables.items()}
        self.buffers = {
            variables.get(binary.symbols.get(buffer.symbol or "", ""), layout.first_buffer + place): buffer
            for place, buffer in enumerate(launch.buffers)
        }
        self.sizes = layout.sizes | {SHARED: layout.sizes[SHARED] + launch.geometry.shared_bytes}
        self.stopped: set[int] = set()
        self._counts: dict[AccessSite, int] = {}
        registers = _special_registers(launch.geometry, blocks)
        super().__init__(registers, {}, len(registers["%thread"]))
        self._allocate(launch)
        if math.prod(launch.geometry.block) % WARP:
            self.active = registers["%thread"] < math.prod(launch.geometry.block)

    def _allocate(self, launch: Launch) -> None:
        layout, contents = self.kernel.layout, bytearray(self.sizes[PARAMETERS])
        for parameter, argument in zip(self.kernel.graph.kernel.parameters, launch.arguments, strict=False):
            self._place(contents, layout.addresses[parameter.name] - base_of(PARAMETERS), argument)
        self.storage[PARAMETERS] = Storage(len(contents), bytes(contents))
        for region, variable in layout.variables.items():
            if region not in self.buffers:
                self.storage[region] = Storage(len(variable.contents) + 1, variable.contents)
        if self.kernel.stores_matter:
            self.storage[SHARED] = Storage(self.sizes[SHARED], owners=self.registers["%block"])
            self.storage[LOCAL] = Storage(self.sizes[LOCAL], owners=np.arange(self.lane_count))

    def _place(self, contents: bytearray, offset: int, argument: Argument) -> None:
        if isinstance(argument, Struct):
            for start, member in argument.fields:
                self._place(contents, offset + start, member)
            return
        if isinstance(argument, TensorMap):  # No instruction that is traced reads one.
            return
        if isinstance(argument, Pointer):
            region = next((region for region, buffer in self.buffers.items() if buffer.name == argument.buffer), 0)
            lead = self.buffers[region].lead * self.buffers[region].element.size if region else 0
            data = _bytes_of(Element.U64, base_of(region) + lead + argument.offset)
        else:
            data = _bytes_of(argument.element, argument.value)
        contents[offset : offset + len(data)] = data

    def guess(self, site: AccessSite, region: int, kind: Type, offset: Lanes) -> Lanes:
        if site.kind == "atomic" and kind.kind != "f":  # counts up from zero, so that work queues run dry
            taken = np.ones(self.lane_count, np.bool_) if self.active is None else self.active
            ends = self._counts.get(site, 0) + np.cumsum(taken)
            self._counts[site] = int(ends[-1])
            return kind.type(ends - 1)
        buffer = self.buffers.get(region)
        if buffer and buffer.offsets and buffer.values:
            (low, high), segments = map(int, buffer.values), max(buffer.count - 1, 1)
            return kind.type(low + np.clip(offset // buffer.element.size, 0, segments) * (high - low) // segments)
        item = _bytes_of(buffer.element, _plausible(buffer, self.fill)) if buffer else b"\0"
        return np.frombuffer(item * 8, kind, 1)[0]

    def stop(self, index: int) -> None:
        self.stopped.add(index)


_Span = tuple[int, int, int, int]
"""A region, the lowest and highest offset in it, and the bits in which the offsets differ."""


@dataclass
class Touch:
    low: int
    high: int
    misaligned: bool = False


def _spans(addresses: Lanes, is_shared: bool) -> list[_Span]:
    if addresses.ndim == 0:
        low = high = int(addresses)
        differing = 0
    elif addresses.size == 0:
        return []
    else:
        low, high = int(np.minimum.reduce(addresses)), int(np.maximum.reduce(addresses))
        differing = int(np.bitwise_or.reduce(addresses ^ addresses[0]))
    if is_shared:
        return [(SHARED, low, high, differing)]
    region = region_of(low)
    if region == region_of(high):
        return [(region, low - base_of(region), high - base_of(region), differing)]
    # Threads chose different buffers: the lowest and the highest stand for them all.
    boundaries = (base_of(2 * region + 1) // 2, base_of(2 * region_of(high) - 1) // 2)
    return _spans(addresses[addresses < boundaries[0]], False) + _spans(addresses[addresses >= boundaries[1]], False)


class BoundsTracer(Tracer):
    """Keeps the lowest and highest byte that each access reaches in each region."""

    def __init__(
        self, kernel: SlicedKernel, binary: Binary, launch: Launch, blocks: Sequence[Dim3], fill: Fill
    ) -> None:
        super().__init__(kernel, binary, launch, blocks, fill)
        self.touches: dict[tuple[AccessSite, int], Touch] = {}
        self._recent: dict[str, tuple[Lanes, Lanes, list[_Span]]] = {}

    def buffer_touches(self) -> Iterator[tuple[AccessSite, Allocation, Touch]]:
        return ((site, self.buffers[at], touch) for (site, at), touch in self.touches.items() if at in self.buffers)

    def observe(self, site: AccessSite, base: Lanes) -> None:
        active, extra = self.active, 0
        if site.length:
            copies = reader(site.length, I32, self.kernel.layout)(self)
            copies = copies == 0 if site.length.startswith("%p") else copies != 0
            active = np.broadcast_to(copies if active is None else copies & active, self.lane_count)
            base = np.broadcast_to(base, self.lane_count)
        if site.bulk:
            extra = self.first_active(reader(site.bulk, I32, self.kernel.layout)(self)) - site.width
        if site.stride:
            stride = self.first_active(reader(site.stride, I32, self.kernel.layout)(self))
            extra = (site.rows - 1) * stride * site.element_size
        # Unrolled loops make many accesses from one register, whose bounds are worth finding only once.
        recent = self._recent.get(site.base)
        if recent is None or recent[0] is not base or recent[1] is not active:
            addresses = base if active is None or base.ndim == 0 else base[active]
            recent = self._recent[site.base] = (base, active, _spans(addresses, site.space == "shared"))
        for region, low, high, differing in recent[2]:
            low, high = low + site.offset, high + site.offset + site.width + extra
            touch = self.touches.get((site, region)) or self.touches.setdefault((site, region), Touch(low, high))
            touch.low, touch.high = min(touch.low, low), max(touch.high, high)
            touch.misaligned |= (low | differing) & min(site.width, 16) - 1 != 0
