"""Measures which changed code ran, by replaying the cases that passed on a build with probes."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from kopt_daemon.core.build import Binary, Build, CompiledKernel, Program
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import NAME
from kopt_daemon.core.outcome import Coverage, MissedLine
from kopt_daemon.core.plan import Launcher, Slot
from kopt_daemon.core.source import Kernel
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.ptx.comparisons import comparisons_of
from kopt_daemon.source.preprocessing.expansion import SourceLine
from kopt_daemon.targets.cuda.cases.steering import Steering
from kopt_daemon.targets.cuda.coverage.instrumentation import (
    COUNTERS,
    Instrumented,
    ProbedStatement,
    instrument,
    live_probes,
)
from kopt_daemon.targets.cuda.runner.buffers import page_offsets
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS
from kopt_daemon.targets.cuda.verification import Verifier, geometry_in, reseeded
from kopt_daemon.workload.binding import host_run, launcher_of
from kopt_daemon.workload.steps import HostRun

_GEOMETRY = tuple(
    (f"{size}.{axis}", f"{index}.{axis}")
    for size, index in (("gridDim", "blockIdx"), ("blockDim", "threadIdx"))
    for axis in "xyz"
)
_FIRST_OUTPUT = len(_GEOMETRY) + 2
"""A launcher stores the geometry and the shared bytes, and then a tag and a value for each output."""


def launch_facts(build: Build, kernel: Kernel) -> tuple[str, ...]:
    assert build.plan.launcher
    if build.operator or (build.plan.sequence and not build.launcher):  # Their kernels take other arguments.
        return ()
    geometry = _constants(build.launcher or build.plan.launcher)
    facts = [
        f"{size} == {geometry[word]} && {index} < {geometry[word]}" if word in geometry else f"{index} < {size}"
        for word, (size, index) in enumerate(_GEOMETRY)
    ]
    slots = zip(kernel.parameters, build.plan.arguments, strict=False)
    named = {each.name: slot for each, slot in slots if each.name and isinstance(slot, Slot) and "&" not in each.type}
    facts += _about_arguments(build, named)
    return tuple(part for fact in facts for part in (fact.split(" && ") if "||" not in fact else [fact]))


def _constants(launcher: Launcher) -> dict[int, int]:
    return comparisons_of(launcher.ptx, launcher.entry).constant_stores()


def _about_arguments(build: Build, slots: dict[str, Slot]) -> Iterator[str]:
    plan = build.plan
    assert plan.launcher
    words = _constants(plan.launcher)
    fixed = {name: words.get(_FIRST_OUTPUT + 2 * index) for index, name in enumerate(plan.launcher.outputs)}
    alignments = {buffer.name: buffer.alignment for buffer in plan.buffers if buffer.lead == "0" and not buffer.texture}
    dimensions: dict[str, str] = {}
    for name, slot in slots.items():
        if slot.value is None:
            yield f"{name} == nullptr"
        elif slot.element is None:
            if slot.value in alignments and not slot.shift:
                yield f"(size_t){name} % {alignments[slot.value]} == 0"
        elif slot.value in plan.dimensions:
            dimensions[slot.value] = name
        elif not slot.element.is_float:
            value = int(slot.value) if re.fullmatch(r"-?\d+", slot.value) else fixed.get(slot.value)
            yield from [f"(long long){name} == {value}"] if value is not None else []
    for assumption in plan.assumptions:
        if "//" not in assumption and set(re.findall(rf"\b{NAME}", assumption)) <= dimensions.keys():
            yield re.sub(rf"\b{NAME}", lambda match: dimensions[match[0]], assumption)


Compiler = Callable[[Program, str], Awaitable[Binary | None]]
"""Builds a program for an architecture, or for `cpu`."""

_FIRST_CASES = 4
_FULL_OCCUPANCY_REGISTERS = 32
_ATTEMPTS, _MOST_TARGETS = 24, 6
_NEVER_RAN = "no case reached this new code"
_NEVER_RAN_BEFORE = "no case reached this line of the original, which the candidate changes or drops"
_IN_LIBRARY = "kopt cannot see whether a library's kernel takes this branch"
_NO_PROBES = "kopt could not build this code with coverage probes"
_unfinished: set[asyncio.Task[Any]] = set()


@dataclass
class ChangedCode:
    """The statements of one build that the other side of the trial lacks, and that build with probes."""

    build: Build
    probed: Instrumented
    statements: list[ProbedStatement]
    binary: Binary | None
    compiler: Compiler

    async def live(self, idle: Iterable[Binary]) -> frozenset[int]:
        """Outside the `idle` kernels. The CPU device's compiler proves nothing, so NVRTC is asked there too."""
        has_ptx = self.binary and self.binary.ptx
        binary = self.binary if has_ptx else await self.compiler(self.probed.program, self.build.binary.arch)
        if binary is None:
            return frozenset(range(self.probed.probes))
        ptx = binary.ptx
        for each in idle:
            ptx = re.sub(rf"(?s)\.entry\s+{re.escape(each.entry)}\s*\(.*?(?=\.entry\s|\.func\s|\Z)", "", ptx)
        return live_probes(ptx)


class ProbedBuilds:
    """Compiles both sides of a trial with probes. That needs no device, so it can overlap with the cases."""

    def __init__(
        self, original: CompiledKernel, candidate: CompiledKernel, compiler: Compiler, *, on_gpu: bool
    ) -> None:
        self._sides, self._compiler, self._on_gpu = (original, candidate), compiler, on_gpu
        self._tasks: list[asyncio.Task[tuple[ChangedCode, ChangedCode]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Cancelling would kill a compile worker, which costs more than letting it finish.
        for task in self._tasks:
            _unfinished.add(task)
            task.add_done_callback(_forget)

    def start(self) -> None:
        count = len(self._sides[0].builds)
        self._tasks = self._tasks or [asyncio.create_task(self._compile(index)) for index in range(count)]

    async def of_build(self, index: int) -> tuple[ChangedCode, ChangedCode]:
        """The original's side, then the candidate's."""
        self.start()
        return await asyncio.shield(self._tasks[index])

    def _instrument(self, index: int) -> list[Instrumented]:
        builds = ((side.builds[index], side.kernel) for side in self._sides)
        return [instrument(build.program, build.binary.arch, launch_facts(build, kernel)) for build, kernel in builds]

    async def _compile(self, index: int) -> tuple[ChangedCode, ChangedCode]:
        original, candidate = (side.builds[index] for side in self._sides)
        before, after = await asyncio.to_thread(self._instrument, index)
        # Where the original stops with an error, nothing is owed, and no case that passes could get there.
        may_trap = any(statement.traps for statement in before.statements)

        async def side(build: Build, own: Instrumented, other: Instrumented, is_new: bool) -> ChangedCode:
            # Where only a library's kernels run, the kernel's text is left and does nothing.
            is_replaced = not is_new and candidate.operator and candidate.instance not in candidate.operator.binaries
            # A sequence's statements are not the same once no launch ends between them.
            kept = {statement.key for statement in other.statements if not (is_replaced or original.plan.sequence)}
            changed = [each for each in own.statements if each.key not in kept]
            changed = [each for each in changed if not (may_trap and each.traps and each.guards)]
            # What the original does unconditionally has run in every case.
            changed = [each for each in changed if each.guards or is_new]
            arch = build.binary.arch if self._on_gpu else "cpu"
            binary = await self._compiler(_fitted(own.program, build), arch) if changed else None
            binary = binary and binary.model_copy(update={"library": build.binary.library})
            return ChangedCode(build, own, changed, binary, self._compiler)

        return await asyncio.gather(side(original, before, after, False), side(candidate, after, before, True))


def _fitted(probed: Program, build: Build) -> Program:
    """All blocks of a cooperative launch must be on the GPU at once, so its probes may cost no registers."""
    operator = build.operator
    if not ("Cooperative" in operator.host.program.text if operator else launcher_of(build).attributes.cooperative):
        return probed
    most = min(each.resources.registers for each in (build.binary, *(operator.binaries.values() if operator else ())))
    flags = (each for each in probed.flags if "maxrregcount" not in each)
    return probed.model_copy(update={"flags": (*flags, f"--maxrregcount={max(most, _FULL_OCCUPANCY_REGISTERS)}")})


def _forget(task: asyncio.Task[Any]) -> None:
    _unfinished.discard(task)
    if not task.cancelled():
        task.exception()  # Whoever needed its result has had the error.


class CoverageMeter:
    """One side of one verifier's trial."""

    def __init__(self, verifier: Verifier, code: ChangedCode) -> None:
        self._verifier, self._code = verifier, code
        self.waiting = list(code.statements)
        """The changed statements that have not run, and that may be able to."""
        self.reached: list[ProbedStatement] = []
        self.witnesses: list[Case] = []
        """The cases that were the first to reach something."""

    async def measure(self, idle: Collection[Binary] = ()) -> None:
        """Replays the cases that passed, and then verifies new ones that aim at what is left.

        `idle` kernels are reported as a whole.
        """
        if self._code.binary is None:
            return
        # The probed build assumes the planned launch's facts, which a stand-in may break.
        passed = sorted((case for case in self._verifier.passed if not case.is_stand_in), key=lambda case: case.timed)
        await self._replay(passed[:_FIRST_CASES])
        if not self.waiting:
            return
        live = await self._code.live(idle)
        self.waiting = [each for each in self.waiting if each.probe in live]
        await self._replay(passed[_FIRST_CASES:])
        for target in list({each.probe: each for each in self.waiting}.values())[:_MOST_TARGETS]:
            await self._steer(target)

    async def _steer(self, target: ProbedStatement) -> None:
        verifier = self._verifier
        for steering in Steering.each_kernel(verifier.baseline, self._code.build):
            async for aimed in steering.towards(target.guards, _ATTEMPTS if target in self.waiting else 0):
                verifier.runner.use_candidate(verifier.candidate.runnable)
                if verified := await verifier.check(reseeded(aimed)):
                    await self._replay([verified.case])
                if target not in self.waiting:
                    return

    async def _replay(self, cases: Iterable[Case]) -> None:
        shape_search, code = self._verifier.baseline.shape_search, self._code
        runner, size = shape_search.runner, code.probed.probes
        runner.use_candidate(code.binary)
        for case in cases:
            if not self.waiting:
                break
            try:
                arguments = await shape_search.with_inputs_held(case), geometry_in(code.build, case)
                flags = await runner.call(ORIGINAL_SECONDS, RunnerServer.read_after, *arguments, COUNTERS, size)
            except (KernelFaultError, MemoryError, InputError):
                continue  # What only this case reaches then stays missed.
            if newly := [each for each in self.waiting if flags[each.probe]]:
                self.reached += newly
                self.waiting = [each for each in self.waiting if not flags[each.probe]]
                self.witnesses.append(case)

    @property
    def has_probes(self) -> bool:
        return self._code.binary is not None


def summarize(meters: Sequence[tuple[CoverageMeter, CoverageMeter]], instances: Sequence[str]) -> Coverage:
    """`meters` has the original's and the candidate's for each of `instances`. Code must run in each instance that
    has it, though at any one of that instance's launches."""
    ran: set[SourceLine] = set()
    missed: dict[tuple[bool, SourceLine], str] = {}
    for instance in dict.fromkeys(instances):
        own = [pair for pair, name in zip(meters, instances, strict=True) if name == instance]
        where = f" in `{instance}`" if len(set(instances)) > 1 else ""
        for is_new, why in ((True, _NEVER_RAN), (False, _NEVER_RAN_BEFORE)):
            sides = [pair[is_new] for pair in own]
            reached = {statement for meter in sides for statement in meter.reached}
            ran.update(*(statement.places for statement in reached if is_new))
            for meter in sides:
                for place in (place for each in meter.waiting if each not in reached for place in each.places):
                    missed.setdefault((is_new, place), (why if meter.has_probes else _NO_PROBES) + where)
    new = {place for is_new, place in missed if is_new}
    # A rewritten branch is missed on both sides. The candidate's lines are the ones to act on.
    shown = sorted((place, why) for (is_new, place), why in missed.items() if is_new or not new)
    return Coverage(
        lines=len(ran | new),
        reached=len(ran - new),
        missed=tuple(MissedLine(file=at.path, line=at.line, why=why, of_original=not new) for at, why in shown),
        instances=tuple(dict.fromkeys(instances)),
    )


def _host_runs(verifier: Verifier) -> list[HostRun]:
    return [host_run(verifier.candidate, case.launch, page_offsets(case)) for case in verifier.passed]


def idle_kernels(verifier: Verifier) -> dict[str, Binary]:
    """Those of an operator's own that no case has launched."""
    if not (operator := verifier.candidate.operator):
        return {}
    launched = {step.instance for run in _host_runs(verifier) for step in run.steps.launches}
    return {name: binary for name, binary in operator.binaries.items() if name not in launched}


def missed_by_host(verifier: Verifier, idle: Collection[str], kernel: Kernel) -> list[MissedLine]:
    """Each branch of an operator's host code must have run at each of its launches, and so must each of its kernels."""
    if not (operator := verifier.candidate.operator):
        return []
    ran = {probe for run in _host_runs(verifier) for probe in run.trace.probes}
    missed = [
        MissedLine(
            file=each.file, line=each.line, why=_IN_LIBRARY if each.is_on_device else _NEVER_RAN, by_dispatch=True
        )
        for each in operator.branches
        if each.probe not in ran
    ]
    whys = (f"no case launched `{name}`" for name in sorted(idle))
    return [*missed, *(MissedLine(file=kernel.file, line=kernel.line, why=why, by_dispatch=True) for why in whys)]
