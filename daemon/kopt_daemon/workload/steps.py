"""Runs a candidate's host code for one launch of the original, and reads what it recorded as steps."""

import math
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import islice

from kopt_daemon.core.build import Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import (
    WORKSPACE_ALIGNMENT,
    Allocation,
    Argument,
    KernelStep,
    Launch,
    LaunchConfig,
    MemoryStep,
    Pointer,
    Steps,
    Struct,
    Value,
)
from kopt_daemon.devices.values import pack_argument
from kopt_daemon.ptx.entry import EntryTrace, trace_entry
from kopt_daemon.source.launches.recording import FIRST_BUFFER, FIRST_WORKSPACE, SPACING, STREAM

_WORD = 8
_SPARE_WORKSPACE = 256 << 20
_INTEGERS = {1: Element.I8, 2: Element.I16, 4: Element.I32, 8: Element.I64}
_Call = IntEnum("_Call", "END LAUNCH ALLOCATE FREE SET COPY OPT_IN")
"""As in recorder.cuh."""


def run_host_code(build: Build, launch: Launch, inputs: tuple[int, ...], offsets: Mapping[str, int]) -> EntryTrace:
    """`offsets` place the buffers within their pages, which is all that host code can tell of an address."""
    assert build.launcher
    packed = [pack_argument(each, _addresses(launch, offsets)) for each in launch.arguments]
    words = (int.from_bytes(each[at : at + _WORD], "little") for each in packed for at in range(0, len(each), _WORD))
    return trace_entry(build.launcher.ptx, build.launcher.entry, (*inputs, *words))


def _addresses(launch: Launch, offsets: Mapping[str, int]) -> dict[str, int]:
    return {
        each.name: FIRST_BUFFER + index * SPACING + offsets.get(each.name, 0) + each.lead * each.element.size
        for index, each in enumerate(launch.buffers)
    }


def read_steps(build: Build, launch: Launch, trace: EntryTrace, offsets: Mapping[str, int]) -> Steps:
    """Raises `InputError`, with a clause, for what no launcher may do."""
    reader = _StepReader(build, launch, trace, _addresses(launch, offsets))
    steps = tuple(reader.steps())
    geometries = [each.geometry for each in steps if isinstance(each, KernelStep)]
    idle = LaunchConfig(grid=(1, 1, 1), block=(1, 1, 1))
    largest = max(geometries, key=lambda each: math.prod((*each.grid, *each.block)), default=idle)
    return Steps(**dict(largest), steps=steps, workspace=tuple(reader.workspace))


class _StepReader:
    def __init__(self, build: Build, launch: Launch, trace: EntryTrace, addresses: dict[str, int]) -> None:
        assert build.operator
        self._operator, self._launch, self._symbols, self._addresses = build.operator, launch, trace.symbols, addresses
        self._words = (word % 2**64 for word in trace.words)
        self._live = {addresses[each.name] // SPACING: each for each in launch.buffers}
        self._opt_ins: dict[str, int] = {}
        self._typed = {pack_argument(each, addresses): each for each in launch.arguments if isinstance(each, Value)}
        self.workspace: list[Allocation] = []

    def _take(self, count: int) -> list[int]:
        if len(words := list(islice(self._words, count))) < count:
            raise InputError("it makes too many calls of the runtime: over a hundred launches")
        return words

    def steps(self) -> Iterator[KernelStep | MemoryStep]:
        while (call := self._take(1)[0]) != _Call.END:
            if call == _Call.OPT_IN:
                kernel, size = self._take(2)
                self._opt_ins[self._instance(kernel)] = size
                continue
            if self._take(1) != [STREAM if self._operator.has_stream else 0]:
                raise InputError("it queues work on another stream than the original's launch")
            match call:
                case _Call.LAUNCH:
                    yield self._kernel_step()
                case _Call.ALLOCATE:
                    self._allocate(*self._take(2))
                case _Call.FREE:
                    self._free(*self._take(1))
                case _Call.SET | _Call.COPY:
                    yield from self._memory_step(call == _Call.COPY, *self._take(3))
        if any(each in self._live.values() for each in self.workspace):
            raise InputError("it does not free its workspace with cudaFreeAsync")

    def _instance(self, address: int) -> str:
        if (instance := self._operator.instances.get(self._symbols.get(address, ""))) is None:
            raise InputError("it sets an attribute of something that is not one of its kernels")
        return instance

    def _kernel_step(self) -> KernelStep:
        *sizes, shared, kernel, count = self._take(9)
        geometry = LaunchConfig.model_validate({"grid": sizes[:3], "block": sizes[3:], "shared_bytes": shared})
        instance, arguments = self._instance(kernel), tuple(self._argument(*self._take(1)) for _ in range(count))
        return KernelStep(
            instance=instance, geometry=geometry, arguments=arguments, opt_in=self._opt_ins.get(instance, 0)
        )

    def _argument(self, size: int) -> Argument:
        """Only its bytes are known. A number that is passed on unchanged keeps the original's type."""
        data = b"".join(word.to_bytes(_WORD, "little") for word in self._take(-(-size // _WORD)))[:size]
        if size in _INTEGERS:
            return self._field(data)
        step = _WORD if size % _WORD == 0 else math.gcd(size, 4)
        return Struct(size=size, fields=tuple((at, self._field(data[at : at + step])) for at in range(0, size, step)))

    def _field(self, data: bytes) -> Pointer | Value:
        number = int.from_bytes(data, "little", signed=True)
        if FIRST_BUFFER - SPACING // 2 <= number < FIRST_WORKSPACE + len(self.workspace) * SPACING:
            return self._pointer(number)
        return self._typed.get(data) or Value(element=_INTEGERS[len(data)], value=number)

    def _pointer(self, address: int) -> Pointer:
        if (buffer := self._live.get((address + SPACING // 2) // SPACING)) is None:
            number = (address + SPACING // 2 - FIRST_WORKSPACE) // SPACING
            if 0 <= number < len(self.workspace):
                raise InputError(f"it uses `{self.workspace[number].name}` after it has freed that")
            raise InputError("it uses memory that is neither the kernel's nor its own workspace")
        return Pointer(buffer=buffer.name, offset=address - self._addresses[buffer.name])

    def _allocate(self, address: int, size: int) -> None:
        if size + sum(each.size for each in self.workspace) > 2 * self._launch.size + _SPARE_WORKSPACE:
            raise InputError(f"it asks for {size:,} bytes of workspace, far more than its buffers take")
        name = f"workspace {len(self.workspace) + 1}"
        self.workspace.append(Allocation(name=name, element=Element.U8, count=size, alignment=WORKSPACE_ALIGNMENT))
        self._live[address // SPACING], self._addresses[name] = self.workspace[-1], address

    def _free(self, address: int) -> None:
        if address and (address % SPACING or self._live.pop(address // SPACING, None) not in self.workspace):
            raise InputError("it frees memory that is not its own workspace, or frees it twice")

    def _memory_step(self, is_copy: bool, target: int, source: int, size: int) -> Iterator[MemoryStep]:
        if not size:
            return
        if is_copy and abs(target - source) < size:
            raise InputError("it copies between ranges that overlap")
        yield MemoryStep(
            target=self._inside(target, size), source=self._inside(source, size) if is_copy else source, size=size
        )

    def _inside(self, address: int, size: int) -> Pointer:
        pointer, buffer = self._pointer(address), self._live[(address + SPACING // 2) // SPACING]
        if not 0 <= (start := pointer.offset + buffer.lead * buffer.element.size) <= buffer.size - size:
            raise InputError(
                f"it sets or copies {size} bytes at offset {start} of `{buffer.name}` ({buffer.size} bytes)"
            )
        return pointer
