"""Finds what a build variant compiles to the same code and launch as another build, and so need not run again."""

from kopt_daemon.core.build import Build, CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.outcome import Outcome
from kopt_daemon.core.shape import Shape
from kopt_daemon.core.source import Project
from kopt_daemon.ptx.traits import device_ptx
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.targets.cuda.candidate import prepare_candidate
from kopt_daemon.targets.cuda.operators import without_lines
from kopt_daemon.workload.binding import LaunchDemand, launcher_of, request_of
from kopt_daemon.workload.buffers import probe_shapes


def as_compiled(original: CompiledKernel, candidate: CompiledKernel, project: Project) -> list[object] | None:
    """The code and launches of both sides with the project's flags. They are built under the usual plans, since
    planning takes far longer. None if those do not fit."""
    kernel = counterpart(original.kernel.model_copy(update={"project": project}), original.source)
    if kernel is None or candidate.builds[0].operator:
        return None
    planned, found = original.model_copy(update={"project": project, "kernel": kernel}), list[object]()
    for side in (original, candidate):
        built = prepare_candidate(planned, side.source.text, side.source.others)
        if isinstance(built, Outcome) or built.builds[0].operator:
            return None
        for build in built.builds:
            # Those parts follow from the code, but for kopt's own entries.
            launcher = launcher_of(build).model_dump(exclude={"ptx": True, "call": {"device"}})
            demands = [_demand(build, shape) for shape in probe_shapes(build.plan)]
            found.append((without_lines(device_ptx(build)), build.program.flags, launcher, demands))
    return found


def _demand(build: Build, shape: Shape) -> LaunchDemand | None:
    try:
        return request_of(build, shape)
    except InputError:
        return None


def without_repeats(
    before: CompiledKernel, after: CompiledKernel, usual: tuple[CompiledKernel, CompiledKernel]
) -> tuple[CompiledKernel, CompiledKernel]:
    """Leaves out the later builds whose code, launch and plan the usual trial has on both sides. A condition in a
    template often bears on few of its instances."""

    def behaviour(build: Build) -> object:
        launchers = (launcher_of(build), build.plan.launcher)
        own, stated = (each and each.model_copy(update={"ptx": without_lines(each.ptx)}) for each in launchers)
        plan = build.plan.model_copy(update={"launcher": stated})
        return without_lines(build.binary.ptx), build.program.flags, own, plan

    if after.builds[0].operator:
        return before, after
    verified = [tuple(map(behaviour, pair)) for pair in zip(*(side.builds for side in usual), strict=True)]
    first, *later = zip(before.builds, after.builds, strict=True)
    kept = [first, *(pair for pair in later if tuple(map(behaviour, pair)) not in verified)]
    originals, candidates = zip(*kept, strict=True)
    return before.model_copy(update={"builds": originals}), after.model_copy(update={"builds": candidates})
