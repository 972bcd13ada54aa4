"""Compiles an edited file under the original's plan: a candidate chooses its geometry, and never its own test."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice

from kopt_daemon.model.build import Build, Prepared
from kopt_daemon.model.errors import InputError
from kopt_daemon.model.outcome import Outcome
from kopt_daemon.model.plan import Launcher, LaunchPlan
from kopt_daemon.model.shape import Shape, format_shape
from kopt_daemon.model.source import Kernel, Source
from kopt_daemon.source.annotations import read_annotations
from kopt_daemon.source.host_values import Variable
from kopt_daemon.source.kernels import counterpart
from kopt_daemon.source.launch_draft import argument_output, passed_values
from kopt_daemon.source.launch_sites import LaunchSite, find_launch_sites
from kopt_daemon.source.launcher import launch_entry
from kopt_daemon.source.routes import HostLaunch, Route, find_routes
from kopt_daemon.source.rules import rule_violation
from kopt_daemon.source.signature import read_signature
from kopt_daemon.source.unit import recent_unit
from kopt_daemon.source.workspace_sites import launch_sites_elsewhere
from kopt_daemon.trial.binding import bind_plan, run_launcher
from kopt_daemon.trial.buffers import probe_shapes
from kopt_daemon.trial.compiling import KernelError, LauncherError, Target, stored_types

_COMPARED_SHAPES = 4


class _InvalidError(Exception):
    pass


def prepare_candidate(original: Prepared, text: str) -> Prepared | Outcome:
    """The builds are in the original's order. An `Outcome` is always `invalid`."""
    if not original.builds:
        raise InputError(original.reason or f"`{original.kernel.name}` has no launch.")
    source = Source(path=original.source.path, text=text)
    try:
        if violation := rule_violation(original.source, original.kernel, text):
            raise _InvalidError(violation)
        if (kernel := counterpart(original.kernel, source)) is None:
            raise _InvalidError(f"The kernel `{original.kernel.name}` is gone. Keep its name and signature.")
        builds = _builds(original, Target(source, kernel, original.project, original.arch))
    except KernelError as error:
        return Outcome(verdict="invalid", reason=f"It does not compile: {error}")
    except LauncherError as error:
        return Outcome(verdict="invalid", reason=f"Its launch does not compile: {error}")
    except (_InvalidError, InputError) as error:
        return Outcome(verdict="invalid", reason=str(error))
    update = {"source": source, "kernel": kernel, "builds": builds, "resources": builds[0].binary.resources}
    return original.model_copy(update={**update, "findings": ()})


def _builds(original: Prepared, target: Target) -> tuple[Build, ...]:
    annotations = read_annotations(original.source, original.kernel)
    elsewhere, before = _original_routes(original.source, original.kernel, original.builds[0].fingerprint)
    sites = (*find_launch_sites(target.source, target.kernel), *elsewhere)
    routes = find_routes(target.source, target.kernel, sites, annotations)
    if len(routes) != len(before):
        raise _InvalidError(
            "It adds or removes a launch of the kernel. Keep each launch, and change only its geometry."
        )
    if annotations.launch or annotations.instances:
        _check_overridden(before, routes, whole=annotations.launch is not None)
    builds = []
    for build in original.builds:
        assert build.plan.launcher
        index = build.plan.launcher.route
        old, new = (each[index].follow(annotations, target.arch) for each in (before, routes))
        builds.append(_build(target, build, old, new))
    return tuple(builds)


@lru_cache(maxsize=8)
def _original_routes(source: Source, kernel: Kernel, _fingerprint: str) -> tuple[Sequence[LaunchSite], Sequence[Route]]:
    elsewhere = launch_sites_elsewhere(source, kernel, kernel.project)
    sites = (*find_launch_sites(source, kernel), *elsewhere)
    return elsewhere, find_routes(source, kernel, sites, read_annotations(source, kernel))


def _check_overridden(before: Sequence[Route], after: Sequence[Route], whole: bool) -> None:
    """What an annotation replaces is never run, so a change to it could not be verified."""
    if [route.as_written(whole) for route in before] != [route.as_written(whole) for route in after]:
        what = "geometry or template arguments" if whole else "template arguments"
        raise _InvalidError(f"It changes the launch's {what}, which an annotation fixes. Leave them as they are.")


def _build(target: Target, original: Build, old: HostLaunch, new: HostLaunch) -> Build:
    plan, stated = original.plan, original.plan.launcher
    assert stated
    names = (new.instance, *original.program.names[1:])
    signature = read_signature(recent_unit(target.source, target.project), target.kernel, new.instance, names[1:])
    passed = {argument_output(name): text for name, text in passed_values(new, signature).items()}
    outputs = {name: passed[name] for name in stated.outputs if name in passed}
    passed_values(old, signature)
    inputs, entry = launch_entry(new, _inputs(stated, old, new, [*outputs.values()]), [*outputs.values()])
    binary = target.compile(names, signature.probe(), entry)
    if stored_types(binary.ptx) != stored_types(stated.ptx):
        raise _InvalidError("It changes the type of a parameter or of a __constant__ variable. Keep them as they are.")
    given = tuple((each.key, dict(stated.inputs)[each.key]) for each in inputs)
    launcher = stated.model_copy(update={"ptx": binary.ptx, "inputs": given, "outputs": tuple(outputs)})
    for shape in islice(_accepted_shapes(plan), _COMPARED_SHAPES):
        _compare(plan, stated, launcher, shape)
    return target.build(names, entry, binary, plan, launcher)


def _inputs(stated: Launcher, old: HostLaunch, new: HostLaunch, outputs: Sequence[str]) -> list[Variable]:
    """The candidate's variables that stand for the original's inputs."""
    values, pins, keys = new.scope.values, dict(stated.pins), dict(stated.inputs)
    earlier = {each.key: each for each in old.scope.values.variables.values()}
    inputs = [each for each in values.variables.values() if each.key in keys]
    for variable in inputs:
        was = earlier.get(variable.key)
        if was and values.constant(variable.symbol) != old.scope.values.constant(was.symbol):
            raise _InvalidError(f"It changes `{variable.name}`, which is the problem's size. Leave it as it is.")
    for variable in values.variables.values():
        if variable.key in pins and variable.value is None:
            variable.pin(pins[variable.key])
    if free := values.free([*new.configuration, *outputs], inputs):
        raise _InvalidError(
            f"Its launch depends on `{free[0].name}`, which the original's does not. "
            "Compute the geometry from the kernel's own arguments."
        )
    return inputs


def _accepted_shapes(plan: LaunchPlan) -> Iterator[Shape]:
    uneven = {name: 37 + 64 * index for index, name in enumerate(plan.dimensions)}
    for shape in (uneven, {name: 128 * size for name, size in uneven.items()}, *probe_shapes(plan)):
        try:
            bind_plan(plan, shape)
        except InputError:
            continue
        yield shape


def _compare(plan: LaunchPlan, stated: Launcher, launcher: Launcher, shape: Shape) -> None:
    geometry, values = run_launcher(stated, shape)
    try:
        new_geometry, new_values = run_launcher(launcher, shape)
    except InputError as error:
        raise _InvalidError(f"Its launch has no value at {format_shape(shape)}: {error}") from None
    for name in launcher.outputs:
        if new_values[name] != values[name]:
            raise _InvalidError(
                f"It changes what the launch passes for `{name.partition('.')[2]}` from {values[name]} to "
                f"{new_values[name]} at {format_shape(shape)}. Change only the geometry."
            )
    if plan.fixed_geometry and new_geometry != geometry:
        raise _InvalidError(
            f"It changes the launch from {geometry} to {new_geometry}, which is fixed: {plan.fixed_geometry}."
        )
