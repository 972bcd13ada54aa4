"""The device memory that a case runs in, and the calls to kopt's own kernels that fill and compare it."""

import itertools
import struct
import zlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import WORKSPACE_ALIGNMENT, Allocation, KernelStep, LaunchConfig, Pointer, Steps
from kopt_daemon.devices.backend import Backend, KernelFaultError, LoadedModule, Region
from kopt_daemon.devices.buffer_contents import Contents, Overlay, Piece, Required, is_given, piece_of
from kopt_daemon.devices.support_kernels import CONTENTS_CODES, ELEMENT_CODES, PATTERN_CODES, REQUIRED_CODES
from kopt_daemon.devices.values import pack_argument
from kopt_daemon.gate.tolerance import FORMATS, JUMP, Allowance, Format, Spread
from kopt_daemon.targets.cuda.runner.messages import Case


def _pieces(case: Case) -> dict[str, Piece]:
    buffers = case.launch.buffers
    return {each.name: piece_of(each) for each in buffers if is_given(each, case.timed)}


class GivenContents:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._regions: dict[Piece, Region] = {}

    def address(self, case: Case, buffer: Allocation) -> int:
        """Zero for a buffer whose contents are generated."""
        return self._regions[_pieces(case)[buffer.name]].address if is_given(buffer, case.timed) else 0

    def lacking(self, case: Case) -> list[Piece]:
        return sorted(set(_pieces(case).values()) - self._regions.keys())

    def hold(self, piece: Piece, data: bytes) -> None:
        self._regions[piece] = region = self._backend.allocate(len(data))
        self._backend.write(region.address, data)

    def keep_only(self, cases: Iterable[Case]) -> None:
        for piece in self._regions.keys() - {piece for case in cases for piece in _pieces(case).values()}:
            self._regions.pop(piece).close()


_TALLY = struct.Struct("<6Q4d1024s")
_OVERLAY = struct.Struct("<q6Q")
_MAX_TALLIES = 512
pack_word = struct.Struct("<Q").pack
pack_real = struct.Struct("<d").pack


@dataclass(frozen=True)
class BufferView:
    """A buffer on the device, with the bytes of guard band on each side."""

    address: int
    element: Element
    count: int
    before: int = 0
    after: int = 0

    @property
    def size(self) -> int:
        return self.count * self.element.size

    def packed(self) -> bytes:
        return struct.pack("<Qq", self.address, ELEMENT_CODES[self.element])

    def with_bands(self) -> list[bytes]:
        return [self.packed(), pack_word(self.count), pack_word(self.before), pack_word(self.after)]


class FillSpec(NamedTuple):
    element: Element
    contents: Contents
    seed: int
    values: tuple[float, float] | None
    given: int = 0
    """The address of contents to copy, if they are not generated."""
    segments: int = 0
    integer_lanes: tuple[bool, ...] = ()
    planted: tuple[int, int] = (0, 0)
    """The address of a table of 64-bit patterns, and their number."""
    overlay: Overlay | None = None
    listed: tuple[int, int] = (0, 0)
    """The address of the overlay's bitmap, and its words."""

    def packed(self) -> bytes:
        low, high = self.values or (0, 0)
        codes = ELEMENT_CODES[self.element], CONTENTS_CODES[self.contents]
        lanes = len(self.integer_lanes), sum(flag << lane for lane, flag in enumerate(self.integer_lanes))
        drawn = struct.pack("<Qddii6Q", self.seed, low, high, *codes, self.given, self.segments, *lanes, *self.planted)
        if (overlay := self.overlay) is None:
            return drawn + _OVERLAY.pack(-1, *[0] * 6)
        pattern = PATTERN_CODES[overlay.pattern]
        return drawn + _OVERLAY.pack(
            pattern, overlay.bits, overlay.either_sign, overlay.length, overlay.phase, *self.listed
        )


class Tally(NamedTuple):
    changed: int
    nonfinite: bool
    band_broken: bool
    jumps: int
    mismatches: int
    first: int
    spread: Spread
    histogram: bytes

    @property
    def exponents(self) -> tuple[int, ...]:
        return struct.unpack("<256I", self.histogram)


class Probes:
    """`observe`, `distance` and `compare` queue work; `collect` waits and returns their tallies in order."""

    def __init__(self, backend: Backend, support: LoadedModule, multiprocessors: int) -> None:
        self._backend = backend
        self._support = support
        self._tallies = backend.allocate(_TALLY.size * _MAX_TALLIES)
        self._queued = 0
        self.given = GivenContents(backend)
        serial = LaunchConfig(grid=(1, 1, 1), block=(1, 1, 1))
        wide = LaunchConfig(grid=(max(multiprocessors, 1) * 8, 1, 1), block=(256, 1, 1))
        self._geometries = (wide.model_copy(update={"grid": (16, 1, 1)}), wide) if multiprocessors else (serial, serial)
        backend.memset(self._tallies.address, 0, _TALLY.size * _MAX_TALLIES)

    def fill(self, view: BufferView, fill: FillSpec, jitter: float = 0.0, jitter_seed: int = 0) -> None:
        self.launch("kopt_fill", view, [*view.with_bands(), fill.packed(), pack_real(jitter), pack_word(jitter_seed)])

    def observe(self, view: BufferView, fill: FillSpec) -> None:
        self.tally("kopt_observe", view, [*view.with_bands(), fill.packed()])

    def distance(self, other: BufferView, truth: BufferView, ceiling: float, scale: float) -> None:
        rounding = sum(FORMATS[view.element].epsilon / 2 for view in (other, truth) if view.element.is_float)
        limits = map(pack_real, (rounding, ceiling, scale, JUMP))
        self.tally("kopt_distance", other, [other.packed(), truth.packed(), pack_word(other.count), *limits])

    def compare(
        self, view: BufferView, fill: FillSpec, expected: tuple[BufferView, BufferView] | None, allowance: Allowance
    ) -> None:
        """`expected` is the original's output and the truth; without it, the buffer must be untouched."""
        views = [side.packed() for side in expected] if expected else [bytes(16)] * 2
        limits = [struct.pack("<5d", *allowance), struct.pack("<3d", *FORMATS.get(view.element, Format(0, 0, 0)))]
        self.tally("kopt_compare", view, [*view.with_bands(), fill.packed(), *views, *limits])

    def waive(self, view: BufferView, original: BufferView, required: Required) -> None:
        code = struct.pack("<i", REQUIRED_CODES[required])
        self.launch("kopt_waive", view, [view.packed(), original.packed(), pack_word(view.count), code])

    def collect(self, names: Iterable[str]) -> dict[str, Tally]:
        size, self._queued = self._queued * _TALLY.size, 0
        if not size:
            return {}
        data = self._backend.read(self._tallies.address, size)
        self._backend.memset(self._tallies.address, 0, size)
        tallies = (
            Tally(
                row[0], bool(row[1]), bool(row[2]), row[3], row[4], ~row[5] % 2**64,
                Spread(row[6:8], row[8:10]), row[10],
            )
            for row in _TALLY.iter_unpack(data)
        )  # fmt: skip
        return dict(zip(names, tallies, strict=True))

    def tally(self, kernel: str, view: BufferView, arguments: list[bytes]) -> None:
        assert self._queued < _MAX_TALLIES, "a kernel's parameters cannot name this many buffers"
        self.launch(kernel, view, [*arguments, pack_word(self._tallies.address + self._queued * _TALLY.size)])
        self._queued += 1

    def launch(self, kernel: str, view: BufferView, arguments: list[bytes]) -> None:
        self._support.launch(kernel, self._geometries[view.count > 16384], arguments)


_WIDEST_ACCESS = 32
_BAND = 4096
_UNWRITTEN = 0xFF
"""What a workspace starts with: NaN, or -1."""


@dataclass(frozen=True)
class Loaded:
    module: LoadedModule
    name: str


class RegionPool:
    """Regions that outlive a case: mapping memory is slow, and a kernel must meet new contents at old addresses."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._regions: list[Region] = []

    @cached_property
    def workspace(self) -> "RegionPool":
        """For what a candidate's host code allocates, which may grow while the buffers stay where they are."""
        return RegionPool(self._backend)

    def region(self, index: int, size: int) -> Region:
        if index < len(self._regions) and self._regions[index].size >= size:
            return self._regions[index]
        self.release(index)
        self._regions.append(self._backend.allocate(max(size, 1)))
        return self._regions[index]

    def release(self, first: int = 0) -> None:
        while len(self._regions) > first:
            self._regions.pop().close()
        if not first and "workspace" in vars(self):
            self.workspace.release()


def _offset_in(region_size: int, case: Case, buffer: Allocation, growth: int = 1) -> int:
    size, natural = buffer.size * growth, buffer.alignment * growth
    generous = max(natural, _WIDEST_ACCESS * growth)
    shift = natural if buffer.name in case.misaligned else 0
    if case.guard == "start":
        return shift
    if case.guard == "exact end":
        return (region_size - size) // natural * natural
    return (region_size - size - shift) // generous * generous + shift


def page_offsets(case: Case) -> dict[str, int]:
    """Where each buffer will start within its page."""
    return {each.name: _offset_in(0, case, each) % _BAND for each in case.launch.buffers}


class CaseBuffers:
    """A case's buffers, placed against their guards. `widened` types are held as doubles."""

    def __init__(
        self, backend: Backend, probes: Probes, pool: RegionPool, case: Case, widened: Set[Element] = frozenset()
    ) -> None:
        self._backend, self._probes, self._pool, self.case = backend, probes, pool, case
        self.views: dict[str, BufferView] = {}
        self.fills: dict[str, FillSpec] = {}
        for index, buffer in enumerate(case.launch.buffers):
            self.views[buffer.name] = self._place(pool, index, buffer, buffer.element in widened)
            seed = (case.seed * 0x9E3779B97F4A7C15 + zlib.crc32(buffer.name.encode()) * 0xD1B54A32D192ED03) % 2**64
            contents, given = case.contents_of(buffer.name), probes.given.address(case, buffer)
            segments = buffer.count - 1 if buffer.offsets else 0
            self.fills[buffer.name] = FillSpec(
                buffer.element, contents, seed, buffer.values, given, segments, buffer.integer_lanes
            )
        self._plant(pool)
        leads = {buffer.name: buffer.lead for buffer in case.launch.buffers}
        self._addresses = {name: view.address + leads[name] * view.element.size for name, view in self.views.items()}
        self._arguments = [pack_argument(argument, self._addresses, widened) for argument in case.launch.arguments]
        self._symbols = [(buffer.symbol, self.views[buffer.name]) for buffer in case.launch.buffers if buffer.symbol]

    def _place(self, pool: RegionPool, index: int, buffer: Allocation, widen: bool) -> BufferView:
        element = Element.F64 if widen else buffer.element
        growth = element.size // buffer.element.size
        size, natural = buffer.size * growth, buffer.alignment * growth
        generous = max(natural, _WIDEST_ACCESS * growth)
        shift = natural if buffer.name in self.case.misaligned else 0
        region = pool.region(index, size + shift + (0 if self.case.guard == "start" else generous))
        offset = _offset_in(region.size, self.case, buffer, growth)
        return BufferView(
            region.address + offset, element, buffer.count, min(offset, _BAND), min(region.size - offset - size, _BAND)
        )

    def _plant(self, pool: RegionPool) -> None:
        """Gives the fills their planted values and overlays, whose tables follow the buffers in the pool."""
        overlays = self.case.overlays
        tables = [*self.case.planted.values(), *(each.bitmap() for each in overlays.values())]
        address = 0
        if data := b"".join(word.to_bytes(8, "little") for table in tables for word in table):
            address = pool.region(len(self.views), len(data)).address
            self._backend.write(address, data)
        starts = itertools.accumulate((8 * len(table) for table in tables), initial=address)
        places = zip(starts, map(len, tables), strict=False)
        for name in self.case.planted:
            self.fills[name] = self.fills[name]._replace(planted=next(places))
        for name, overlay in overlays.items():
            self.fills[name] = self.fills[name]._replace(overlay=overlay, listed=next(places))

    def fill(self, names: Iterable[str] | None = None, jitter: float = 0.0, jitter_seed: int = 0) -> None:
        """Gives buffers their initial contents, then does the memsets that precede the launch."""
        for name in self.views if names is None else names:
            view, fill = self.views[name], self.fills[name]
            if names is not None and fill.contents is Contents.POISON and view.element.is_float:
                self._backend.memset(view.address, 0xFF, view.size)
            else:
                self._probes.fill(view, fill, jitter, jitter_seed)
        for memset in self.case.launch.memsets:
            view = self.views[memset.buffer]
            size = memset.size * view.element.size // self.fills[memset.buffer].element.size
            self._backend.memset(view.address, memset.value, min(size, view.size))

    def upload_symbols(self, kernel: Loaded) -> None:
        for symbol, view in self._symbols:
            self._backend.copy(kernel.module.address_of(symbol), view.address, view.size)

    def download_symbols(self, kernel: Loaded) -> None:
        for symbol, view in self._symbols:
            self._backend.copy(view.address, kernel.module.address_of(symbol), view.size)

    def prepare(self, kernel: Loaded, geometry: LaunchConfig) -> list[tuple[str, int, int]]:
        """All that precedes `launch`, and is not timed. Returns each workspace's name, address and size."""
        self.upload_symbols(kernel)
        spans = []
        for index, each in enumerate(geometry.workspace if isinstance(geometry, Steps) else ()):
            region = self._pool.workspace.region(index, each.size)
            address = region.address + (region.size - each.size) // each.alignment * each.alignment
            self._addresses[each.name] = address
            self._backend.memset(address, _UNWRITTEN, each.size + -each.size % each.alignment)
            spans.append((each.name, address, each.size))
        return spans

    def launch(self, kernel: Loaded, geometry: LaunchConfig) -> None:
        if not isinstance(geometry, Steps):
            kernel.module.launch(kernel.name, geometry, self._arguments)
            return
        for step in geometry.steps:
            if isinstance(step, KernelStep):
                encode_map = self._backend.encode_tensor_map
                arguments = [pack_argument(each, self._addresses, encode_map=encode_map) for each in step.arguments]
                kernel.module.launch(step.instance, step.geometry, arguments)
            elif isinstance(step.source, int):
                self._backend.memset(self._address(step.target), step.source, step.size)
            else:
                self._backend.copy(self._address(step.target), self._address(step.source), step.size)

    def _address(self, pointer: Pointer) -> int:
        return self._addresses[pointer.buffer or ""] + pointer.offset

    def run(self, kernel: Loaded, geometry: LaunchConfig, schedule: int) -> None:
        """Launches under the device's checks and waits."""
        workspace = self.prepare(kernel, geometry)
        spans = [(name, view.address, view.size) for name, view in self.views.items()]
        self._backend.watch([*spans, *workspace], schedule)
        self.launch(kernel, geometry)
        self.download_symbols(kernel)
        self._backend.synchronize()
        # A workspace is aligned, so its guard page starts only after the padding.
        for name, address, size in workspace:
            padding = -size % WORKSPACE_ALIGNMENT
            if padding and set(self._backend.read(address + size, padding)) != {_UNWRITTEN}:
                raise KernelFaultError(f"it writes past the end of `{name}`, which has {size:,} bytes")
