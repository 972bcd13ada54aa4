"""The CPU device. Launches run to their end before they return, so faults surface at once and can be placed."""

import ctypes
import itertools
import math
import os
import signal
from collections.abc import Sequence

from kopt_daemon.core.build import Binary
from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import Remedy, UnavailableError
from kopt_daemon.core.hardware import MAX_BLOCK, MAX_BLOCK_THREADS, MAX_GRID, WARP
from kopt_daemon.core.launch import Dim3, LaunchConfig, TensorMap, Texture
from kopt_daemon.core.wording import counted
from kopt_daemon.devices.backend import KernelFaultError, TextureObject
from kopt_daemon.devices.cpu import abi
from kopt_daemon.devices.cpu.abi import Fault, FaultKind, HostRegion, NamedRange, allocate_stacks, available_bytes
from kopt_daemon.devices.cpu.image import DYNAMIC_SHARED, Image


class CpuModule:
    """One loaded copy of an image."""

    def __init__(self, binary: Binary, device: "CpuBackend") -> None:
        self._device = device
        self._image = Image(binary.image)
        # The loader knows a library by its path, so the descriptor stays open for as long as this copy is loaded.
        self._descriptor = os.memfd_create("kopt-kernel")
        with os.fdopen(self._descriptor, "wb", closefd=False) as file:
            file.write(binary.image)
        self._library = ctypes.CDLL(f"/proc/self/fd/{self._descriptor}")
        self._library.kopt_dynamic_shared_address.restype = ctypes.c_size_t
        self._exports = {name: abi.Export.in_dll(self._library, symbol) for name, symbol in binary.symbols.items()}
        self._base = ctypes.addressof(next(iter(self._exports.values()))) - self._image.offsets[binary.entry]
        self._own = _placed([*self._image.variables, *self._image.constants], self._base, "`{}`")

    def address_of(self, name: str) -> int:
        return int(self._exports[name].variable)

    def launch(self, name: str, geometry: LaunchConfig, arguments: Sequence[bytes]) -> None:
        if geometry.attributes:
            raise _needs_gpu("a launch in clusters" if geometry.attributes.cluster else "a cooperative launch")
        export, device = self._exports[name], self._device
        shared, guards = self._shared_memory(geometry.shared_bytes)
        if problem := _geometry_problem(geometry, shared) or _argument_problem(export, arguments):
            raise KernelFaultError(f"invalid launch: {problem}")
        parameters = b"".join(argument + bytes(-len(argument) % abi.PARAMETER_ALIGNMENT) for argument in arguments)
        allowed = [*device.buffers, *self._own, *guards]
        launch = abi.LaunchRecord(
            grid=geometry.grid,
            block=geometry.block,
            schedule=device.schedule,
            kernel=export.kernel,
            parameters=parameters,
            parameter_bytes=len(parameters),
            allowed=_ranges(allowed),
            allowed_count=len(allowed),
            shared=_ranges(shared),
            shared_count=len(shared),
            stacks=abi.AddressRange(device.stacks.address, device.stacks.size),
        )
        self._library.kopt_launch(ctypes.byref(launch))
        if launch.fault.kind:
            place = self._image.place_of(launch.fault.code - 1 - self._base)
            stacks = NamedRange("local memory", device.stacks.address, device.stacks.size)
            spans = [*allowed, *(span for span in shared if span.size or len(shared) == 1), stacks]
            is_race = launch.fault.kind == FaultKind.LOST_UPDATE
            raise KernelFaultError(describe_fault(launch.fault, geometry, spans, place), is_global_race=is_race)

    def close(self) -> None:
        if self._exports:
            self._exports.clear()
            abi.libc.dlclose(self._library._handle)
            os.close(self._descriptor)

    def _shared_memory(self, dynamic_bytes: int) -> tuple[list[NamedRange], list[NamedRange]]:
        """The variables in order of address, and their constructors' guards. Both move with the calling thread."""
        dynamic = NamedRange("dynamic shared memory", self._library.kopt_dynamic_shared_address(), dynamic_bytes)
        start = dynamic.address - self._image.offsets[DYNAMIC_SHARED]
        variables = [*_placed(self._image.shared, start, "shared `{}`"), dynamic]
        return sorted(variables, key=lambda span: span.address), _placed(self._image.guards, start, "shared `{}`")


def _needs_gpu(what: str) -> UnavailableError:
    return UnavailableError(f"The CPU device cannot make {what}.").advise(Remedy.DEVICE, "Use a GPU.")


def _placed(spans: Sequence[NamedRange], base: int, label: str) -> list[NamedRange]:
    return [NamedRange(label.format(name), base + offset, size) for name, offset, size in spans]


def _ranges(spans: Sequence[NamedRange]) -> ctypes.Array[abi.AddressRange]:
    return (abi.AddressRange * len(spans))(*(abi.AddressRange(span.address, span.size) for span in spans))


def _geometry_problem(geometry: LaunchConfig, shared: Sequence[NamedRange]) -> str | None:
    for what, sizes, limits in (("grid", geometry.grid, MAX_GRID), ("block", geometry.block, MAX_BLOCK)):
        for axis, size, limit in zip("xyz", sizes, limits, strict=True):
            if not 1 <= size <= limit:
                return f"{what}.{axis} is {size}, and must be from 1 to {limit}"
    if math.prod(geometry.block) > MAX_BLOCK_THREADS:
        return f"block {geometry.block} has more than {MAX_BLOCK_THREADS} threads"
    needed = sum(span.size for span in shared)
    if geometry.shared_bytes < 0 or needed > CPU.max_shared_bytes:
        return f"a block asks for {needed} bytes of shared memory, and can have from 0 to {CPU.max_shared_bytes}"
    return None


def _argument_problem(export: abi.Export, arguments: Sequence[bytes]) -> str | None:
    expected = list(itertools.takewhile(bool, export.parameter_sizes))
    given = [len(argument) for argument in arguments]
    return None if given == expected else f"the kernel takes parameters of {expected} bytes, and was given {given}"


class CpuBackend:
    def __init__(self) -> None:
        self.stacks, self.schedule = allocate_stacks(), 0
        self.buffers: list[NamedRange] = []

    def load(self, binary: Binary) -> CpuModule:
        return CpuModule(binary, self)

    def allocate(self, size: int) -> HostRegion:
        if size > self.free_bytes():
            raise MemoryError(f"The CPU device has no room for {size} bytes.")
        return HostRegion(size)

    def free_bytes(self) -> int:
        return available_bytes()

    def memset(self, address: int, value: int, size: int) -> None:
        ctypes.memset(address, value, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def encode_tensor_map(self, tensor: TensorMap, address: int) -> bytes:
        raise _needs_gpu("a tensor map")

    def texture(self, layout: Texture, address: int, size: int) -> TextureObject:
        raise _needs_gpu("a texture or a surface")

    def watch(self, buffers: Sequence[tuple[str, int, int]], schedule: int) -> None:
        self.buffers = [NamedRange(f"`{name}`", address, size) for name, address, size in buffers]
        self.schedule = schedule

    def synchronize(self) -> None:
        """Nothing is ever in flight."""


_NEARBY_BYTES = 1 << 21


def describe_fault(fault: Fault, geometry: LaunchConfig, spans: Sequence[NamedRange], place: str | None) -> str:
    """In words that say what to fix."""
    thread = f"thread {_coordinates(fault.thread, geometry.block)} of block {_coordinates(fault.block, geometry.grid)}"
    other = f"thread {_coordinates(fault.other_thread, geometry.block)}"
    verb = "write" if fault.is_write else "read"
    target = _locate(fault.address, spans)
    access = f"{thread} {verb}s {counted(fault.size, 'byte')} at {target}"
    barrier = "__syncthreads()" + " or __syncwarp()" * (fault.thread // WARP == fault.other_thread // WARP)
    unordered = f"with no {barrier} in between"
    mask = f"{thread} calls a warp operation with mask {fault.detail:#010x}"
    problem, detail = {
        FaultKind.OUTSIDE: (f"out-of-bounds {verb}", access),
        FaultKind.OVERRUN: (f"out-of-bounds {verb}", f"{thread} indexes outside an array, at {target}"),
        FaultKind.MISALIGNED: ("misaligned address", f"{thread} needs {fault.size}-byte alignment at {target}"),
        FaultKind.UNWRITTEN: (
            "read of uninitialized shared memory",
            f"{access}, which the block has not written (a missing store, or a race for want of a barrier)",
        ),
        FaultKind.RACE_WITH_WRITE: ("shared-memory race", f"{access}, which {other} wrote {unordered}"),
        FaultKind.RACE_WITH_READ: ("shared-memory race", f"{access}, which {other} read {unordered}"),
        FaultKind.LOST_UPDATE: (
            "global-memory race",
            f"{access}, which {other} of block {_coordinates(fault.detail, geometry.grid)} also reads and then writes; "
            "without an atomic, one update can be lost",
        ),
        FaultKind.DIVERGENT_BARRIER: (
            "divergent barrier",
            f"{thread} waits at this __syncthreads() while {other} waits at the one on line {fault.detail}",
        ),
        FaultKind.DEADLOCK: ("deadlock", f"{mask}, but {other} is in that mask and waits somewhere else"),
        FaultKind.NOT_IN_MASK: ("bad warp mask", f"{mask}, which leaves out its own lane"),
        FaultKind.LAUNCH_BOUNDS: (
            "invalid launch",
            f"block {geometry.block} exceeds __launch_bounds__({fault.detail})",
        ),
        FaultKind.TRAP: ("device-side assert", f"{thread} failed an assert or called __trap()"),
        FaultKind.SIGNAL: (
            ("illegal address", f"{thread} touches {target}, or overflowed its stack")
            if fault.detail in (signal.SIGSEGV, signal.SIGBUS)
            else ("illegal instruction", f"{thread} reached code with undefined behaviour")
        ),
    }[FaultKind(fault.kind)]
    return f"{problem}{f' at {place}' if place else ''}: {detail}"


def _coordinates(rank: int, size: Dim3) -> str:
    return f"({rank % size[0]},{rank // size[0] % size[1]},{rank // size[0] // size[1]})"


def _locate(address: int, spans: Sequence[NamedRange]) -> str:
    def distance(span: NamedRange) -> int:
        return max(span.address - address, address - (span.address + span.size - 1), 0)

    nearest = min(spans, key=distance, default=None)
    if nearest is None or distance(nearest) > _NEARBY_BYTES:
        return "a null pointer" if address < _NEARBY_BYTES else "an address in no buffer"
    return f"offset {address - nearest.address} of {nearest.name} ({nearest.size} bytes)"
