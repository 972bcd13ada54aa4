"""All that kopt learns about a kernel without running it: its builds and their plans, or why there are none."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

from kopt_daemon.core.build import (
    INSTANCE_NAMES,
    Build,
    CompiledKernel,
    CompileFailure,
    Resources,
    UnplannedLaunch,
    compiled_path,
)
from kopt_daemon.core.device import CPU, DeviceFacts
from kopt_daemon.core.errors import InputError, Remedy
from kopt_daemon.core.finding import Finding
from kopt_daemon.core.plan import LaunchPlan, OtherLaunch, PlanNote
from kopt_daemon.core.run import Problem
from kopt_daemon.core.source import Kernel, Project, Source
from kopt_daemon.source.annotations.checks import AnnotationError
from kopt_daemon.source.annotations.parser import Annotations, annotation_error, read_annotations
from kopt_daemon.source.annotations.project_tables import misspelt_tables
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.signature import integer_parameters
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.launches.draft import PlanDraft
from kopt_daemon.source.launches.fixed_geometry import fixed_geometry_reason, place_of, unseen_launch_reason
from kopt_daemon.source.launches.inputs import guessed_launch
from kopt_daemon.source.launches.routes import Route, UnplannedError, guessed_instance
from kopt_daemon.source.launches.sites import every_launch_site, with_users
from kopt_daemon.source.preprocessing.unit import load_unit
from kopt_daemon.workload.capture.builds import captured_builds
from kopt_daemon.workload.capture.matching import KernelMatch, match_kernel
from kopt_daemon.workload.capture.store import captures_for
from kopt_daemon.workload.launch_attributes import require_cluster_size
from kopt_daemon.workload.other_launches import only_block, pinned_launches, seen_launch, unseen_launch
from kopt_daemon.workload.planning import KernelCompiler, KernelError
from kopt_daemon.workload.questions import ask
from kopt_daemon.workload.recording.dry_run import dry_run
from kopt_daemon.workload.route_builds import (
    MAX_INSTANCES,
    Skipped,
    build_routes,
    has_small_launch,
    has_unbounded_indices,
)
from kopt_daemon.workload.sequence import as_sequence


def prepare(
    source: Source, kernel: Kernel, project: Project, arch: str, facts: DeviceFacts = CPU, is_timed: bool = True
) -> CompiledKernel:
    kernel = kernel.model_copy(update={"project": project})
    source = with_users(source, kernel)
    for view in source.views():
        load_unit(view, project)  # Notices a changed header, for all that follows.
    target = KernelCompiler(source, kernel, project, facts.for_arch(arch), is_timed and facts.is_gpu)
    annotations = read_annotations(source, kernel)
    misspelt = list(misspelt_tables(source, kernel))
    annotations.findings += [each for each in misspelt if each.severity == "error"]
    try:
        learned = as_sequence(target, _learn(target, annotations))
    except KernelError as error:
        learned = _not_compiled(target, annotations, error.failure)
    learned["findings"] = (*learned["findings"], *(each for each in misspelt if each.severity != "error"))
    arch = builds[0].binary.arch if (builds := learned.get("builds")) else arch
    return CompiledKernel(source=source, project=project, arch=arch, card=target.card, kernel=kernel, **learned)


def _not_compiled(target: KernelCompiler, annotations: Annotations, failure: CompileFailure) -> dict[str, Any]:
    line = failure.line if failure.line and failure.file == compiled_path(target.source.path) else None
    hint = _host_function_hint(target, failure.text)
    reason = f"`{target.kernel.name}` does not compile: {failure.message}{hint}"
    message = (failure.text + failure.advice if line else failure.message) + hint  # The finding has a place of its own.
    finding = Finding(
        code="compile-error", line=line or target.kernel.line, severity="error", message=message, basis="predicted"
    )
    return {"reason": reason, "failure": failure, "findings": (finding, *annotations.findings)}


def _host_function_hint(target: KernelCompiler, message: str) -> str:
    """A slice leaves host functions out, so the compiler calls one undefined."""
    name = re.search(r'identifier "(\w+)" is undefined', message)
    declared = [each.declarator for _, each in declarations_of(target.unit, name[1])] if name else []
    is_host = declared and all(each.kind is DeclarationKind.FUNCTION and not each.on_device for each in declared)
    return " in device code. It is a host function: mark it `__device__`." if is_host else ""


def _learn(target: KernelCompiler, annotations: Annotations) -> dict[str, Any]:
    if annotations.findings:
        return _with_wrong_annotations(target, annotations, annotations.findings)
    try:
        return _best_planned(target, annotations)
    except UnplannedError as error:
        question = ask(target, annotations, error, partial(_planned, target, is_guess=True))
        resources = _resources(target, annotations, question.instances)
        why = {"reason": question.reason, "remedy": question.remedy, "findings": (question.finding,)}
        return {**why, "resources": resources}
    except AnnotationError as error:
        return _with_wrong_annotations(target, annotations, [annotation_error(target.kernel, error.place, str(error))])


def _best_planned(target: KernelCompiler, annotations: Annotations) -> dict[str, Any]:
    """Annotations come first, then a capture. A dry run takes seconds, so it is made only where inference guesses."""
    if annotations.shape_the_launch or annotations.shapes:
        return _planned(target, annotations)
    if matches := match_kernel(target, captures_for(target.source.path, target.project.root), MAX_INSTANCES):
        return _planned(target, annotations, matches)
    try:
        inferred = _planned(target, annotations)
    except UnplannedError as error:
        try:
            recorded = _from_dry_run(target, annotations)
        except UnplannedError as unhelped:
            fix = Problem.of(error).cause.removeprefix(error.cause).strip()
            both = type(error)(f"{error.cause} {unhelped.cause}", *error.guesses, fix=fix)
            raise (both.advise_capture() if Remedy.CAPTURE in (error.remedy, unhelped.remedy) else both) from None
        if recorded is None:
            raise
        return recorded
    plans = [build.plan for build in inferred["builds"]]
    has_gaps = any(note.kind in ("guessed argument", "unverified") for plan in plans for note in plan.caveats)
    has_gaps = has_gaps or has_unbounded_indices(inferred["builds"][0])
    has_indices = any(buffer.values for plan in plans for buffer in plan.buffers)
    has_open_sizes = target.is_timed and plans[0].seen.keys() < set(plans[0].dimensions)
    with suppress(UnplannedError):
        if (has_gaps or has_indices or has_open_sizes) and (recorded := _from_dry_run(target, annotations)):
            # On the recorded buffers alone, integers are not drawn afresh, and sizes may be too large for the CPU.
            first = recorded["builds"][0]
            is_general = first.plan.dimensions and not first.plan.sized_at
            if is_general or (has_gaps and (target.card.is_gpu or has_small_launch(first))):
                return recorded
    return inferred


def _from_dry_run(target: KernelCompiler, annotations: Annotations) -> dict[str, Any] | None:
    """None if the kernel belongs to no program. Raises `UnplannedError` if the run does not help."""
    if (run := dry_run(target.source.path, target.project, target.card, target.kernel.name)) is None:
        return None
    if not (matches := match_kernel(target, [stored := run.stored], MAX_INSTANCES)):
        raise UnplannedError(f"It was not launched in {stored.name}: {run.ending}.")
    return _planned(target, annotations, matches, needs_capture=True)


def _planned(
    target: KernelCompiler,
    annotations: Annotations,
    matches: Sequence[KernelMatch] = (),
    needs_capture: bool = False,
    is_guess: bool = False,
) -> dict[str, Any]:
    source, kernel = target.source, target.kernel
    sites = every_launch_site(source, kernel)
    routes = target.routes(annotations)
    unseen = fixed_geometry_reason(source, kernel) or unseen_launch_reason(source, kernel)
    fixed = unseen or (None if sites else "no launch of it is visible to rewrite")
    try:
        captured = captured_builds(target, annotations, routes, fixed, matches)
        if needs_capture and not captured.builds:
            raise captured.unusable[0][1]
        builds, drafts, skipped = build_routes(target, annotations, routes, captured, is_guess)
    except KernelError as error:
        is_doubtful = _is_in_name(kernel, error) or _has_guessed_type(target, annotations, routes)
        raise _wrong_instance(kernel, annotations) if is_doubtful else error from None
    if builds or not skipped:
        require_cluster_size(source, kernel, builds, routes)
    if not builds:
        # Why a known instance has no plan says more than why another is unknown.
        raise min(skipped, key=lambda each: each.instance is None).error if skipped else _no_site(target, annotations)
    held = {"fixed_geometry": captured.why_fixed(builds) or _unverified_launch(builds, routes, skipped)}
    others = _other_launches(target, annotations, builds, drafts, skipped, unseen)
    plans = [
        build.plan.model_copy(update={**held, "others": (*build.plan.others, *each)})
        for build, each in zip(builds, others, strict=True)
    ]
    notes = [PlanNote(kind="unverified", text=str(each.error)) for each in skipped[:1]]
    plans[0] = plans[0].noting(*notes)
    undescribed = [at for at, plan in enumerate(plans) if plan.unverified and not plan.others]
    if undescribed and not unseen and (block := only_block(routes, annotations, target.card)):
        for at in undescribed:
            plans[at] = plans[at].model_copy(update={"others": (OtherLaunch(name="other launches", block=block),)})
    warnings = [("no-launch", note) for note in notes]
    warnings += dict.fromkeys(("overrun", note) for plan in plans for note in plan.caveats if note.kind == "overrun")
    unplanned = (UnplannedLaunch(instance=each.instance, place=each.place, reason=str(each.error)) for each in skipped)
    return {
        "builds": [build.model_copy(update={"plan": plan}) for build, plan in zip(builds, plans, strict=True)],
        "unplanned": tuple(dict.fromkeys(unplanned)),
        "resources": builds[0].binary.resources,
        "findings": [
            Finding(code=code, line=kernel.line, severity="warning", message=str(note), basis="predicted")
            for code, note in warnings
        ],
    }


def _is_in_name(kernel: Kernel, error: KernelError) -> bool:
    """The instance's name comes from an annotation or from kopt, so such an error is not the kernel's."""
    return error.failure.file == INSTANCE_NAMES and bool(kernel.template_parameters)


def _has_guessed_type(target: KernelCompiler, annotations: Annotations, routes: Sequence[Route]) -> bool:
    """Whether kopt chose a template argument for the launcher, with which the kernel need not compile."""
    with suppress(UnplannedError):
        if routes and target.kernel.template_parameters and not annotations.instances:
            return bool(routes[0].follow(annotations, target.card).scope.notes)
    return False


def _wrong_instance(kernel: Kernel, annotations: Annotations) -> InputError:
    if annotations.instances:
        cause = f"`{kernel.name}` has no such instance."
        return AnnotationError(annotations.instances[0].place, cause, "Give each template parameter a fitting value.")
    cause = f"kopt cannot name the instance of `{kernel.name}` that is launched."
    return UnplannedError(cause, f"instance {guessed_instance(kernel)}")


def _with_wrong_annotations(
    target: KernelCompiler, annotations: Annotations, findings: Sequence[Finding]
) -> dict[str, Any]:
    first = findings[0]
    place = f"The annotation on line {first.line} is wrong. " if first.line != target.kernel.line else ""
    return {"reason": place + first.message, "resources": _resources(target, annotations), "findings": tuple(findings)}


def _resources(target: KernelCompiler, annotations: Annotations, built: Sequence[str] = ()) -> Resources | None:
    """A kernel with no plan is still compiled, for its errors and its registers. None if it has no known instance."""
    kernel = target.kernel
    known = [*(each.text for each in annotations.instances), *built][:1]
    for route in () if known else target.routes(annotations)[:1]:
        with suppress(UnplannedError):
            known.append(route.instance or route.launched(annotations, target.card))
    try:
        return target.compile(known or [guessed_instance(kernel)]).resources
    except KernelError as error:
        if (known or not kernel.template_parameters) and not _is_in_name(kernel, error):
            raise
        return None  # The guess may be at fault, not the kernel.


def _unverified_launch(builds: Sequence[Build], routes: Sequence[Route], skipped: Sequence[Skipped]) -> str | None:
    """A launch that no build stands for. The geometry must then stay, since nothing would check a rewrite of it."""
    launchers = (launcher for build in builds if (launcher := build.plan.launcher))
    indices = (each.route for first in launchers for each in (first, *first.twins))
    verified = {routes[index].site for index in indices if index is not None}
    built = {build.instance for build in builds}
    verified -= {
        each.route.site for each in skipped if each.route and not each.route.iteration and each.instance in built
    }
    for route in routes:
        if route.site and route.site not in verified:
            return f"kopt does not verify its launch at {place_of(route.site.source, route.site.line, route.kernel)}"
    return None


def _other_launches(
    target: KernelCompiler,
    annotations: Annotations,
    builds: Sequence[Build],
    drafts: Mapping[int, PlanDraft],
    skipped: Sequence[Skipped],
    unseen: str | None,
) -> list[list[OtherLaunch]]:
    """For each build, the launches that it stands in for. A `launch` annotation says what unseen ones are like."""
    stated = [each.text for each in annotations.assumptions]
    found = [
        list(pinned_launches(each.plan, drafts[at], stated)) if at in drafts else [] for at, each in enumerate(builds)
    ]

    def add(instance: str | None, describe: Callable[[LaunchPlan, PlanDraft], OtherLaunch]) -> None:
        options = [
            (describe(builds[at].plan, drafts[at]), at)
            for at in drafts
            if builds[at].instance == instance and not builds[at].plan.turn
        ]
        for other, at in sorted(options, key=lambda each: (bool(each[0].obstacle), len(each[0].arguments)))[:1]:
            if all(other != each.model_copy(update={"name": other.name}) for each in found[at]):
                found[at].append(other)

    for instance in dict.fromkeys(build.instance for build in builds if unseen and not annotations.launch):
        add(instance, partial(unseen_launch, "a launch that kopt cannot see"))
    for each in skipped:
        name = f"the launch at {PurePath(each.place).name}"
        describe = partial(unseen_launch, name)
        if each.route:
            with suppress(UnplannedError):
                describe = partial(seen_launch, name, launch=each.route.follow(annotations, target.card), stated=stated)
        add(each.instance, describe)
    return found


def _no_site(target: KernelCompiler, annotations: Annotations) -> UnplannedError:
    kernel = target.kernel
    cause = f"kopt found no `{kernel.name}<<<...>>>` in this file or its project"
    if indirect := fixed_geometry_reason(target.source, kernel):
        cause += f" ({indirect})"
    guesses = [guessed_launch(integer_parameters(kernel))]
    if kernel.template_parameters and not annotations.instances:
        guesses.append(f"instance {guessed_instance(kernel)}")
    return UnplannedError(f"{cause}.", *guesses)
