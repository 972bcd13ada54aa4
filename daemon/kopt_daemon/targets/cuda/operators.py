"""Builds a candidate that puts host code in place of the launch. It runs under the original's plan, as any other."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Binary, Build, CompiledKernel, CompileFailure, Operator
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.plan import Launcher, Slot
from kopt_daemon.core.source import Kernel, Source, Span
from kopt_daemon.ptx.entry import named_functions
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.edits.operator_rules import Region, operator_regions
from kopt_daemon.source.host.scope import call_chains
from kopt_daemon.source.launches.launcher import given_variables
from kopt_daemon.source.launches.recording import RECORDING_ENTRY, recording_entry, recording_program
from kopt_daemon.source.launches.routes import Route, find_routes
from kopt_daemon.source.launches.sites import every_launch_site
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.slices.slicing import code_fingerprint, slice_program
from kopt_daemon.source.text.brackets import split_list
from kopt_daemon.toolchain.compiler_log import read_resources
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.workload.binding import launcher_of
from kopt_daemon.workload.built_instances import spelled_instance
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.planning import KernelCompiler, KernelError

_LINE_INFORMATION = re.compile(r"(?m)^\s*(\.loc|\.file|//).*\n|\.section\s+\.debug[\s\S]*")
_NO_VALUE = re.compile(r"kopt::Unknown|incomplete type")


def without_lines(ptx: str) -> str:
    return _LINE_INFORMATION.sub("", ptx)


def original_routes(original: CompiledKernel) -> Sequence[Route]:
    return _routes(original.source, original.kernel, original.builds[0].fingerprint)


@lru_cache(maxsize=8)
def _routes(source: Source, kernel: Kernel, _fingerprint: str) -> Sequence[Route]:
    return find_routes(source, kernel, every_launch_site(source, kernel), read_annotations(source, kernel))


def may_replace_launch(original: CompiledKernel) -> bool:
    """Whether each launch is a statement of the project that kopt follows and verifies."""
    annotations, routes = read_annotations(original.source, original.kernel), original_routes(original)
    is_stated = annotations.launch or annotations.instances or original.builds[0].plan.fixed_geometry
    return bool(routes) and not is_stated and all(each.site and not each.explicit for each in routes)


def operator_builds(original: CompiledKernel, compiler: KernelCompiler) -> tuple[Build, ...]:
    routes = original_routes(original)
    regions = operator_regions(original.source, original.kernel, compiler.source, compiler.kernel)

    def recorded(build: Build, stated: Launcher) -> Launcher:
        route = routes[stated.route or 0]
        if route.site not in regions:
            raise InputError(f"The function that launches {original.kernel.name} at {route.place} is gone. Keep it.")
        return _recorded(compiler, build, stated, route, regions[route.site])

    builds = []
    for build in original.builds:
        stated = launcher_of(build)
        launcher = recorded(build, stated)
        for twin in stated.twins:
            if without_lines(recorded(build, twin).ptx) != without_lines(launcher.ptx):
                places = (routes[each.route or 0].place for each in (stated, twin))
                raise InputError(f"The launches at {' and '.join(places)} were alike. Change them alike.")
        builds.append(_build(compiler, build, launcher, bool(_stream(routes[stated.route or 0]))))
    return tuple(builds)


def _stream(route: Route) -> str:
    text = route.site.stream.text if route.site and route.site.stream else "0"
    return "" if text in ("0", "NULL", "nullptr", "cudaStreamDefault") else text


def _recorded(compiler: KernelCompiler, original: Build, stated: Launcher, route: Route, region: Region) -> Launcher:
    assert route.site
    site, project, (start, end) = route.site, compiler.project, region.span
    unit, moved = recent_unit(region.source, project), replace(site, span=Span(start=start, end=end))
    chains = call_chains(moved, unit, project)[call_chains(site, route.unit, project).index(list(route.chain)) :]
    if not chains:
        raise InputError(f"It changes how the launch at {route.place} is reached. Keep its callers.")
    names = route.scope_at(chains[0], unit, compiler.card).names
    types = split_list(demangle(original.binary.entry).parameters or "")
    sizes = (1 if isinstance(each, Slot) else -(-each.size // 8) for each in original.plan.arguments)
    texts = [*(each.text for each in site.arguments), *[""] * len(types)]
    passed, is_foreign = list(zip(texts, types, sizes, strict=False)), site.source.path != compiler.kernel.file
    given = given_variables(stated, names.values)
    inputs, entry = recording_entry(names, given, (region.source, start, end), passed, _stream(route), is_foreign)
    sliced = slice_program(compiler.source, compiler.kernel, project, (compiler.kernel.name, *region.kernels), entry)
    recording = recording_program(sliced, compiler.kernel.file, compiler.card)
    result = compile_program(recording, compiler.card.arch, may_use_nvcc=False)  # Only NVRTC takes host code so.
    if isinstance(result, CompileFailure):
        why = "It may read only the launch's own arguments and stream, and sizes that those follow from."
        why = why if _NO_VALUE.search(result.text) else "kopt compiles it, and what it calls, as device code."
        raise InputError(f"Its host code does not compile: {result.message}. {why}")
    values = tuple((each.key, dict(stated.inputs)[each.key]) for each in inputs)
    own = {"ptx": result.ptx, "entry": RECORDING_ENTRY, "code": sliced.text, "inputs": values}
    return stated.model_copy(update={**own, "outputs": (), "twins": ()})


def _build(compiler: KernelCompiler, original: Build, launcher: Launcher, has_stream: bool) -> Build:
    symbols = named_functions(launcher.ptx, launcher.entry)
    instances = {symbol: spelled_instance(demangle(symbol).instance) for symbol in symbols}
    main, *others = sorted(set(instances.values()), key=lambda each: (not _is_of(each, compiler), each)) or [""]
    if not _is_of(main, compiler):
        raise InputError(f"Its host code never launches {compiler.kernel.name}. Keep that name for the main kernel.")
    if len(others) + 1 < len(instances):
        raise InputError("Its host code launches overloads of one name. Give each kernel a name of its own.")
    program = compiler.slice((main, *original.program.names[1:], *others))
    if not isinstance(binary := compile_program(program, compiler.card.arch), Binary):
        raise KernelError(binary)
    binaries = {name: _with_entry(binary, name) for name in (main, *others)}
    fingerprint = digest(code_fingerprint(launcher.code), code_fingerprint(program.text), original.fingerprint)
    operator = Operator(instances=instances, binaries=binaries, has_stream=has_stream)
    return Build(
        program=program,
        binary=binary,
        plan=original.plan,
        fingerprint=fingerprint,
        launcher=launcher,
        operator=operator,
    )


def _is_of(instance: str, compiler: KernelCompiler) -> bool:
    return instance.partition("<")[0] == compiler.kernel.qualified_name


def _with_entry(binary: Binary, name: str) -> Binary:
    resources = read_resources(binary.log, binary.symbols[name])
    symbols = {name: binary.symbols[name], **binary.symbols}
    return binary.model_copy(update={"symbols": symbols, "resources": resources, "image": b"", "log": ""})
