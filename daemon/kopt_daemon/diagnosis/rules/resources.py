"""Rules about a launch as a whole: its overhead, its grid, its occupancy and its registers."""

import math
from collections.abc import Iterator, Sequence

from kopt_daemon.core.build import CompiledKernel, Resources
from kopt_daemon.core.counters import InstructionCounters
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.occupancy import Occupancy, occupancy
from kopt_daemon.core.shape import format_shape
from kopt_daemon.core.wording import counted, format_latency
from kopt_daemon.diagnosis import metrics
from kopt_daemon.diagnosis.evidence import GLOBAL_STALLS, Evidence, StaticEvidence
from kopt_daemon.diagnosis.rules.findings import measured, predicted

_MANY_SPILLED_BYTES = 64
_WORTH_FILLING_BYTES = 1 << 20
_LOW = 0.5
_MOST_SMS = 0.75
_SPILL_FIX = "Keep fewer values live (smaller tiles, less unrolling), or relax __launch_bounds__."
_GRID_FIX = (
    "Split the work further: give each row or item a warp or a block instead of a thread, or split a loop across "
    "blocks."
)


def predict_register_spills(prepared: CompiledKernel) -> Iterator[Finding]:
    resources = prepared.builds[0].binary.resources if prepared.builds else prepared.resources
    if resources and resources.spill_bytes:
        yield predicted(
            "register-spill",
            prepared.kernel.line,
            "warning" if resources.spill_bytes >= _MANY_SPILLED_BYTES else "info",
            f"Values spill to local memory: they do not fit in {resources.registers} registers a thread.",
            f"the compiler spills {resources.spill_bytes:,} bytes for {prepared.arch}",
            _SPILL_FIX,
        )


def predict_underfilled(static: StaticEvidence) -> Iterator[Finding]:
    arch, geometry, resources = static.prepared.arch, static.launch.geometry, static.binary.resources
    present = static.facts.for_arch(arch)
    allowed, limits = occupancy(present, resources, geometry), present.limits
    if not allowed.blocks:
        return
    sms = present.multiprocessors or limits.fewest_multiprocessors
    blocks, room = math.prod(geometry.grid), allowed.blocks * sms
    filled = allowed.fraction * blocks / room
    if blocks < _MOST_SMS * sms or (blocks < room / 2 and filled < 0.25):
        card = f"this card's {sms} SMs have" if present.multiprocessors else f"even a small {arch} card has"
        if static.launch.size >= _WORTH_FILLING_BYTES:
            yield predicted(
                "small-grid",
                static.prepared.kernel.line,
                "warning",
                f"The grid is too small: at {format_shape(static.launch.shape)} it has "
                f"{counted(blocks, 'block')}, where {card} room for {room:,}.",
                f"it fills {filled:.0%} of the warp slots of {sms} SMs",
                _GRID_FIX,
            )
    elif allowed.fraction <= (0.5 if allowed.limiter == "blocks" else 0.25):
        cause, fix = _limiting_resource(allowed, resources, geometry)
        yield predicted(
            "low-occupancy",
            static.prepared.kernel.line,
            # Large tiles often trade occupancy away on purpose; tiny blocks gain nothing by it.
            "warning" if allowed.limiter == "blocks" else "hint",
            f"At most {allowed.fraction:.0%} of each SM's warp slots can be in use: {cause}.",
            f"{allowed.warps} of {limits.max_warps} warps on {arch}",
            fix=fix,
        )


def launch_overhead(evidence: Evidence) -> Finding:
    floor = evidence.ceilings.launch_floor_us
    return measured(
        "launch-bound",
        evidence.kernel_line,
        floor / evidence.median_us,
        "At this shape the launch itself is most of the time, so changes to the kernel's code will hardly show.",
        f"{format_latency(evidence.median_us)}, where an empty kernel takes {format_latency(floor)}",
        "Give each launch more work, fuse it with a neighbour, or replay launches from a CUDA graph.",
    )


def underfilled(evidence: Evidence) -> Iterator[Finding]:
    """Too few warps to hide latency: `small-grid` if the grid has no more to give, else `low-occupancy`."""
    achieved = evidence.fraction(metrics.OCCUPANCY)
    if achieved is None:
        return
    blocks, sms = math.prod(evidence.launch.geometry.grid), evidence.facts.multiprocessors
    capacity = max(evidence.occupancy.blocks, 1) * sms
    idle = 1 - evidence.busiest
    if blocks < _MOST_SMS * sms or (blocks < _LOW * capacity and achieved < _LOW):
        spread = (
            f"{sms - blocks} of the {sms} SMs get none" if blocks < sms else f"{sms} SMs have room for {capacity:,}"
        )
        yield measured(
            "small-grid",
            evidence.kernel_line,
            (1 - blocks / capacity) * idle,
            f"The grid is too small for this card: it has {counted(blocks, 'block')}, and {spread}.",
            f"occupancy {achieved:.0%} on the SMs in use; the busiest unit is at {evidence.busiest:.0%}",
            _GRID_FIX,
        )
    elif achieved < _LOW and idle > 0.4:
        cause, fix = _occupancy_cause(evidence, achieved, blocks / capacity)
        yield measured(
            "low-occupancy",
            evidence.kernel_line,
            (1 - achieved) * idle,
            f"Only {achieved:.0%} of each SM's warp slots are in use, too few to hide latency: {cause}.",
            f"the launch allows {evidence.occupancy.fraction:.0%}; the busiest unit is at {evidence.busiest:.0%}",
            fix,
        )


def _occupancy_cause(evidence: Evidence, achieved: float, waves: float) -> tuple[str, str]:
    allowed, geometry = evidence.occupancy, evidence.launch.geometry
    threads = math.prod(geometry.block)
    if achieved < 0.6 * allowed.fraction and waves > 4:
        cause = f"blocks of {threads} threads end faster than new ones start, or their warps end unevenly"
        return cause, "Give each block more work: more threads, and several elements per thread."
    if achieved < 0.6 * allowed.fraction:
        return "few blocks are left running for much of the time", "Split the work into more, evenly sized blocks."
    return _limiting_resource(allowed, evidence.resources, geometry)


def register_spills(evidence: Evidence) -> Iterator[Finding]:
    local = evidence.by_line(lambda each: each.requests and each.opcode in ("LDL", "STL"))
    if not local:
        return
    by_line = {line: _requests(accesses) for line, accesses in local.items()}
    requests = sum(by_line.values())
    of_memory = requests / (requests + _requests([each for each in evidence.instructions if each.sectors]))
    resources = evidence.resources
    if resources.spill_bytes:
        message = f"Values spill to local memory here: they do not fit in {resources.registers} registers a thread."
        fix = _SPILL_FIX
    else:
        message = "An array lives in local memory, not in registers, because its index is not known at compile time."
        fix = "Unroll the loops that index it, or move it to shared memory."
    yield measured(
        "register-spill",
        max(by_line, key=by_line.__getitem__),
        max(of_memory * evidence.stall_share(GLOBAL_STALLS), requests / _requests(evidence.instructions)),
        message,
        f"{requests:,} local loads and stores, {of_memory:.0%} of the kernel's requests to memory",
        fix,
    )


def _requests(instructions: Sequence[InstructionCounters]) -> int:
    return sum(each.requests for each in instructions)


def _limiting_resource(allowed: Occupancy, resources: Resources, geometry: LaunchConfig) -> tuple[str, str]:
    """What limits occupancy, as a clause, and the fix."""
    fit = f"let only {counted(allowed.blocks, 'block')} fit"
    if allowed.limiter == "registers":
        fix = "Keep fewer values live, or cap registers with __launch_bounds__."
        return f"{resources.registers} registers a thread {fit}", fix
    if allowed.limiter == "shared memory":
        size = (resources.shared_bytes + geometry.shared_bytes) / 1024
        return f"{size:.0f} KiB of shared memory a block {fit}", "Use smaller tiles, or more threads for each tile."
    threads = math.prod(geometry.block)
    return f"an SM holds only {allowed.blocks} blocks of {threads} threads", "Use blocks of 128 to 512 threads."
