"""Calls a launch that is cut out with many inputs, to find its instances and what each number of a launch follows."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import NamedTuple

from kopt_daemon.core.expression import Number
from kopt_daemon.workload.recording.host_process import HostProcess, HostTrace
from kopt_daemon.workload.recording.launcher_call import LauncherRun, SeenLaunch, call_launcher

_MOST_INSTANCES = 64
_MOST_LEADS = 8
"""Inputs that launch nothing, from which the search goes on."""
_LARGE = 1 << 30
RESOURCES = -1
"""In place of an input's index: the kernel's registers and shared memory, which occupancy queries read."""

Inputs = tuple[Number, ...]


class ProbedInput(NamedTuple):
    start: Number
    others: tuple[Number, ...] | None
    """The values to try. None for an integer, which gets small and large ones, and those that the code compares."""
    is_free: bool
    """Whether it may be changed to reach another instance."""


class Variation(NamedTuple):
    changed: int
    inputs: Inputs
    seen: SeenLaunch | None
    is_compared: bool = False
    """The change reached a comparison."""


class Dependence(NamedTuple):
    inputs: tuple[int, ...]
    """Those that change the number."""
    is_copy: bool
    """It was always the one input's own value."""


@dataclass(eq=False)
class ProbedLaunch:
    """One instance's launch, and what becomes of it as each input changes alone."""

    inputs: Inputs
    seen: SeenLaunch
    variations: list[Variation] = field(default_factory=list)

    @cached_property
    def behaviour(self) -> int:
        return hash((self.inputs, self.seen, *self.variations))

    def dependence(self, read: Callable[[SeenLaunch], object], made: Callable[[Number], object]) -> Dependence:
        """`read` takes a number from a launch, and `made` gives what that would be if it were an input's value."""
        runs = [(each.changed, each.inputs, read(each.seen)) for each in self.variations if each.seen]
        own = read(self.seen)
        moving = tuple(dict.fromkeys(index for index, _, value in runs if value != own))
        pairs = [(self.inputs, own), *(run[1:] for run in runs)] if len(moving) == 1 and moving[0] > 0 else []
        return Dependence(moving, bool(pairs) and all(made(inputs[moving[0]]) == value for inputs, value in pairs))

    def limits(self) -> Iterator[tuple[int, Number | None, Number | None]]:
        """For each input that can prevent the launch: its least and greatest value, where those are known."""
        for index in dict.fromkeys(each.changed for each in self.variations if not each.seen and each.changed >= 0):
            tried = {each.inputs[index]: bool(each.seen) for each in self.variations if each.changed == index}
            good = [self.inputs[index], *(value for value in tried if tried[value])]
            low = min(good) if min(good) - 1 in tried or len(good) == 1 else None
            high = max(good) if max(good) + 1 in tried or len(good) == 1 else None
            yield index, low, high

    @cached_property
    def deciding(self) -> frozenset[int]:
        """The inputs that it branches on. Changing one at a time need not have shown all that they do."""
        return frozenset(each.changed for each in self.variations if each.is_compared or not each.seen)


@lru_cache(maxsize=256)
def probe_launches(
    processes: tuple[HostProcess, ...], cut: int, inputs: tuple[ProbedInput, ...], symbols: frozenset[str]
) -> list[ProbedLaunch] | str:
    """Those of the kernels with these symbols, or else a clause for how the code fails, if it does.

    Any later process says that the kernels take other resources.
    """
    found: dict[str, ProbedLaunch] = {}
    starts, failure, decided = [tuple(each.start for each in inputs)], "", set[int]()
    reached = set[str]()
    for start in starts:
        run = call_launcher(processes[0], cut, start)
        new = {name: ProbedLaunch(start, seen) for name, seen in run.launches.items() if name in symbols - found.keys()}
        found, reached, failure = found | new, reached | new.keys(), failure or run.failure
        decided.add(run.trace.decisions)
        call = partial(call_launcher, processes[0], cut)
        heavier = ((RESOURCES, start, call_launcher(each, cut, start)) for each in processes[1:])
        for index, changed, other in chain(_varied(call, inputs, start, run.trace), heavier):
            is_compared = index > 0 and other.trace.operands != run.trace.operands
            for name, probed in new.items():
                probed.variations.append(Variation(index, changed, other.launches.get(name), is_compared))
            unreached = (other.launches.keys() & symbols) - reached
            is_lead = not reached and other.trace.decisions not in decided and len(decided) < _MOST_LEADS
            if index >= 0 and inputs[index].is_free and (is_lead or (unreached and len(reached) < _MOST_INSTANCES)):
                starts.append(changed)
                reached |= unreached
                decided.add(other.trace.decisions)
    return list(found.values()) or failure or []


def _varied(
    call: Callable[[Inputs], LauncherRun], inputs: Sequence[ProbedInput], start: Inputs, trace: HostTrace
) -> Iterator[tuple[int, Inputs, LauncherRun]]:
    """Changes one input at a time. One that reaches a comparison is also tried around each constant of those."""
    near = [int(each) + step for each in sorted(trace.constants) if 0 <= each < _LARGE for step in (0, 1, -1)]
    for index, (given, value) in enumerate(zip(inputs, start, strict=True)):
        usual = (2 * value, value + 1, 1, _LARGE) if given.others is None else given.others
        is_compared = False
        for other in dict.fromkeys((*usual, *(each for each in near if given.others is None and each >= 0))):
            if other != value and (other in usual or is_compared):
                run = call(changed := (*start[:index], other, *start[index + 1 :]))
                is_compared |= run.trace.operands != trace.operands
                yield index, changed, run


def as_bytes(value: Number, size: int, is_real: bool) -> bytes:
    """What a kernel's parameter of that size holds after `kopt::input` made the value."""
    if is_real and size in (4, 8):
        return struct.pack("f" if size == 4 else "d", value)
    return ((int(value) % 2**64).to_bytes(8, "little") * (size // 8 + 1))[:size]
