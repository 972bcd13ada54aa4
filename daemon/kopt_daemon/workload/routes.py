"""All routes to a kernel's launches. Those that the text does not spell out are cut out, built and probed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kopt_daemon.core.build import Program
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.launch import LaunchAttributes
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.signature import integer_parameters
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.host.cut import Cut, HostInput, OpenConstantError
from kopt_daemon.source.host.outputs import is_made_from_pointers, may_need_run
from kopt_daemon.source.host.scope import HostScope
from kopt_daemon.source.launches.calls import CallSite, call_sites
from kopt_daemon.source.launches.inputs import guessed_launch
from kopt_daemon.source.launches.routes import HostLaunch, Route, UnplannedError, find_routes, open_argument
from kopt_daemon.source.launches.sites import LaunchSite, every_launch_site, launches_by_macros, using_views
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.text.tokens import tokens
from kopt_daemon.workload.called_launches import CalledLaunch, LaunchReader, ProbedCall, assumed_kernels
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.launcher_probes import ProbedInput, probe_launches
from kopt_daemon.workload.recording.host_build import instance_of
from kopt_daemon.workload.recording.launcher_call import (
    CutError,
    CutLaunch,
    launcher_library,
    launcher_process,
    launcher_program,
)

_MOST_BUILDS = 3
_MANY_CALLERS, _SAMPLES = 64, 4
_MOST_GUESSED = 256
"""With more calls, no other types are tried: g++ would take minutes, for instances that get no room."""
_USUAL_NUMBER, _USUAL_REAL = 256, 0.75
_READS_RESOURCES = re.compile(r"cudaOccupancy|cudaFuncGetAttributes")


@dataclass(frozen=True)
class CalledRoute(Route):
    """It leads to one instance of those that its statement can launch, or else has a reason."""

    call: ProbedCall | None = None
    failure: UnplannedError | None = None

    @property
    def attributes(self) -> LaunchAttributes:
        return self.call.launch.seen.launch.geometry.attributes if self.call else LaunchAttributes()

    def _instance(self, scope: HostScope, annotations: Annotations) -> str:
        return self._recorded_instance() if isinstance(self.site, CallSite) else super()._instance(scope, annotations)

    def launched(self, annotations: Annotations, card: DeviceFacts) -> str:
        return self._recorded_instance() if isinstance(self.site, CallSite) else super().launched(annotations, card)

    def _recorded_instance(self) -> str:
        if self.call is None:
            assert self.failure
            raise self.failure
        return self.instance or instance_of(self.call.launch.seen.launch.symbol)

    def _launch(self, scope: HostScope, instance: str, opt_ins: Sequence[str]) -> HostLaunch:
        assert self.call and self.site
        cut, place = _cut(self, scope), f"{self.site.source.path}:{self.site.line}"
        reader = LaunchReader(self.call, cut.inputs, scope, place)
        sliced = self.call.program.text.partition("kopt_cut")[0]
        # A helper that reads a global by itself would not follow its changes.
        globals_ = (a for each in cut.inputs for a in scope.values.reads(each.expression) if a.role == "global")
        shared = [each for each in globals_ if len(re.findall(rf"\b{each.name}\b", sliced)) > 1]
        return CalledLaunch(
            scope,
            reader.configuration(),
            [*(each.expression for each in cut.inputs), *cut.computed],
            instance,
            self.site.source.path != self.kernel.file,
            place,
            [*cut.constants, *shared],
            reader.opt_ins() or opt_ins,
            reader=reader,
        )


def routes_to(source: Source, kernel: Kernel, annotations: Annotations, card: DeviceFacts) -> list[Route]:
    views = using_views(source, kernel)
    written = [each for each in every_launch_site(source, kernel) if not each.in_macro]
    written += [each for view in views for each in launches_by_macros(view, kernel)]
    calls = [each for view in views for each in call_sites(view, kernel)]
    routes = _with_calls(find_routes(source, kernel, [*written, *calls], annotations), card)
    working = {each.site for each in routes if isinstance(each, CalledRoute) and each.call}
    failing = {each.site for each in routes if isinstance(each, CalledRoute) and not annotations.launch}
    # A launch in a generic lambda is read as it stands only if the lambda's calls cannot be run.
    sites = [each for each in written if not any(_is_behind(each, call) for call in calls if call in working)]
    unsaid = [call for call in calls if call in failing and not any(_is_behind(each, call) for each in sites)]
    sites += [each for each in calls if each in working or each in unsaid]
    return routes if sites == [*written, *calls] else _with_calls(find_routes(source, kernel, sites, annotations), card)


def _is_behind(site: LaunchSite, call: CallSite) -> bool:
    return site.source.path == call.source.path and any(a.start <= site.span.start < a.end for a in call.lambdas)


class _Statement(NamedTuple):
    cut: CutLaunch
    inputs: tuple[ProbedInput, ...]


def _with_calls(routes: Sequence[Route], card: DeviceFacts) -> list[Route]:
    """A statement with many callers is first tried with a few, since following each is slow."""
    if sum(isinstance(each.site, CallSite) and not each.guess for each in routes) > _MOST_GUESSED:
        routes = [each for each in routes if not each.guess]
    by_site: dict[LaunchSite | None, list[Route]] = {}
    for route in (each for each in routes if isinstance(each.site, CallSite)):
        by_site.setdefault(route.site, []).append(route)
    samples = {site: own[:: len(own) // _SAMPLES] for site, own in by_site.items() if len(own) > _MANY_CALLERS}
    tried = _run_routes([route for each in samples.values() for route in each], card)
    hopeless = {each.site for each in tried} - {a.site for a in tried if isinstance(a, CalledRoute) and a.call}
    return _run_routes([a for a in routes if a.site not in hopeless or any(a is b for b in samples[a.site])], card)


def _run_routes(routes: Sequence[Route], card: DeviceFacts) -> list[Route]:
    """A file's statements are built together, whatever the number of their callers and instances."""
    statements = [_statement(each, card) for each in routes]
    by_unit: dict[Unit, dict[CutLaunch, None]] = {}
    for route, statement in zip(routes, statements, strict=True):
        if isinstance(statement, _Statement):
            by_unit.setdefault(route.unit, {})[statement.cut] = None
    built = {unit: dict(_built(unit, routes[0].kernel, list(cuts))) for unit, cuts in by_unit.items()}
    result: list[Route] = []
    for route, statement in zip(routes, statements, strict=True):
        called: Sequence[CalledRoute] = (
            [CalledRoute(**vars(route), failure=statement)] if isinstance(statement, UnplannedError) else []
        )
        if isinstance(statement, _Statement):
            called = _probed(route, built[route.unit][statement.cut], statement.inputs, card)
        # A launch that is written out can still be read, with its results left open.
        result += called if isinstance(route.site, CallSite) or any(each.call for each in called) else [route]
    return result


def _cut(route: Route, scope: HostScope) -> Cut:
    return Cut(scope.walks[0], route.site.holders if isinstance(route.site, CallSite) else {route.kernel.name})


def _scope_to_run(route: Route, card: DeviceFacts) -> HostScope | None:
    """A launch that is written out is run only if a function sets some of its numbers through its parameters, or a
    constructor reads some through a pointer."""
    site, function = route.site, route.chain[0].function
    if isinstance(site, CallSite):
        return route.scope(card)
    if not (site and function):
        return None
    before = route.unit.main.code[function.body : site.span.start]
    is_constructed = any(is_made_from_pointers(each.text, before) for each in site.arguments)
    if not (is_constructed or may_need_run(route.unit, before)):
        return None
    scope = route.scope(card)
    texts = (scope.names.translate(a.text) for a in (site.grid, site.block, site.shared, *site.arguments) if a)
    is_statement = any(each.statement.start == site.span.start for each in scope.walks[0].visits[-1:])
    is_needed = is_constructed or any(each.needs_run for each in scope.values.reach(texts))
    return scope if is_statement and is_needed else None


def _statement(route: Route, card: DeviceFacts) -> _Statement | UnplannedError | None:
    if (scope := _scope_to_run(route, card)) is None:
        return None
    try:
        cut = _cut(route, scope)
    except OpenConstantError as error:
        return open_argument(route.kernel, str(error))
    inputs = (_probed_input(each, index, scope) for index, each in enumerate(cut.inputs, 1))
    return _Statement(CutLaunch(scope.names.scope, cut.text), (ProbedInput(0, (3,), True), *inputs))


def _probed_input(given: HostInput, index: int, scope: HostScope) -> ProbedInput:
    """It starts from the value that the source shows."""
    values = scope.values
    seen, is_free = values.constant(given.expression, hints=True), values.constant(given.expression) is None
    if given.is_pointer:
        is_null = (root := values.root(given.expression, hints=True)) and root.hint in ("nullptr", "NULL", "0")
        return ProbedInput(0 if is_null else index << 32, ((index << 32) + 4096,), False)
    if given.type in ("float", "double"):
        return ProbedInput(seen or _USUAL_REAL, (2 * (seen or _USUAL_REAL) + 1.25,), False)
    if given.type == "bool":
        return ProbedInput(1 if seen is None else int(bool(seen)), (0, 1), is_free)
    axis = given.expression[-2:] if given.expression[-2:-1] == "." else ""
    usual = 1 if axis in (".y", ".z") else 0 if given.type == "cudaStream_t" else _USUAL_NUMBER
    return ProbedInput(usual if seen is None else int(seen), () if usual == 0 else None, is_free and not axis)


def _built(unit: Unit, kernel: Kernel, cuts: list[CutLaunch]) -> Iterator[tuple[CutLaunch, tuple[Program, int] | str]]:
    """Each with its program and its place there, or a clause for why it has none."""
    for attempt in range(1, _MOST_BUILDS + 1):
        try:
            launcher_library(program := launcher_program(unit, kernel.name, cuts))
            yield from ((cut, (program, index)) for index, cut in enumerate(cuts))
            return
        except (InputError, UnavailableError) as error:
            faulty = (isinstance(error, CutError) and attempt < _MOST_BUILDS and error.cuts) or range(len(cuts))
            yield from ((cuts[index], str(error).removesuffix(".")) for index in faulty)
            if not (cuts := [each for index, each in enumerate(cuts) if index not in faulty]):
                return


def _probed(
    route: Route, built: tuple[Program, int] | str, inputs: tuple[ProbedInput, ...], card: DeviceFacts
) -> list[CalledRoute]:
    if isinstance(built, str):
        return [_failed(route, built)]
    (program, cut), kernel = built, route.kernel
    library = launcher_library(program)
    names = {each: demangle(each).name for each in library.functions if not each.startswith("_ZZ") and "." not in each}
    kernels = tuple(
        symbol
        for symbol, name in names.items()
        if any(declarations_of(route.unit, name.rpartition("::")[2], DeclarationKind.KERNEL))
    )
    kinds = (False, True)[: 1 + any(map(_READS_RESOURCES.match, library.imports))]
    processes = tuple(launcher_process(program, assumed_kernels(card, kernels, each), kernels) for each in kinds)
    own = frozenset(each for each in kernels if names[each] in (kernel.qualified_name, each == kernel.name and each))
    try:
        found = probe_launches(processes, cut, inputs, own)
    except UnavailableError as error:
        found = str(error).removesuffix(".")
    if isinstance(found, str):
        return [_failed(route, found)]
    is_variadic = any("..." in each.type for each in kernel.parameters)
    found = [each for each in found if is_variadic or len(each.seen.launch.arguments) == len(kernel.parameters)]
    if route.instance:
        found = sorted(found, key=lambda a: tokens(instance_of(a.seen.launch.symbol)) != tokens(route.instance))[:1]
    return [CalledRoute(**vars(route), call=ProbedCall(program, cut, kernels, each)) for each in found]


def _failed(route: Route, why: str) -> CalledRoute:
    error = UnplannedError(
        f"kopt cannot run the launch at {route.place}: {why}.",
        guessed_launch(integer_parameters(route.kernel)),
        fix="Give the geometry with `// kopt: launch`.",
    )
    return CalledRoute(**vars(route), failure=error)
