"""One build for each of a kernel's instances and distinct launches, and the reason for each that gets none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kopt_daemon.core.build import (
    Build,
)
from kopt_daemon.core.device import CPU
from kopt_daemon.ptx.footprint import trace_footprint
from kopt_daemon.ptx.traits import Opcodes
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.launches.draft import PlanDraft
from kopt_daemon.source.launches.routes import RedundantError, Route, UnplannedError
from kopt_daemon.workload.capture.builds import Captured
from kopt_daemon.workload.extents.inference import Effort
from kopt_daemon.workload.planning import KernelCompiler, KernelError, Planner
from kopt_daemon.workload.shapes import ShapeSpace

MAX_INSTANCES = 64
MAX_REPEATS = 12
"""Launches of an instance that already has a build."""
_MAX_BUILDS_WITH_ITERATIONS = 6
_MAX_ROUTES = 48
"""Later routes are read only for a new instance."""
_MANY_ROUTES, _SAMPLES = 128, 6
_SMALL_BYTES = 1 << 20
_FIXED_BYTES = 1 << 32
"""A launch with no dimensions is left to the device, which says so if it is too large."""


class Skipped(NamedTuple):
    instance: str | None
    place: str
    error: UnplannedError
    route: Route | None = None


class Built(NamedTuple):
    builds: list[Build]
    drafts: dict[int, PlanDraft]
    """Those of the inferred builds, by index."""
    skipped: list[Skipped]


def build_routes(
    target: KernelCompiler, annotations: Annotations, routes: Sequence[Route], captured: Captured, is_guess: bool
) -> Built:
    """One build for each instance and distinct launch. Hundreds of routes would take minutes to fail alike, so a
    sample comes first. It also settles whether annotations that are only kopt's guess would work."""
    first = [index for index, route in enumerate(routes) if not (route.iteration or route.guess)]
    if len(first) > _MANY_ROUTES and not captured.builds:
        trial, failed = replace(target, effort=Effort()), list[Skipped]()
        for index in first[:: len(first) // _SAMPLES | 1]:
            if (sample := _build(trial, annotations, routes, captured, [index])).builds:
                break
            failed += sample.skipped
        if sample.builds and is_guess:
            return sample
        if failed and not sample.builds:
            return Built([], {}, failed)
    return _build(target, annotations, routes, captured, range(len(routes)))


def _build(
    target: KernelCompiler, annotations: Annotations, routes: Sequence[Route], captured: Captured, chosen: Sequence[int]
) -> Built:
    planners, skipped = _planners(target, annotations, routes, captured, chosen)
    builds, drafts = list(captured.builds), {}
    # Each instance comes before any second launch of one, and guessed types come last.
    instances = [planner.instance for _, planner in planners]
    ranks = [(bool(routes[index].guess), instances[:at].count(instances[at])) for at, (index, _) in enumerate(planners)]
    for _, (index, planner) in sorted(zip(ranks, planners, strict=True), key=lambda pair: pair[0]):
        route = routes[index]
        if (route.iteration or route.guess) and not builds:
            continue  # A later iteration or another type only adds to the first.
        try:
            _check_room(builds, planner.instance, route)
            compiled = planner.compile(index)
            if route.guess == "int" and Opcodes.FLOAT_ARITHMETIC.is_in(target.compile([planner.instance]).ptx):
                continue  # It is written for floats, and only compiles by converting.
            build = planner.build(compiled, captured.plan(planner, compiled))
        except (UnplannedError, KernelError) as error:
            skipped.append(Skipped(planner.instance, route.place, _skip_reason(error, route), route))
            continue
        is_respelled = route.explicit and any(each.binary.entry == build.binary.entry for each in builds)
        if not is_respelled and (not route.iteration or has_small_launch(build)):
            drafts[len(builds)] = planner.draft
            builds.append(build)
    return Built(builds, drafts, [each for each in skipped if not isinstance(each.error, RedundantError)])


def _planners(
    target: KernelCompiler, annotations: Annotations, routes: Sequence[Route], captured: Captured, chosen: Sequence[int]
) -> tuple[list[tuple[int, Planner]], list[Skipped]]:
    """One for each set of routes that would be verified alike, with the index of its first."""
    planners: dict[str, tuple[int, Planner]] = {}
    skipped = [Skipped(instance, "a capture", error) for instance, error in captured.unusable]
    met = {build.instance for build in captured.builds}
    bypassed: dict[str, tuple[int, Planner]] = {}
    for index, route in ((each, routes[each]) for each in chosen if each not in captured.routes):
        instance = route.instance or (None if target.kernel.template_parameters else target.kernel.qualified_name)
        try:
            if route.explicit and route.site is None and instance in met:
                continue
            instance = route.launched(annotations, target.card)
            if instance not in met or not (route.explicit or index >= _MAX_ROUTES):
                is_new = instance not in met
                met.add(instance)
                planner = Planner(target, route, annotations)
                is_bypassed = _is_bypassed(route, planner)
                met -= {instance} if is_bypassed and is_new else set()
                kept = bypassed if is_bypassed else planners
                kept.setdefault(planner.identity, (index, planner))[1].stand_for(planner, index)
        except (UnplannedError, KernelError) as error:
            skipped.append(Skipped(instance, route.place, _skip_reason(error, route), route))
    return list((planners or bypassed).values()), skipped


def _is_bypassed(route: Route, planner: Planner) -> bool:
    """Whether its caller's template arguments make the host launch something else. Such a route is a last resort."""
    scope = planner.draft.launch.scope
    return not (route.instance or scope.notes) and any(each.is_bypassed for each in scope.walks)


def _check_room(builds: Sequence[Build], instance: str, route: Route) -> None:
    instances = {build.instance for build in builds}
    if instance not in instances and len(instances) >= MAX_INSTANCES:
        raise UnplannedError(
            f"`{instance}`, as kopt takes {MAX_INSTANCES} instances. `// kopt: instance` chooses among them."
        )
    if instance in instances and len(builds) - len(instances) >= MAX_REPEATS:
        raise UnplannedError(f"the launch at {route.place}, as kopt takes {MAX_REPEATS} beyond each instance's first.")
    if route.iteration and len(builds) >= _MAX_BUILDS_WITH_ITERATIONS:
        raise UnplannedError(f"The kernel has {len(builds)} other launches to verify.")


def has_small_launch(build: Build) -> bool:
    """A late iteration of a loop may come only at sizes too large to verify, or have nothing left to do."""
    most = _SMALL_BYTES if build.plan.dimensions else _FIXED_BYTES
    space = ShapeSpace(build, CPU)
    shape = space.nearest(space.round())
    while shape is not None and (launch := space.bound(shape)):
        if launch.size <= most:
            return bool(trace_footprint(build.binary, launch).buffers)  # Its stores may wait for the right data.
        shape = space.shrink(shape)
    return False


def has_unbounded_indices(build: Build) -> bool:
    """Inference gives bytes their whole range, which need not suit those that steer an address or a loop."""
    names = {each.name for each in build.plan.buffers if each.element.size == 1 and not each.values}
    space = ShapeSpace(build, CPU) if names else None
    if space is None or (shape := space.nearest(space.round())) is None or (launch := space.bound(shape)) is None:
        return False
    uses = trace_footprint(build.binary, launch).buffers
    return any(uses[name].indexes or uses[name].bounds_loop for name in names & uses.keys())


def _skip_reason(error: UnplannedError | KernelError, route: Route) -> UnplannedError:
    """PyTorch's 16-bit types convert more freely than their stand-ins, and a slice lacks another file's types."""
    if route.guess:
        return RedundantError(f"The original does not work with `{route.guess}`.")
    if isinstance(error, UnplannedError):
        is_late = route.iteration and not isinstance(error, RedundantError)
        return UnplannedError(f"later turns of the loop around the launch. {error}") if is_late else error
    message = error.failure.message.partition("\n")[0]
    if route.dispatched != "float":
        return UnplannedError(f"the dispatch to `{route.dispatched}`, which kopt cannot compile ({message}).")
    if route.explicit or (route.site and route.chain[-1].function is None):
        return UnplannedError(f"an instance of the launch at {route.place}, which kopt cannot compile ({message}).")
    raise error
