"""Compiles a candidate's host code with probes: by g++ alone where that can, and else by nvcc."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kopt_daemon.core.build import CompileFailure, HostBranch, HostCode, compiled_path
from kopt_daemon.core.errors import InputError
from kopt_daemon.source.preprocessing.expansion import Token, written_out
from kopt_daemon.source.slices.host_slice import (
    device_functions,
    host_slice,
    host_words,
    with_plain_calls,
    without_device_code,
)
from kopt_daemon.targets.cuda.coverage.host_probes import with_host_probes
from kopt_daemon.toolchain.process import find_tool
from kopt_daemon.workload.planning import KernelCompiler
from kopt_daemon.workload.recording.host_build import HostLibrary, build_host_code

_NO_VALUE = re.compile(r"kopt::Unknown|incomplete type")
_INCLUDE = re.compile(r"(?m)^[ \t]*#include .*")
# These would get past the check of what the library calls.
_FORBIDDEN = re.compile(
    r"(__)?asm(__)?|__builtin_(ia32|aarch64|cpu|readcycle)\w+|thread_local|__thread|cudaFuncAttribute\w*RequiredCluster\w+"
)


class CompiledHostCode(NamedTuple):
    code: HostCode
    library: HostLibrary
    branches: tuple[HostBranch, ...]


def compile_host_code(compiler: KernelCompiler, kernels: Collection[str], entry: str, arch: str) -> CompiledHostCode:
    """`entry` calls it, and `kernels` are those that it names."""
    program = host_slice(compiler.source, compiler.project, kernels, entry, is_whole=False)
    needed = host_words(program)
    words = without_device_code(needed)
    if word := next(filter(_FORBIDDEN.fullmatch, words), None):
        raise InputError(f"Its host code uses `{word}`, which kopt cannot record. Remove that.")
    probed, statements = with_host_probes(words)
    code = HostCode(program=program.model_copy(update={"text": written_out(with_plain_calls(probed))}))
    library = build_host_code(code)
    if (
        isinstance(library, CompileFailure)
        and (find_tool("nvcc") or "cub" in words)
        and not _NO_VALUE.search(library.text)
    ):
        whole = host_slice(compiler.source, compiler.project, kernels, entry, is_whole=True)
        probed, statements = with_host_probes(host_words(whole))
        text = f"#ifdef __CUDA_ARCH__\n{_INCLUDE.sub('', whole.text)}#else\n{written_out(probed)}#endif\n"
        includes = (each.partition("include ")[2].strip('<>"') for each in _INCLUDE.findall(whole.text))
        headers = tuple(dict.fromkeys((*whole.libraries.headers, *includes)))
        libraries = whole.libraries.model_copy(update={"headers": headers})
        code = HostCode(program=whole.model_copy(update={"text": text, "libraries": libraries}), arch=arch)
        library = build_host_code(code)
    if isinstance(library, CompileFailure):
        why = " It may read only the launch's own arguments and stream, and sizes that those follow from."
        raise InputError(
            f"Its host code does not compile: {library.message}.{why * bool(_NO_VALUE.search(library.text))}"
        )
    files, live = {compiled_path(each.path) for each in compiler.source.views()}, library.probes
    in_functors = {each.place for each in _functor_words(needed)} if library.kernels else set()
    branches = (
        HostBranch(probe=each.probe, file=place.path, line=place.line, is_on_device=each.probe not in live)
        for each in statements
        for place in sorted(each.places)[:1]
        if place.path in files and (each.probe in live or (each.guards and each.places <= in_functors))
    )
    return CompiledHostCode(code, library, tuple(dict.fromkeys(branches)))


def _functor_words(words: Sequence[Token]) -> list[Token]:
    """The device code that host code names, other than kernels. A library's kernel may run it."""
    functions = (each for each in device_functions(words) if "__global__" not in words[each[0] : each[1]])
    return [word for _, opening, end in functions for word in words[opening:end]]
