"""Builds a candidate that puts host code in place of the launch. It runs under the original's plan, as any other."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Binary, Build, CompiledKernel, Operator
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.plan import Launcher, Slot
from kopt_daemon.core.source import Kernel, Source, Span
from kopt_daemon.source.annotations.parser import read_annotations
from kopt_daemon.source.edits.operator_rules import LaunchRegion, operator_regions
from kopt_daemon.source.host.scope import call_chains
from kopt_daemon.source.launches.launcher import given_variables
from kopt_daemon.source.launches.recording import recording_entry
from kopt_daemon.source.launches.routes import Route
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.slices.slicing import code_fingerprint
from kopt_daemon.source.text.brackets import split_list
from kopt_daemon.targets.cuda.host_code import CompiledHostCode, compile_host_code
from kopt_daemon.toolchain.compiler_log import read_resources
from kopt_daemon.toolchain.nvrtc import compile_program
from kopt_daemon.workload.binding import launcher_of
from kopt_daemon.workload.capture.demangle import demangle
from kopt_daemon.workload.planning import KernelCompiler, KernelError
from kopt_daemon.workload.recording.host_build import ENCODE_TENSOR_MAP, instance_of
from kopt_daemon.workload.routes import routes_to

_LINE_INFORMATION = re.compile(r"(?m)^\s*(\.loc|\.file|//).*\n|\.section\s+\.debug[\s\S]*")
_DRIVER_CALL = re.compile(r"\bcu(?!Float|Double|Complex|C(?:real|imag|add|sub|mul|div|abs|fma|onj))[A-Z]\w*\s*\(")


class _Recorded(NamedTuple):
    launcher: Launcher
    host: CompiledHostCode
    kernels: tuple[str, ...]


def without_lines(ptx: str) -> str:
    return _LINE_INFORMATION.sub("", ptx)


def original_routes(original: CompiledKernel) -> Sequence[Route]:
    return _routes(original.source, original.kernel, original.card, original.builds[0].fingerprint)


@lru_cache(maxsize=8)
def _routes(source: Source, kernel: Kernel, card: DeviceFacts, _fingerprint: str) -> Sequence[Route]:
    return routes_to(source, kernel, read_annotations(source, kernel), card)


def may_replace_launch(original: CompiledKernel) -> bool:
    """Whether each launch is a statement of the project that kopt follows and verifies."""
    annotations, routes = read_annotations(original.source, original.kernel), original_routes(original)
    is_stated = annotations.launch or annotations.instances or original.builds[0].plan.fixed_geometry
    return bool(routes) and not is_stated and all(each.site and not each.explicit for each in routes)


def operator_builds(original: CompiledKernel, compiler: KernelCompiler) -> tuple[Build, ...]:
    routes = original_routes(original)
    regions = operator_regions(original.source, original.kernel, compiler.source, compiler.kernel)

    def recorded(build: Build, stated: Launcher) -> _Recorded:
        route = routes[stated.route or 0]
        if route.site not in regions:
            raise InputError(f"The function that launches {original.kernel.name} at {route.place} is gone. Keep it.")
        result = _recorded(compiler, build, stated, route, regions[route.site])
        links_driver = any(_DRIVER_CALL.search(each.text) for each in original.source.views())
        if ENCODE_TENSOR_MAP in result.host.library.imports and not links_driver:
            raise InputError(
                f"It calls {ENCODE_TENSOR_MAP} directly, so the program would need -lcuda. "
                "Get that function from cudaGetDriverEntryPointByVersion."
            )
        return result

    builds = []
    for build in original.builds:
        stated = launcher_of(build)
        first = recorded(build, stated)
        for twin in stated.twins:
            if _behaviour(recorded(build, twin)) != _behaviour(first):
                places = (routes[each.route or 0].place for each in (stated, twin))
                raise InputError(f"The launches at {' and '.join(places)} were alike. Change them alike.")
        builds.append(_build(compiler, build, first, bool(_stream(routes[stated.route or 0]))))
    return tuple(builds)


def _stream(route: Route) -> str:
    text = route.site.stream.text if route.site and route.site.stream else "0"
    return "" if text in ("0", "NULL", "nullptr", "cudaStreamDefault") else text


def _recorded(
    compiler: KernelCompiler, original: Build, stated: Launcher, route: Route, region: LaunchRegion
) -> _Recorded:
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
    host = compile_host_code(compiler, region.kernels, entry, original.binary.arch)
    values = tuple((each.key, dict(stated.inputs)[each.key]) for each in inputs)
    own = {"ptx": "", "entry": "", "code": entry, "inputs": values, "outputs": (), "twins": ()}
    return _Recorded(stated.model_copy(update=own), host, region.kernels)


def _own_symbols(recorded: _Recorded) -> list[str]:
    """Those of the kernels that it names, and not of a lambda or a variable within one."""
    library = recorded.host.library
    symbols = library.kernels.symbols if library.kernels else library.functions
    named = (each for each in symbols if not each.startswith("_ZZ") and any(name in each for name in recorded.kernels))
    return sorted(each for each in named if demangle(each).name.rpartition("::")[2] in recorded.kernels)


def _behaviour(recorded: _Recorded) -> object:
    library = recorded.host.library
    return library.code, [(instance_of(each), library.functions.get(each)) for each in _own_symbols(recorded)]


def _build(compiler: KernelCompiler, original: Build, recorded: _Recorded, has_stream: bool) -> Build:
    own, host = (
        sorted(map(instance_of, _own_symbols(recorded)), key=lambda each: (not _is_of(each, compiler), each)),
        recorded.host,
    )
    if len(set(own)) < len(own):
        raise InputError("Its host code launches overloads of one name. Give each kernel a name of its own.")
    library, built = None, host.library.kernels
    if built and (symbols := {instance_of(each): each for each in built.symbols if instance_of(each) not in own}):
        library = built.model_copy(update={"symbols": symbols})
    is_launched = any(_is_of(each, compiler) for each in own)
    if not is_launched and not library:
        raise InputError(f"Its host code never launches {compiler.kernel.name}. Keep that name for the main kernel.")
    main, *others = own if is_launched else (original.instance, *own)
    program = compiler.slice((main, *original.variables, *others))
    if not isinstance(binary := compile_program(program, compiler.card.arch), Binary):
        raise KernelError(binary)
    binaries = {name: _with_entry(binary, name) for name in own}
    claimed = re.search(r"-D__CUDA_ARCH__=(\d+)0\b", " ".join(compiler.project.overrides))
    claimed_arch = f"sm_{claimed[1]}" if claimed else ""
    code = code_fingerprint(host.code.program.text)
    operator = Operator(
        host=host.code,
        key=digest(code, without_lines(binary.ptx), *program.flags, compiler.card.model_dump_json(), claimed_arch),
        branches=host.branches,
        binaries=binaries,
        library={name: _with_entry(library, name) for name in library.symbols} if library else {},
        has_stream=has_stream,
        card=compiler.card,
        claimed_arch=claimed_arch,
    )
    return Build(
        program=program,
        binary=binary.model_copy(update={"library": library}),
        plan=original.plan,
        fingerprint=digest(code, code_fingerprint(program.text), original.fingerprint),
        launcher=recorded.launcher,
        operator=operator,
    )


def _is_of(instance: str, compiler: KernelCompiler) -> bool:
    return instance.partition("<")[0] == compiler.kernel.qualified_name


def _with_entry(binary: Binary, name: str) -> Binary:
    resources = read_resources(binary.log, binary.symbols[name])
    symbols = {name: binary.symbols[name], **binary.symbols}
    return binary.model_copy(update={"symbols": symbols, "resources": resources, "image": b""})
