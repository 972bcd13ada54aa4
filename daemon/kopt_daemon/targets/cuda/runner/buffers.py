"""The device memory that a case runs in."""

import itertools
import zlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import (
    WORKSPACE_ALIGNMENT,
    Allocation,
    Argument,
    Dim3,
    KernelStep,
    LaunchConfig,
    Pointer,
    SequenceConfig,
    SequenceStep,
    Steps,
    Struct,
    Texture,
    Value,
)
from kopt_daemon.devices.backend import Backend, KernelFaultError, LoadedModule, Region, TextureObject
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.devices.values import pack_argument
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.probes import BufferView, FillSpec, Probes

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
        self._textures: dict[int, tuple[object, TextureObject]] = {}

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

    def texture(self, index: int, layout: Texture, view: BufferView) -> TextureObject:
        """Over a view in the region of that index."""
        if index in self._textures and self._textures[index][0] != (layout, view):
            self._textures.pop(index)[1].close()
        if index not in self._textures:
            self._textures[index] = (layout, view), self._backend.texture(layout, view.address, view.size)
        return self._textures[index][1]

    def release(self, first: int = 0) -> None:
        for index in [each for each in self._textures if each >= first]:
            self._textures.pop(index)[1].close()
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


def _dim3(argument: Argument) -> Dim3:
    assert isinstance(argument, Struct)
    x, y, z = (int(field.value) for _, field in argument.fields if isinstance(field, Value))
    return x, y, z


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
            contents, given = case.contents_of(buffer.name), probes.given.place(case, buffer)
            segments = buffer.count - 1 if buffer.offsets else 0
            self.fills[buffer.name] = FillSpec(
                buffer.element, contents, seed, buffer.values, given, segments, buffer.distinct, buffer.integer_lanes
            )
        self._place_tables(pool)
        self.holders = [buffer.name for buffer in case.launch.buffers if buffer.holds_pointers]
        """They hold the program's own addresses, except from `prepare` to `finish`, so they compare anywhere."""
        leads = {buffer.name: buffer.lead for buffer in case.launch.buffers}
        self._addresses = {name: view.address + leads[name] * view.element.size for name, view in self.views.items()}
        self._textures = []
        for index, buffer in enumerate(case.launch.buffers):
            if buffer.texture:
                self._textures.append(pool.texture(index, buffer.texture, self.views[buffer.name]))
                self._addresses[buffer.name] = self._textures[-1].handle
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

    def _moves(self) -> list[list[int]]:
        """The tables that take stored pointers to this placement, and back."""
        moves, back, relocations = [], [], self.case.launch.relocations
        lasts = {each.buffer: each for each in relocations}
        for each in relocations:
            view = self.views[each.buffer]
            growth = view.element.size // self.fills[each.buffer].element.size
            start = view.address + each.offset * growth
            moves.append((each.address, each.size, start, each.size * growth))
            # The kernel may store pointers into the part by which a buffer has grown.
            size = max(view.size // growth - each.offset, 1) if each is lasts[each.buffer] else each.size
            back.append((start, size * growth, each.address, size))
        return [[*itertools.chain(*table)] for table in (moves, sorted(back))]

    def _place_tables(self, pool: RegionPool) -> None:
        """Planted values, overlays and relocations have tables, which follow the buffers in the pool."""
        overlays = self.case.overlays
        tables = [*self.case.planted.values(), *(each.bitmap() for each in overlays.values()), *self._moves()]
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
        self._there, self._back = (start for start, _ in places)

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

    def _relocate(self, moves: int) -> None:
        for name in self.holders if self.case.launch.relocations else ():
            self._probes.relocate(self.views[name], moves, len(self.case.launch.relocations))

    def finish(self, kernel: Loaded) -> None:
        """All that follows `launch`: it leaves the results in the buffers."""
        for symbol, view in self._symbols:
            self._backend.copy(view.address, kernel.module.address_of(symbol), view.size)
        for texture in self._textures:
            texture.download()
        self._relocate(self._back)

    def prepare(self, kernel: Loaded, geometry: LaunchConfig) -> list[tuple[str, int, int]]:
        """All that precedes `launch`, and is not timed. Returns each workspace's name, address and size."""
        self._relocate(self._there)
        for symbol, view in self._symbols:
            self._backend.copy(kernel.module.address_of(symbol), view.address, view.size)
        for texture in self._textures:
            texture.upload()
        spans = []
        for index, each in enumerate(geometry.workspace if isinstance(geometry, Steps) else ()):
            region = self._pool.workspace.region(index, each.size)
            address = region.address + (region.size - each.size) // each.alignment * each.alignment
            self._addresses[each.name] = address
            self._backend.memset(address, _UNWRITTEN, region.address + region.size - address)
            spans.append((each.name, address, each.size))
        return spans

    def launch(self, kernel: Loaded, geometry: LaunchConfig) -> None:
        if isinstance(geometry, SequenceConfig):
            for each in geometry.sequence.steps:
                self._play(kernel, each, geometry)
            return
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

    def _play(self, kernel: Loaded, step: SequenceStep, own: LaunchConfig) -> None:
        """A step of an original, on the case's arguments."""
        given = self.case.launch.arguments
        if step.kind == "launch":
            grid, block = (_dim3(given[at]) for at in step.geometry) if step.geometry else (own.grid, own.block)
            geometry = LaunchConfig(grid=grid, block=block, shared_bytes=own.shared_bytes)
            kernel.module.launch(step.kernel, geometry, [self._arguments[at] for at in step.arguments])
            return
        target, source, size = (given[at] for at in step.arguments)
        address, count = self._range(target, size)
        if count and isinstance(source, Value):
            self._backend.memset(address, int(source.value) & 0xFF, count)
        elif count:
            self._backend.copy(address, self._range(source, size)[0], count)

    def _range(self, pointer: Argument, size: Argument) -> tuple[int, int]:
        """The address and bytes of a memset or a copy, which grow with a widened buffer."""
        assert isinstance(size, Value)
        if not (isinstance(pointer, Pointer) and pointer.buffer):
            raise KernelFaultError("it sets or copies memory through a null pointer")
        view, address = self.views[pointer.buffer], self._address(pointer)
        count = int(size.value) * view.element.size // self.fills[pointer.buffer].element.size
        if not view.address <= address <= address + count <= view.address + view.size:
            raise KernelFaultError(f"it sets or copies memory outside `{pointer.buffer}`")
        return address, count

    def poison_scratch(self) -> None:
        """So that a candidate passes only where the original's results owe nothing to what was there."""
        for name in self.case.launch.scratch:
            self._backend.memset(self.views[name].address, _UNWRITTEN, self.views[name].size)

    def _address(self, pointer: Pointer) -> int:
        return self._addresses[pointer.buffer or ""] + pointer.offset

    def run(self, kernel: Loaded, geometry: LaunchConfig, schedule: int) -> None:
        """Launches under the device's checks and waits."""
        workspace = self.prepare(kernel, geometry)
        spans = [(name, view.address, view.size) for name, view in self.views.items()]
        self._backend.watch([*spans, *workspace], schedule)
        self.launch(kernel, geometry)
        self.finish(kernel)
        self._backend.synchronize()
        # A workspace is aligned, so its guard page starts only after the padding.
        for name, address, size in workspace:
            padding = -size % WORKSPACE_ALIGNMENT
            if padding and set(self._backend.read(address + size, padding)) != {_UNWRITTEN}:
                raise KernelFaultError(f"it writes past the end of `{name}`, which has {size:,} bytes")
