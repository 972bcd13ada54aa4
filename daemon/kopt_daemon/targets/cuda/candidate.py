"""Compiles an edited file under the original's plan: a candidate chooses its geometry, and never its own test."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kopt_daemon.core.build import Binary, Build, CompiledKernel
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.outcome import Check, Outcome
from kopt_daemon.core.plan import OPT_IN, Launcher
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.parser import Annotations, read_annotations
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import counterpart
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.edits.file_access import file_violation
from kopt_daemon.source.edits.rules import rule_violation
from kopt_daemon.source.host.values import HostVariable
from kopt_daemon.source.launches.launcher import constant_entry, given_variables, launch_entry, launcher_support
from kopt_daemon.source.launches.routes import HostLaunch, Route
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.slices.slicing import slice_appendix
from kopt_daemon.source.text.tokens import tokens
from kopt_daemon.targets.cuda.operators import may_replace_launch, operator_builds, original_routes
from kopt_daemon.toolchain.compiler_log import later_errors
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.workload.binding import geometry_of, request_of
from kopt_daemon.workload.buffers import probe_shapes
from kopt_daemon.workload.planning import KernelCompiler, KernelError, LauncherError, stored_types
from kopt_daemon.workload.routes import CalledRoute


class _Entry(NamedTuple):
    given: tuple[tuple[str, str], ...]
    code: str
    outputs: Mapping[str, str] = {}
    launch: HostLaunch | None = None

    @property
    def identity(self) -> object:
        return self.code, [*dict(self.given).values()], self.launch and self.launch.behaviour(self.outputs)


def prepare_candidate(original: CompiledKernel, text: str, others: Sequence[Source] = ()) -> CompiledKernel | Outcome:
    """The builds are in the original's order. An `Outcome` is always `invalid`."""
    if not original.builds:
        raise InputError(original.reason or f"`{original.kernel.name}` has no launch.")
    source = original.source.edited(text, others)
    try:
        fixed, kernel = original.builds[0].plan.fixed_geometry, original.kernel
        violation = rule_violation(original.source, kernel, source, fixed)
        is_operator = bool(violation) and may_replace_launch(original)
        if violation and (not is_operator or file_violation(original.source, source, kernel.project)):
            raise InputError(violation)
        if (edited := counterpart(kernel, source)) is None:
            raise InputError(violation or f"The kernel `{kernel.name}` is gone. Keep its name.")
        compiler = KernelCompiler(source, edited, original.project, original.card)
        builds = operator_builds(original, compiler) if is_operator else _builds(original, compiler)
        _refuse_new_outputs(original, compiler, builds)
    except KernelError as error:
        checks = tuple(Check(name="compile", status="failed", detail=each) for each in later_errors(error.failure.log))
        return Outcome(verdict="invalid", reason=f"It does not compile: {error}", checks=checks)
    except LauncherError as error:
        return Outcome(verdict="invalid", reason=f"Its launch does not compile: {error}")
    except InputError as error:
        return Outcome(verdict="invalid", reason=str(error))
    update = {"source": source, "kernel": edited, "builds": builds, "resources": builds[0].binary.resources}
    return original.model_copy(update={**update, "findings": ()})


def _refuse_new_outputs(original: CompiledKernel, compiler: KernelCompiler, builds: Sequence[Build]) -> None:
    """Only the variables that the original can write are compared, so the project's others must stay unwritten."""
    unit = recent_unit(original.source, original.project)
    for before, after in zip(original.builds, builds, strict=True):
        for name in compiler.unnamed_outputs(after.binary):
            is_old = any(declarations_of(unit, name.rpartition("::")[2], DeclarationKind.VARIABLE))
            if is_old and name not in compiler.unnamed_outputs(before.binary):
                raise InputError(f"It can write `{name}`, which the original leaves alone. Only read it.")


def _builds(original: CompiledKernel, compiler: KernelCompiler) -> tuple[Build, ...]:
    annotations = read_annotations(original.source, original.kernel)
    before = original_routes(original)
    # Finding a launch by running it is slow, and an edit of the kernel's body alone cannot change it.
    is_same = any(isinstance(each, CalledRoute) for each in before) and _differ_in_body(original, compiler)
    routes = before if is_same else compiler.routes(annotations)
    if len(routes) != len(before):
        raise InputError("It adds or removes a launch of the kernel. Keep each launch, and change only its geometry.")
    if annotations.instances and _written_instances(before) != _written_instances(routes):
        raise InputError("It changes the launch's template arguments, which an annotation fixes. Keep them.")
    # Of the candidate's own annotations only the geometry counts, and only in place of the original's.
    if annotations.launch:
        launch = read_annotations(compiler.source, compiler.kernel).launch or annotations.launch
        annotations = replace(annotations, source=compiler.source, kernel=compiler.kernel, launch=launch)
    return tuple(_build(compiler, build, routes, annotations) for build in original.builds)


def _differ_in_body(original: CompiledKernel, compiler: KernelCompiler) -> bool:
    """Whether nothing else differs. A directive in a body would reach the code below it."""

    def rest(source: Source, kernel: Kernel) -> object:
        start, end = source.text.find("{", kernel.name_span.end), kernel.span.end
        directives = re.findall(r"#\s*(?!\s|pragma).*", source.text[start:end])
        return source.text[:start], directives, source.text[end:], source.others

    return rest(original.source, original.kernel) == rest(compiler.source, compiler.kernel)


def _written_instances(routes: Sequence[Route]) -> list[list[str]]:
    return [tokens(",".join(route.chain[0].template_arguments)) for route in routes]


def _build(compiler: KernelCompiler, original: Build, routes: Sequence[Route], annotations: Annotations) -> Build:
    plan, stated = original.plan, original.plan.launcher
    assert stated
    if stated.route is None:
        return _compile(compiler, original, original.instance, _Entry((), constant_entry(geometry_of(original, {}))))
    launch = routes[stated.route].at_turn(stated.turn).follow(annotations, compiler.card)
    entry = _entry(stated, launch)
    build = _compile(compiler, original, launch.instance, entry)
    # The rules compare text. A constant that the kernel shares with its launch shows only in the values.
    for before, after in _differences(original, build) if plan.fixed_geometry else ():
        raise InputError(f"It changes the launch from {before} to {after}, which is fixed: {plan.fixed_geometry}.")
    for twin in stated.twins:
        assert twin.route is not None
        other = routes[twin.route].follow(annotations, compiler.card)
        second = _entry(twin, other)
        is_alike = (other.instance, bool(other.opt_ins)) == (launch.instance, bool(launch.opt_ins)) and (
            second.identity == entry.identity or _ask_alike(build, _compile(compiler, original, other.instance, second))
        )
        if not is_alike:
            raise InputError(f"The launches at {launch.place} and {other.place} were alike. Change them alike.")
    return build


def _entry(stated: Launcher, launch: HostLaunch) -> _Entry:
    given = _inputs(stated, launch)
    outputs = {OPT_IN: opt_in} if (opt_in := launch.opt_in(given)) else {}
    outputs |= launch.call_inputs(given, outputs)
    inputs, code = launch_entry(launch, given, list(outputs.values()))
    return _Entry(tuple((each.key, dict(stated.inputs)[each.key]) for each in inputs), code, outputs, launch)


def _compile(compiler: KernelCompiler, original: Build, instance: str, entry: _Entry) -> Build:
    names, stated = (instance, *original.variables), original.plan.launcher
    assert stated
    signature = compiler.signature(names)
    if compiler.slice(names) == original.program and (ptx := _launcher_alone(compiler, entry, original.binary.arch)):
        binary = original.binary
    else:
        ptx = (binary := compiler.compile(names, signature.probe(), entry.code)).ptx
        if stored_types(ptx) != stored_types(stated.ptx):
            raise InputError("It changes the type of a parameter or of a __constant__ variable. Keep them as they are.")
    own = {"ptx": ptx, "code": entry.code, "inputs": entry.given, "outputs": tuple(entry.outputs), "twins": ()}
    call = entry.launch and entry.launch.call(entry.outputs, signature, binary)
    return compiler.build(names, entry.code, binary, original.plan, stated.model_copy(update=own | {"call": call}))


def _launcher_alone(compiler: KernelCompiler, entry: _Entry, arch: str) -> str | None:
    """Its PTX, for a kernel that needs no new compile. Instances often share it. Errors are left to a whole compile."""
    program = slice_appendix(compiler.source, compiler.kernel, compiler.project, entry.code)
    program = program.model_copy(update={"text": launcher_support() + program.text})
    built = compile_program(program, arch, may_use_nvcc=False)
    return built.ptx if isinstance(built, Binary) else None


def _inputs(stated: Launcher, launch: HostLaunch) -> list[HostVariable]:
    """The candidate's variables that stand for the original's inputs."""
    values = launch.scope.values
    inputs = given_variables(stated, values)
    if free := values.free(launch.configuration, inputs):
        raise InputError(
            f"Its launch depends on `{free[0].name}`, which the original's does not. "
            "Compute the geometry from the kernel's own arguments."
        )
    return inputs


def _ask_alike(first: Build, second: Build) -> bool:
    for shape in probe_shapes(first.plan):
        with suppress(InputError):
            if request_of(first, shape) != request_of(second, shape):
                return False
    return True


def _differences(first: Build, second: Build) -> Iterator[tuple[LaunchConfig, LaunchConfig]]:
    for shape in probe_shapes(first.plan):
        try:
            before = geometry_of(first, shape)
        except InputError:
            continue
        if (after := geometry_of(second, shape)) != before:
            yield before, after
