"""Rules about how a line uses global and shared memory.

Predictions come from the addresses that the threads of a warp compute, and measurements from ncu's counters.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, dropwhile, islice
from typing import Literal

from kopt_daemon.core.counters import InstructionCounters
from kopt_daemon.core.finding import Finding, WastefulAccess
from kopt_daemon.core.launch import Value
from kopt_daemon.core.shape import format_shape
from kopt_daemon.diagnosis import metrics
from kopt_daemon.diagnosis.access_patterns import AccessPattern, trace_patterns
from kopt_daemon.diagnosis.evidence import ATOMICS, GLOBAL_STALLS, SHARED_STALLS, STORES, Evidence, StaticEvidence
from kopt_daemon.diagnosis.rules.findings import access_message, measured, pad_tile, predicted

_PREDICTED_WASTE = 2.0
_SEVERE = 4.0
_FEWEST_SECTORS = 4
_NUDGES = (32, 96, 160, 224, 352, 416, 544, 608)
_MEASURED_WASTE = 1.5
"""Cost over the ideal. A row that merely starts off a sector's edge, at 5 sectors for 4, stays below it."""
_CONTENDED = 0.35
_COALESCING_FIX = (
    "Make neighbouring threads (threadIdx.x) touch neighbouring addresses: swap the thread-to-data mapping, or stage "
    "the data through a shared-memory tile."
)
_BANK_FIX = "Pad the array's rows by one element, or swizzle the index, so that a warp's threads use different banks."


def predict_wasteful_accesses(static: StaticEvidence) -> Iterator[Finding]:
    """One finding for the worst access to each kind of memory on a line."""
    patterns = trace_patterns(static, static.launch)
    worst: dict[tuple[int, bool], AccessPattern] = {}
    for pattern in sorted(patterns, key=lambda each: (_depth(static, each), each.cost - each.ideal)):
        if pattern.cost >= _PREDICTED_WASTE * pattern.ideal and (pattern.is_shared or pattern.cost >= _FEWEST_SECTORS):
            worst[pattern.line, pattern.is_shared] = pattern
    found = list(worst.values())
    deepest = max((_depth(static, pattern) for pattern in patterns), default=0)
    for pattern, stride in zip(found, _name_strides(static, found), strict=True):
        ratio, kind = pattern.cost / pattern.ideal, pattern.site.kind
        cost, ideal = (round(ratio), 1) if pattern.is_shared else (round(pattern.cost), round(pattern.ideal))
        access = WastefulAccess(kind=kind, is_shared=pattern.is_shared, cost=cost, ideal=ideal, stride=stride)
        is_hot = ratio >= _SEVERE and _depth(static, pattern) >= min(deepest, 1)
        yield predicted(
            "bank-conflict" if pattern.is_shared else "uncoalesced-access",
            pattern.line,
            "warning" if is_hot else "info",
            access_message(access),
            f"addresses traced at {format_shape(static.launch.shape)}, block {static.launch.geometry.block}",
            _BANK_FIX if pattern.is_shared else _COALESCING_FIX,
            access=access,
            quick_fix=pad_tile(static, pattern) if pattern.is_shared else None,
        )


def _depth(static: StaticEvidence, pattern: AccessPattern) -> int:
    return static.kernel.graph.block_of[pattern.site.index].depth


def _name_strides(static: StaticEvidence, patterns: Sequence[AccessPattern]) -> list[str | None]:
    """Equal sizes look alike, so a second trace nudges each by a different amount and sees which a stride follows."""
    arguments = list(static.launch.arguments)
    sizes: dict[str, tuple[int, int]] = {}
    largest = max((pattern.stride or 0 for pattern in patterns), default=0)
    for place, (parameter, argument) in enumerate(zip(static.prepared.kernel.parameters, arguments, strict=False)):
        if isinstance(argument, Value) and not argument.element.is_float and argument.value > 1:
            after = int(argument.value) + _NUDGES[len(sizes) % len(_NUDGES)]
            sizes[parameter.name] = (int(argument.value), after)
            arguments[place] = Value(element=argument.element, value=after)
    nudged: dict[int, int | None] = {}
    if any(before <= largest for before, _ in sizes.values()):
        launch = static.launch.model_copy(update={"arguments": tuple(arguments)})
        nudged = {pattern.site.index: pattern.stride for pattern in trace_patterns(static, launch)}
    return [_spell(each.stride, nudged.get(each.site.index), sizes) if each.stride else None for each in patterns]


def _spell(stride: int, nudged: int | None, sizes: dict[str, tuple[int, int]]) -> str:
    for names in (names for count in (1, 2, 3) for names in combinations_with_replacement(sizes, count)):
        before, after = (math.prod(sizes[name][side] for name in names) for side in (0, 1))
        factor = stride // before
        if (stride, nudged) == (factor * before, factor * after):
            return f"`{' * '.join(names if factor == 1 else (str(factor), *names))}`"
    return str(stride)


def uncoalesced_accesses(evidence: Evidence) -> Iterator[Finding]:
    total = sum(each.sectors for each in evidence.instructions)
    waiting = evidence.stall_share(GLOBAL_STALLS)
    explained = ATOMICS if _global_contention(evidence) else ()
    scattered = evidence.by_line(
        lambda each: each.sectors >= _MEASURED_WASTE * each.ideal_sectors > 0 and each.opcode not in explained
    )
    for line, accesses in scattered.items():
        worst = max(accesses, key=lambda each: each.sectors - each.ideal_sectors)
        excess = sum(each.sectors - each.ideal_sectors for each in accesses)
        cost, ideal = (round(sectors / _live_requests(worst)) for sectors in (worst.sectors, worst.ideal_sectors))
        access = WastefulAccess(kind=_kind(worst), is_shared=False, cost=max(cost, ideal + 1), ideal=ideal)
        yield measured(
            "uncoalesced-access",
            line,
            excess / total * waiting,
            access_message(access),
            f"{excess:,} of the kernel's {total:,} sectors are excess from this line{_origin(worst)}; "
            f"warps wait on global memory {waiting:.0%} of the time",
            _COALESCING_FIX,
            access=access,
        )


def bank_conflicts(evidence: Evidence) -> Iterator[Finding]:
    total = sum(each.wavefronts for each in evidence.instructions)
    cycles = evidence.counters.metrics.get(metrics.CYCLES, 0.0) * evidence.facts.multiprocessors
    # A wavefront holds the banks for a cycle; a kernel short of warps pays for the wait instead.
    weight = max(min(total / cycles, 1.0) if cycles else 0.0, evidence.stall_share(SHARED_STALLS))
    for line, accesses in evidence.by_line(lambda each: _is_serialized(each) and each.opcode not in ATOMICS).items():
        worst = max(accesses, key=lambda each: each.wavefronts - each.ideal_wavefronts)
        excess = sum(each.wavefronts - each.ideal_wavefronts for each in accesses)
        ways = round(worst.wavefronts / worst.ideal_wavefronts)
        access = WastefulAccess(kind=_kind(worst), is_shared=True, cost=ways)
        yield measured(
            "bank-conflict",
            line,
            excess / total * weight,
            access_message(access),
            f"{excess:,} of the kernel's {total:,} shared-memory wavefronts are excess from this line{_origin(worst)}",
            _BANK_FIX,
            access=access,
        )


def atomic_contention(evidence: Evidence) -> Iterator[Finding]:
    atomics = evidence.by_line(_is_global_atomic)
    total = sum(each.sectors for accesses in atomics.values() for each in accesses)
    if busy := _global_contention(evidence):
        for line, accesses in atomics.items():
            yield measured(
                "atomic-contention",
                line,
                busy * sum(each.sectors for each in accesses) / total,
                "Threads queue at this atomic: too many of them update the same few addresses.",
                f"{sum(each.working_lanes for each in accesses):,} updates{_origin(accesses[0])}; "
                f"atomics are queued {busy:.0%} of the time",
                "Accumulate in registers or shared memory first, and issue one global atomic per block and address.",
            )


def repeated_atomics(evidence: Evidence) -> Iterator[Finding]:
    """Contention that shows as repeats: passes through shared memory, or rounds of a compare-and-swap loop."""
    explained = evidence.by_line(_is_global_atomic) if _global_contention(evidence) else {}
    for line, accesses in evidence.by_line(lambda each: each.requests and each.opcode in ATOMICS).items():
        repeats = max(_repeats(each, evidence.instructions) for each in accesses)
        if repeats >= _MEASURED_WASTE and line not in explained:
            yield measured(
                "atomic-contention",
                line,
                evidence.line_share(line) * (1 - 1 / repeats),
                "Threads take turns at this atomic: they update the same address or bank.",
                f"{repeats:.1f} rounds a request where one would do{_origin(accesses[0])}",
                "Combine a warp's values with shuffles first, or give each warp its own copy.",
            )


def _repeats(atomic: InstructionCounters, instructions: Sequence[InstructionCounters]) -> float:
    if ".CAS" not in atomic.text:
        return atomic.wavefronts / max(atomic.ideal_wavefronts, 1)
    # The code after the loop's branch runs once for each entry into the loop.
    following = dropwhile(lambda each: each.offset < atomic.offset or each.opcode != "BRA", instructions)
    entries = [each.requests for each in islice(following, 1, 3) if each.requests]
    return atomic.requests / min(entries, default=atomic.requests)


def _global_contention(evidence: Evidence) -> float:
    """The share of the time that goes to queueing at global atomics, or 0. One hot L2 slice hides in any average."""
    busy = evidence.fraction(metrics.BUSIEST_ATOMIC_UNIT)
    if busy is None:
        busy = sum(map(evidence.line_share, evidence.by_line(_is_global_atomic))) * (1 - evidence.busiest)
    return busy if busy >= _CONTENDED else 0.0


def narrow_accesses(evidence: Evidence) -> Iterator[Finding]:
    narrow = evidence.by_line(
        lambda each: 0 < each.bits < 32 and each.opcode in ("LDG", "STG") and each.sectors < 2 * each.ideal_sectors
    )
    total = sum(each.requests for each in evidence.instructions if each.sectors)
    for line, accesses in narrow.items():
        bits = min(each.bits for each in accesses)
        requests = sum(each.requests for each in accesses)
        yield measured(
            "narrow-access",
            line,
            evidence.line_share(line) * (1 - bits / 32),
            f"This {_kind(accesses[0])} moves {bits} bits a thread where one instruction can move 128.",
            f"{requests:,} of the kernel's {total:,} global requests{_origin(accesses[0])}",
            f"Handle {128 // bits} neighbouring elements per thread with one 16-byte access where the pointer is "
            "aligned, and keep a scalar path for the rest.",
        )


def _live_requests(access: InstructionCounters) -> int:
    """A request with every lane predicated off touches nothing, and must not dilute the average."""
    return max(min(access.requests, access.ideal_sectors), 1)


def _is_serialized(access: InstructionCounters) -> bool:
    return access.wavefronts >= _MEASURED_WASTE * access.ideal_wavefronts > 0


def _is_global_atomic(access: InstructionCounters) -> bool:
    return access.sectors > 0 and access.opcode in ATOMICS


def _kind(access: InstructionCounters) -> Literal["load", "store", "atomic"]:
    return "atomic" if access.opcode in ATOMICS else "store" if access.opcode in STORES else "load"


def _origin(access: InstructionCounters) -> str:
    return f" (in {access.place.header})" if access.place and access.place.header else ""
