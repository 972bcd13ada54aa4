"""From a plan and a shape to the plain numbers of one launch."""

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from kopt_daemon.core import hardware
from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import Number, evaluate
from kopt_daemon.core.hardware import MAX_BLOCK_THREADS
from kopt_daemon.core.launch import (
    Allocation,
    Argument,
    Launch,
    LaunchAttributes,
    LaunchConfig,
    Memset,
    Pointer,
    SequenceConfig,
    Steps,
    Struct,
    Value,
)
from kopt_daemon.core.plan import OPT_IN, TRACED, Buffer, Launcher, LaunchPlan, Slot, StructSlots
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.ptx import evaluate_entry
from kopt_daemon.ptx.footprint import TOO_LONG, Footprint, covering_footprint, is_sampled, last_busy_footprint
from kopt_daemon.ptx.sliced import slice_kernel
from kopt_daemon.workload.recording.launcher_call import recorded_launch
from kopt_daemon.workload.steps import HostRun, run_host_code

GEOMETRY_NAMES = tuple(f"{part}.{axis}" for part in ("gridDim", "blockDim") for axis in "xyz")
_GEOMETRY_WORDS = len(GEOMETRY_NAMES) + 1
_MAX_BYTES = 2**48
_SMALL_BYTES, _LARGEST_SETTING = 1 << 16, 64

_TOO_MANY_THREADS = f"a block holds at most {MAX_BLOCK_THREADS} threads"


class BlockSizeError(InputError):
    """Each axis of the block is in range, but together they make too many threads."""


class TraceLimitError(InputError):
    """The trace that sizes the buffers ran out of steps."""


def bind(
    build: Build, shape: Shape, scalars: Mapping[str, float] | None = None, *, may_be_empty: bool = False
) -> Launch:
    """A candidate's build gives the original's buffers and arguments under its own geometry."""
    launch = bind_plan(build.plan, shape, scalars, may_be_empty=may_be_empty)
    return launch.model_copy(update={"geometry": geometry_of(build, shape)}) if build.launcher else launch


def geometry_of(build: Build, shape: Shape) -> LaunchConfig:
    """Raises `InputError` where CUDA would refuse the launch."""
    _check_dimensions(build.plan, shape)
    return _checked(request_of(build, shape).geometry, shape)


def host_run(build: Build, launch: Launch, offsets: Mapping[str, int] = {}) -> HostRun:
    """What an operator's host code does in place of one of the original's launches."""
    return run_host_code(build, launch, _inputs(launcher_of(build), launch.shape), offsets)


def steps_of(build: Build, launch: Launch, offsets: Mapping[str, int] = {}) -> Steps:
    return host_run(build, launch, offsets).steps


def kernel_launches(build: Build, launch: Launch, geometry: LaunchConfig) -> list[tuple[Binary, Launch]]:
    """The original's launch under a candidate's geometry, or the first launch of each of its own kernels."""
    if not (build.operator and isinstance(geometry, Steps)):
        return [(build.binary, launch.model_copy(update={"geometry": geometry}))]
    firsts, buffers = {each.instance: each for each in reversed(geometry.launches)}, launch.buffers + geometry.workspace
    return [
        (
            build.operator.binaries[instance],
            launch.model_copy(update={"geometry": step.geometry, "arguments": step.arguments, "buffers": buffers}),
        )
        for instance, step in firsts.items()
        if instance in build.operator.binaries
    ]


def bind_plan(
    plan: LaunchPlan, shape: Shape, scalars: Mapping[str, float] | None = None, *, may_be_empty: bool = False
) -> Launch:
    _check_dimensions(plan, shape)
    for assumption in plan.assumptions:
        _require(evaluate(assumption, shape), assumption, shape)
    geometry, values = run_launcher(_launcher(plan), shape)
    for condition in plan.conditions:
        _require(evaluate(condition.holds, values), condition.text, shape)
    values |= {scalar.name: (scalars or {}).get(scalar.name, scalar.default) for scalar in plan.scalars}
    arguments = tuple(_argument(argument, values) for argument in plan.arguments)
    geometry = _checked(geometry, shape)
    sized = (_grown(buffer, plan, shape, geometry) if plan.sized_at else buffer for buffer in plan.buffers)
    buffers = {buffer.name: _allocation(buffer, {TRACED: 1} | values, shape, may_be_empty) for buffer in sized}
    if plan.is_traced:
        unsized = Launch(shape=shape, buffers=tuple(buffers.values()), arguments=arguments, geometry=geometry)
        buffers |= _traced_buffers(plan, unsized, may_be_empty)
    memsets = tuple(
        Memset(
            buffer=fill.buffer,
            value=int(evaluate(fill.value, values)) & 0xFF,
            size=max(0, min(int(evaluate(fill.size, values)), _MAX_BYTES if plan.setup else buffers[fill.buffer].size)),
        )
        for fill in plan.fills
    )
    return Launch(
        shape=shape,
        buffers=tuple(buffers.values()),
        arguments=arguments,
        geometry=SequenceConfig(**dict(geometry), sequence=plan.sequence) if plan.sequence else geometry,
        memsets=memsets,
        setup=plan.setup,
        relocations=plan.relocations,
        captured_us=next((time for at, time in plan.captured_us if at == shape), 0.0),
    )


def _traced_buffers(plan: LaunchPlan, launch: Launch, may_be_empty: bool) -> dict[str, Allocation]:
    assert plan.tracing
    symbols = tuple(plan.tracing.symbols.items())
    # A trace reads no contents, and those cannot be hashed.
    empty = tuple(each.model_copy(update={"given": None, "captured": None}) for each in launch.buffers)
    found = _touched(_launcher(plan).ptx, symbols, empty, launch.arguments, launch.geometry)
    if (
        why := found.fault.text
        if found.fault
        else found.reason or (not (found.buffers or may_be_empty) and "it is idle")
    ):
        cause = f"kopt sizes the buffers by tracing the kernel, and at {format_shape(launch.shape)} {why}."
        error = TraceLimitError if found.reason is TOO_LONG else InputError
        raise error(cause, "Use another shape, or give the extents with `// kopt: arg`.")
    buffers = {}
    for buffer, allocation in zip(plan.buffers, launch.buffers, strict=True):
        high = found.buffers[buffer.name].high if buffer.name in found.buffers else 0
        items = max(-(-high // (buffer.lanes * buffer.element.size)), not may_be_empty)
        if buffer.extent == TRACED:
            buffers[buffer.name] = allocation.model_copy(update={"count": items * buffer.lanes})
    return buffers


@lru_cache(maxsize=8192)
def _touched(
    ptx: str,
    symbols: tuple[tuple[str, str], ...],
    buffers: tuple[Allocation, ...],
    arguments: tuple[Argument, ...],
    geometry: LaunchConfig,
) -> Footprint:
    binary = Binary(arch="", image=b"", symbols=dict(symbols), ptx=ptx)
    launch = Launch(shape={}, buffers=buffers, arguments=arguments, geometry=geometry)
    footprint, kernel = covering_footprint(binary, launch), slice_kernel(ptx, binary.entry)
    is_folded = kernel and kernel.reads_grid_size and sum(size > 1 for size in geometry.grid) > 1
    if is_folded and footprint.complete and is_sampled(geometry):
        # A flat grid that is folded into rows ends its work within the last of them.
        for name, use in last_busy_footprint(binary, launch).buffers.items():
            footprint.buffers[name] = max(footprint.buffers.get(name, use), use, key=lambda each: each.high)
    return footprint


def run_launcher(launcher: Launcher, shape: Shape) -> tuple[LaunchConfig, dict[str, Number]]:
    """The geometry, unchecked, and the value of every name that the plan's expressions may use."""
    geometry, results = _run(launcher.ptx, launcher.entry, _inputs(launcher, shape), launcher.attributes)
    outputs = dict(zip(launcher.outputs, results, strict=True))
    if call := launcher.call:
        inputs = (outputs.get(call.input_name(index), value) for index, value in enumerate(call.inputs))
        geometry, recorded = recorded_launch(call, tuple(inputs))
        outputs |= recorded
    return geometry, {**outputs, **dict(zip(GEOMETRY_NAMES, geometry.grid + geometry.block, strict=True)), **shape}


def _inputs(launcher: Launcher, shape: Shape) -> tuple[int, ...]:
    chosen = {key: name for key, name in launcher.block_sizes if name in shape}
    return tuple(int(evaluate(chosen.get(key, value), shape)) for key, value in launcher.inputs)


@lru_cache(maxsize=8192)
def _run(
    ptx: str, entry: str, inputs: tuple[int, ...], attributes: LaunchAttributes
) -> tuple[LaunchConfig, tuple[Number, ...]]:
    words = evaluate_entry(ptx, entry, inputs)
    sizes = {"grid": words[:3], "block": words[3:6], "shared_bytes": words[6]}
    geometry = LaunchConfig.model_validate({**sizes, "attributes": attributes})
    pairs = zip(words[_GEOMETRY_WORDS::2], words[_GEOMETRY_WORDS + 1 :: 2], strict=True)
    return geometry, tuple(struct.unpack("d", struct.pack("q", word))[0] if real else word for real, word in pairs)


def with_counts(launch: Launch, counts: Mapping[str, int]) -> Launch:
    """The launch with other numbers of elements in the named buffers."""
    buffers = (each.model_copy(update={"count": counts.get(each.name, each.count)}) for each in launch.buffers)
    return launch.model_copy(update={"buffers": tuple(buffers)}) if counts else launch


def launcher_of(build: Build) -> Launcher:
    """A candidate has its own; the original's is in its plan."""
    return build.launcher or _launcher(build.plan)


def _launcher(plan: LaunchPlan) -> Launcher:
    assert plan.launcher, "prepare() gives every plan a launcher"
    return plan.launcher


def _check_dimensions(plan: LaunchPlan, shape: Shape) -> None:
    optional = dict(plan.launcher.block_sizes).values() if plan.launcher else ()
    if not set(plan.dimensions) <= shape.keys() <= {*plan.dimensions, *optional}:
        names = ", ".join(plan.dimensions) or "none"
        raise InputError(f"The shape {format_shape(shape)} does not match the kernel's dimensions, which are: {names}.")


def _require(holds: Number, text: str, shape: Shape) -> None:
    if not holds:
        cause = f"The kernel runs only where `{text}`, which {format_shape(shape)} breaks."
        raise InputError(cause, "Use another shape.")


def geometry_fault(geometry: LaunchConfig) -> str | None:
    """Why CUDA would refuse it for any kernel."""
    sizes = zip(GEOMETRY_NAMES, geometry.grid + geometry.block, hardware.MAX_GRID + hardware.MAX_BLOCK, strict=True)
    faults = [f"{name} must be from 1 to {limit}" for name, size, limit in sizes if not 1 <= size <= limit]
    if math.prod(geometry.block) > MAX_BLOCK_THREADS:
        faults.append(_TOO_MANY_THREADS)
    if geometry.shared_bytes < 0:
        faults.append("shared bytes cannot be negative")
    if (cluster := geometry.attributes.cluster) and not divides(cluster, geometry.grid):
        faults.append("the grid must be a multiple of the cluster")
    return next(iter(faults), None)


def divides(cluster: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    return all(size > 0 and blocks % size == 0 for blocks, size in zip(grid, cluster, strict=True))


def _checked(geometry: LaunchConfig, shape: Shape) -> LaunchConfig:
    if fault := geometry_fault(geometry):
        error = BlockSizeError if fault is _TOO_MANY_THREADS else InputError
        raise error(f"At {format_shape(shape)} the launch is {geometry}, but {fault}.")
    return geometry


def _grown(buffer: Buffer, plan: LaunchPlan, shape: Shape, geometry: LaunchConfig) -> Buffer:
    """An upper bound, if the extent follows the grid or at most the square of each dimension. A large one is taken to
    follow some size, and not small settings alone."""
    sized_at = plan.sized_at
    ratios = {name: shape[name] / known for name, known in sized_at.items()}
    growth = math.prod(max(ratio, 1) for ratio in ratios.values()) ** 2
    if int(buffer.extent) * buffer.element.size > _SMALL_BYTES:
        growth *= min(max((ratios[name] for name in ratios if sized_at[name] > _LARGEST_SETTING), default=1), 1)
    growth = max(growth, math.prod(geometry.grid) / math.prod(run_launcher(_launcher(plan), sized_at)[0].grid))
    if growth <= 1 or buffer.symbol or (buffer.texture and buffer.texture.kind != "linear"):
        return buffer
    # Given contents must stay where they are relative to the pointer.
    added = 0 if buffer.given else int(buffer.lead) * (math.ceil(growth) - 1)
    items = math.ceil(int(buffer.extent) * growth) + added
    return buffer.model_copy(update={"extent": str(items), "lead": str(int(buffer.lead) + added)})


def _allocation(buffer: Buffer, values: Mapping[str, Number], shape: Shape, may_be_empty: bool) -> Allocation:
    items = evaluate(buffer.extent, values)
    axes = tuple(int(evaluate(axis, values)) for axis in buffer.axes)
    if may_be_empty and items <= 0 and not buffer.symbol:
        return Allocation(name=buffer.name, element=buffer.element, count=0, alignment=buffer.alignment)
    size = items * buffer.lanes * buffer.element.size
    if items != int(items) or min(axes, default=1) < 1 or not 1 <= size <= _MAX_BYTES:
        raise InputError(
            f"At {format_shape(shape)}, `{buffer.name}` would hold `{buffer.extent}` = {items} items.",
            "Use another shape, or correct the extent with `// kopt: arg`.",
        )
    bounds = None
    if buffer.values:
        bounds = (evaluate(buffer.values.low, values), evaluate(buffer.values.high, values))
        if bounds[1] < bounds[0] + (not buffer.element.is_float):
            raise InputError(f"At {format_shape(shape)}, `{buffer.name}` has no valid value: its range is {bounds}.")
    return Allocation(
        name=buffer.name,
        element=buffer.element,
        count=int(items) * buffer.lanes,
        alignment=buffer.alignment,
        values=bounds,
        integer_lanes=tuple(lane in buffer.integer_lanes for lane in range(buffer.lanes) if buffer.integer_lanes),
        offsets=bool(buffer.values and buffer.values.offsets),
        distinct=bool(buffer.values and buffer.values.distinct),
        symbol=buffer.symbol,
        axes=axes,
        lead=int(evaluate(buffer.lead, values)) * buffer.lanes,
        given=buffer.given if buffer.given and buffer.given.shape in (None, shape) else None,
        captured=next((each for each in buffer.captured if each.shape in (None, shape)), None),
        holds_pointers=buffer.holds_pointers,
        texture=buffer.texture,
    )


def _argument(argument: Slot | StructSlots, values: Mapping[str, Number]) -> Argument:
    if isinstance(argument, Slot):
        return _slot(argument, values)
    return Struct(size=argument.size, fields=tuple((slot.offset, _slot(slot, values)) for slot in argument.fields))


def _slot(slot: Slot, values: Mapping[str, Number]) -> Pointer | Value:
    if slot.element is None or slot.value is None:
        return Pointer(buffer=slot.value, offset=slot.shift)
    value = evaluate(slot.value, values)
    if slot.element.is_float:
        return Value(element=slot.element, value=float(value))
    if slot.element is Element.BOOL:
        return Value(element=slot.element, value=int(bool(value)))
    span = 2 ** (8 * slot.element.size)
    low = -span // 2 if slot.element.startswith("i") else 0
    # The launcher's words are signed, so the upper half of a 64-bit unsigned value arrives negative.
    value = value % span if slot.element is Element.U64 and -span // 2 <= value < 0 else value
    if not low <= value < low + span:
        raise InputError(f"`{slot.name}` = {value} does not fit the kernel's {slot.element}.", "Use a smaller shape.")
    return Value(element=slot.element, value=int(value))


class LaunchDemand(NamedTuple):
    """What the host asks of CUDA at one shape."""

    geometry: LaunchConfig
    opt_in: int


def request_of(build: Build, shape: Shape) -> LaunchDemand:
    """Raises `InputError` where the launch's arithmetic has no value."""
    if build.operator:
        return LaunchDemand(steps_of(build, bind_plan(build.plan, shape, may_be_empty=True)), 0)
    geometry, values = run_launcher(launcher_of(build), shape)
    return LaunchDemand(geometry, int(values.get(OPT_IN, 0)))
