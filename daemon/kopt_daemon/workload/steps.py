"""Runs a candidate's host code for one launch of the original, and reads what it recorded as steps."""

import itertools
import math
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kopt_daemon.core.build import Build, Operator
from kopt_daemon.core.cache import Recent
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import (
    TENSOR_MAP_BYTES,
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
    TensorMap,
    Value,
)
from kopt_daemon.devices.values import pack_argument
from kopt_daemon.workload.recording.host_build import instance_of
from kopt_daemon.workload.recording.host_process import (
    CallKind,
    CallMode,
    HostTrace,
    RecordedLaunch,
    process_of,
    recorded_calls,
)

_WORD = 8
_SPARE_WORKSPACE = 256 << 20
_INTEGERS = {1: Element.I8, 2: Element.I16, 4: Element.I32, 8: Element.I64}
_SPACING = 1 << 44
"""Between the addresses that stand for buffers. No number that a kernel is likely to get looks like one."""
# These are as in steps.cpp.
_STREAM, _FIRST_BUFFER, _FIRST_WORKSPACE = (region * _SPACING for region in (0x6B5CF, 0x6B5D0, 0x6B7D0))
_TENSOR_MAP, _TENSOR_MAP_MARK = struct.Struct("<8sQ5Q4Q5H5B2B4B"), b"koptTmap"


class HostRun(NamedTuple):
    steps: Steps
    trace: HostTrace


_runs: Recent[HostRun] = Recent(4096)


def run_host_code(build: Build, launch: Launch, inputs: tuple[int, ...], offsets: Mapping[str, int]) -> HostRun:
    """`offsets` place the buffers within their pages, which is all that host code can tell of an address.

    Raises `InputError`, with a clause, for what no launcher may do.
    """
    assert build.operator
    call = _HostCall(build.operator, launch, inputs, offsets)
    key = build.operator.key, call.stream, call.words, *((each.name, each.size, each.lead) for each in launch.buffers)
    if known := _runs.get(key):
        return known
    process = process_of(build.operator)
    steps = call.steps(trace := process.call(call.stream, call.words))
    if process.keeps_state:  # A one-time lookup is harmless, but the code must do the same after other calls.
        later = process.call(call.stream, call.words, CallMode.LATER)
        steps, trace = _agreed(steps, call.steps(later)), trace._replace(probes=trace.probes | later.probes)
    return _runs.keep(key, HostRun(steps, trace))


def _agreed(first: Steps, again: Steps) -> Steps:
    """The first call's steps, with the lesser opt-in to shared memory: an earlier call's stays in force."""
    steps = []
    for one, other in itertools.zip_longest(first.steps, again.steps):
        if isinstance(one, KernelStep) and isinstance(other, KernelStep):
            least = {"opt_in": min(one.opt_in, other.opt_in)}
            one, other = one.model_copy(update=least), other.model_copy(update=least)
        if one != other or first.workspace != again.workspace:
            raise InputError("it keeps state between calls, and does something else after others than in the first")
        steps.append(one)
    return first.model_copy(update={"steps": tuple(steps)})


class _HostCall:
    def __init__(self, operator: Operator, launch: Launch, inputs: tuple[int, ...], offsets: Mapping[str, int]) -> None:
        self.operator, self.launch, self.stream = operator, launch, _STREAM if operator.has_stream else 0
        self.addresses = {
            each.name: _FIRST_BUFFER + index * _SPACING + offsets.get(each.name, 0) + each.lead * each.element.size
            for index, each in enumerate(launch.buffers)
        }
        packed = (pack_argument(each, self.addresses) for each in launch.arguments)
        words = (each[at : at + _WORD] for each in packed for at in range(0, len(each), _WORD))
        self.words = (*(int.from_bytes(each, "little") for each in words), *inputs)

    def steps(self, trace: HostTrace) -> Steps:
        reader = _StepReader(self, trace)
        steps = tuple(reader.steps())
        geometries = [each.geometry for each in steps if isinstance(each, KernelStep)]
        idle = LaunchConfig(grid=(1, 1, 1), block=(1, 1, 1))
        largest = max(geometries, key=lambda each: math.prod((*each.grid, *each.block)), default=idle)
        return Steps(**dict(largest), steps=steps, workspace=tuple(reader.workspace))


class _StepReader:
    def __init__(self, call: _HostCall, trace: HostTrace) -> None:
        launch, addresses = call.launch, dict(call.addresses)
        self._operator, self._stream, self._launch, self._addresses = call.operator, call.stream, launch, addresses
        self._calls = recorded_calls(trace.calls)
        self._live = {addresses[each.name] // _SPACING: each for each in launch.buffers}
        self._typed = {pack_argument(each, addresses): each for each in launch.arguments if isinstance(each, Value)}
        self.workspace: list[Allocation] = []

    def steps(self) -> Iterator[KernelStep | MemoryStep]:
        for call in self._calls:
            if call.stream != self._stream:
                raise InputError("it queues work on another stream than the original's launch")
            if isinstance(call, RecordedLaunch):
                yield self._kernel_step(call)
            elif call.kind == CallKind.ALLOCATE:
                self._allocate(*call.words)
            elif call.kind == CallKind.FREE:
                self._free(*call.words)
            else:
                yield from self._memory_step(call.kind == CallKind.COPY, *call.words)
        if any(each in self._live.values() for each in self.workspace):
            raise InputError("it does not free its workspace with cudaFreeAsync")

    def _kernel_step(self, launch: RecordedLaunch) -> KernelStep:
        _, symbol, geometry, overlaps, opt_in, passed = launch
        own = (name for name, binary in self._operator.binaries.items() if binary.entry == symbol)
        instance = next(own, None) or instance_of(symbol)
        if instance not in self._operator.binaries.keys() | self._operator.library.keys():
            raise InputError("it launches something that is not one of its kernels")
        # A library's kernels wait for each other by themselves, so they can as well run one after the other.
        if overlaps and instance in self._operator.binaries:
            raise InputError("it lets a kernel start before the last has ended, which kopt cannot verify")
        arguments = tuple(map(self._argument, passed))
        return KernelStep(instance=instance, geometry=geometry, arguments=arguments, opt_in=opt_in)

    def _argument(self, data: bytes) -> Argument:
        """Only its bytes are known. A number that is passed on unchanged keeps the original's type."""
        if (size := len(data)) in _INTEGERS:
            return self._field(data)
        step, at, fields = _WORD if size % _WORD == 0 else math.gcd(size, 4), 0, []
        while at < size:
            is_map = data.startswith(_TENSOR_MAP_MARK, at) and at + TENSOR_MAP_BYTES <= size
            fields.append((at, self._tensor_map(data, at) if is_map else self._field(data[at : at + step])))
            at += TENSOR_MAP_BYTES if is_map else step
        return Struct(size=size, fields=tuple(fields))

    def _tensor_map(self, data: bytes, at: int) -> TensorMap:
        _, address, *axes, data_type, rank, interleave, swizzle, promotion, fill = _TENSOR_MAP.unpack_from(data, at)
        return TensorMap(
            data_type=data_type,
            base=self._pointer(address),
            sizes=tuple(axes[:5][:rank]),
            strides=tuple(axes[5:9][: rank - 1]),
            box=tuple(axes[9:14][:rank]),
            element_strides=tuple(axes[14:][:rank]),
            options=(interleave, swizzle, promotion, fill),
        )

    def _field(self, data: bytes) -> Pointer | Value:
        number = int.from_bytes(data, "little", signed=True)
        if _FIRST_BUFFER - _SPACING // 2 <= number < _FIRST_WORKSPACE + len(self.workspace) * _SPACING:
            return self._pointer(number)
        return self._typed.get(data) or Value(element=_INTEGERS[len(data)], value=number)

    def _pointer(self, address: int) -> Pointer:
        if (buffer := self._live.get((address + _SPACING // 2) // _SPACING)) is None:
            number = (address + _SPACING // 2 - _FIRST_WORKSPACE) // _SPACING
            if 0 <= number < len(self.workspace):
                raise InputError(f"it uses `{self.workspace[number].name}` after it has freed that")
            raise InputError("it uses memory that is neither the kernel's nor its own workspace")
        return Pointer(buffer=buffer.name, offset=address - self._addresses[buffer.name])

    def _allocate(self, address: int, size: int) -> None:
        if size + sum(each.size for each in self.workspace) > 2 * self._launch.size + _SPARE_WORKSPACE:
            raise InputError(f"it asks for {size:,} bytes of workspace, far more than its buffers take")
        name = f"workspace {len(self.workspace) + 1}"
        self.workspace.append(Allocation(name=name, element=Element.U8, count=size, alignment=WORKSPACE_ALIGNMENT))
        self._live[address // _SPACING], self._addresses[name] = self.workspace[-1], address

    def _free(self, address: int) -> None:
        if address and (address % _SPACING or self._live.pop(address // _SPACING, None) not in self.workspace):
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
        pointer, buffer = self._pointer(address), self._live[(address + _SPACING // 2) // _SPACING]
        if not 0 <= (start := pointer.offset + buffer.lead * buffer.element.size) <= buffer.size - size:
            raise InputError(
                f"it sets or copies {size} bytes at offset {start} of `{buffer.name}` ({buffer.size} bytes)"
            )
        return pointer
