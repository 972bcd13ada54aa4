"""Builds host code as a library for the recorder. What it may not call is refused, or for an original, stubbed."""

import io
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from kopt_daemon.core.base import Frozen, digest
from kopt_daemon.core.build import Binary, CompileFailure, HostCode
from kopt_daemon.core.cache import keep_text, mark_used
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.home import state_folder
from kopt_daemon.source.launches.recording import CALLS
from kopt_daemon.toolchain.compiler_log import read_failure
from kopt_daemon.toolchain.host_compiler import BuildError, HostCompiler, find_compiler
from kopt_daemon.toolchain.nvcc import compile_slice_object
from kopt_daemon.toolchain.toolkit import include_folders
from kopt_daemon.workload.built_instances import spelled_instance
from kopt_daemon.workload.capture.demangle import demangle

ENCODE_TENSOR_MAP = "cuTensorMapEncodeTiled"

_RUNTIME = Path(__file__).with_name("runtime")
_USER = "Running host code"
# -Og folds constants and drops dead code, but neither copies nor joins branches.
_FLAGS = (
    *("-Og", "-w", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections", "-fno-strict-aliasing"),
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fsanitize-coverage=trace-pc", "-fsanitize-coverage=trace-cmp"),
)
_LINK = ("-shared", "-nodefaultlibs", "-lgcc", "-Wl,-init=kopt_initialize,--gc-sections,-z,now,-z,norelro")
_ALLOWED = re.compile(
    rf"{'|'.join(CALLS)}|{ENCODE_TENSOR_MAP}|cudaLaunchKernelExC|cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"
    r"|cudaGetError(String|Name)|cudaGetDeviceCount|cudaSetDevice|(kopt|__sanitizer_cov|__cxa|_Unwind|_ITM)_\w+|__cuda\w+"
    r"|__gxx_personality_v0|__gmon_start__|__libc_single_threaded|__dynamic_cast|atexit"
    r"|mem(cpy|move|set|cmp|chr)|str(len|n?cmp)|[mc]alloc|realloc|free|l{0,2}abs"
    r"|(ceil|floor|trunc|l{0,2}round|l{0,2}rint|nearbyint|f(abs|min|max|mod|ma)|sqrt|cbrt|hypot|pow|exp(2|m1)?"
    r"|log(2|10|1p)?|a?(sin|cos|tan)h?|atan2|sincos|erfc?|ldexp|frexp|nextafter|copysign)[fl]?"
    # What reports an error. The recorder stops where one runs.
    r"|v?f?printf|v?sn?printf|f?puts|f?put(c|char)|fwrite|fflush|perror|std(err|out)|abort|exit|__assert_fail"
    r"|_Z(?!.*(6chrono|random_device|thread|fstream|filebuf|filesystem|3cin))\w*(St|S[saio]|__cxxabi)\w*|_Z[nd][wal]\w+"
)
_LOCKS = re.compile(r"pthread_(mutex|rwlock)_\w+")
_STUBS = {
    r"cuda(\w+Synchronize|Event(Create|Record|Destroy)\w*|Stream(Create|Destroy|Wait)\w*|Free|FuncSet\w+Config)|nvtx\w+"
    r"|v?f?printf|f?puts|f?put(c|char)|fwrite|fflush|getenv": "kopt_return_zero",
    "abort|exit|__assert_fail": "kopt_abort",
    "cudaMalloc": "kopt_allocate",
}
"""For an original's calls: see runtime/original_prelude.h."""
_WAITS = re.compile(r"Synchronize|^cuda(Malloc|Free|Memcpy)$")
_INCIDENTAL = re.compile(r"\.note|\.nv|__nv")
_PROBE = re.compile(r"_ZN4kopt5reachILi(\d+)E")


class HostLibrary(Frozen):
    image: bytes
    functions: dict[str, int]
    """The offset of each one that may be called."""
    imports: frozenset[str]
    code: str
    """A key for all that is loaded of it, which lines and the names of variables leave alone."""
    kernels: Binary | None = None
    """Where nvcc built it: every kernel that it can launch."""

    @property
    def probes(self) -> frozenset[int]:
        """Those that the compiler could not prove unreachable."""
        return frozenset(int(found[1]) for found in map(_PROBE.match, self.functions) if found)


class _Kept(Frozen):
    built: HostLibrary | CompileFailure


@lru_cache(maxsize=16)
def build_host_code(code: HostCode) -> HostLibrary | CompileFailure:
    compiler = find_compiler(_USER)
    file = state_folder("cache", "host") / compiler.key(_runtime_digest(), code.model_dump_json())
    with suppress(OSError, ValueError):
        mark_used(file)
        return _Kept.model_validate_json(file.read_bytes()).built
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary, ThreadPoolExecutor(1) as pool:
        pool.submit(recorder)
        built = _build(compiler, code, Path(temporary))
    if isinstance(built, HostLibrary) or (code.is_original and built.line):
        keep_text(file, _Kept(built=built).model_dump_json())
    return built


def _build(compiler: HostCompiler, code: HostCode, folder: Path) -> HostLibrary | CompileFailure:
    program, library, kernels = code.program, folder / "host.so", None
    checked = "".join(f'#define {name}(...) kopt::succeeded({name}(__VA_ARGS__), "{name} fails")\n' for name in CALLS)
    checked = "" if code.is_original else checked
    # A variable that is never set must not pass for zero.
    flags = [*_FLAGS, *["-ftrivial-auto-var-init=pattern"] * (compiler.major >= 12)]
    prelude = _RUNTIME / "host_prelude.h"
    if code.arch:
        text = f"{prelude.read_text('utf-8')}{checked}{program.text}"
        # CUB's NVTX ranges would read the environment and load a library.
        options = ["-DCCCL_DISABLE_NVTX", "-DNVTX_DISABLE", *(f"-Xcompiler={each}" for each in flags)]
        built = compile_slice_object(program.model_copy(update={"text": text}), code.arch, options, folder / "host.o")
        if isinstance(built, CompileFailure):
            return read_failure(built.log)  # Without the advice for a slice, in which `<<<` is a mistake.
        kernels = built
        inputs: list[str | Path] = [folder / "host.o"]
    else:
        standard = next((each[1:] for each in program.flags if each.startswith("--std=c++2")), "-std=c++17")
        flags += [standard, *_includes()]
        arguments = [*flags, "-x", "c++-header", str(prelude)]
        header = compiler.build_once("host_prelude.h.gch", arguments, _runtime_digest()).with_suffix("")
        (folder / "host.cpp").write_text(checked + program.text, encoding="utf-8", errors="replace")
        inputs = [*flags, "-pipe", "-include", header, folder / "host.cpp"]
    try:
        if code.is_original:
            compiler.run(*inputs, "-fpermissive", "-fno-diagnostics-show-caret", "-c", "-o", folder / "host.o")
            compiler.run(folder / "host.o", *_LINK, "-o", library)
            inputs = [folder / "host.o", *_stubs(library.read_bytes())]
        compiler.run(*inputs, *_LINK, "-o", library)
    except BuildError as error:
        return read_failure(str(error))
    return _read(library.read_bytes(), kernels, code.is_original)


def _stubs(image: bytes) -> Iterator[str]:
    """The linker's options for the functions that the library calls, and that it must not or cannot load."""
    elf: Any = ELFFile(io.BytesIO(image))
    symbols = elf.get_section_by_name(".dynsym")
    for call in elf.get_section_by_name(".rela.plt").iter_relocations():
        symbol = symbols.get_symbol(call["r_info_sym"])
        if symbol["st_shndx"] == "SHN_UNDEF" and (stub := _stub_for(symbol.name)):
            yield f"-Wl,--defsym,{symbol.name}={stub}"


def _stub_for(name: str) -> str | None:
    if stub := next((_STUBS[each] for each in _STUBS if re.fullmatch(each, name)), None):
        return stub
    if _ALLOWED.fullmatch(name) or _LOCKS.fullmatch(name):
        return None
    # With no parameter and no object to change, all that it does is its result, which the probes vary.
    is_getter = demangle(name).parameters == "" and not re.match("_ZN(?!K)", name)
    return "kopt_return_unknown" if is_getter else "kopt_missing"


def _read(image: bytes, kernels: Binary | None, is_original: bool) -> HostLibrary:
    elf: Any = ELFFile(io.BytesIO(image))
    functions, imports = {}, set()
    for symbol in elf.get_section_by_name(".symtab").iter_symbols():
        if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_shndx"] != "SHN_UNDEF":
            functions[symbol.name] = symbol["st_value"]
        elif symbol["st_info"]["type"] in ("STT_LOOS", "STT_TLS"):
            raise InputError("Its host code has a thread-local variable or an indirect function. Remove that.")
    for symbol in elf.get_section_by_name(".dynsym").iter_symbols():
        imports |= {symbol.name} if symbol.name and symbol["st_shndx"] == "SHN_UNDEF" else set()
    for name in sorted(each for each in imports if not _ALLOWED.fullmatch(each)):
        if is_original and _LOCKS.fullmatch(name):
            continue
        if is_original:
            raise InputError(f"it uses `{demangle(name).instance}`, which another file defines")
        fix = f"New host code may compute, use std:: and device-wide CUB, and call: {', '.join(CALLS)}."
        waits = " It would make the host wait." * bool(_WAITS.search(name))
        fix = "Use cudaMallocAsync." if name == "cudaMalloc" else fix
        raise InputError(f"Its host code calls {demangle(name).instance}.{waits} {fix}")
    loaded = (each for each in elf.iter_sections() if each["sh_addr"] and not _INCIDENTAL.match(each.name))
    code = digest(*(each.data() for each in loaded))
    return HostLibrary(image=image, functions=functions, imports=frozenset(imports), code=code, kernels=kernels)


@lru_cache(maxsize=1024)
def instance_of(symbol: str) -> str:
    """The same for a kernel, whichever compiler named it."""
    return spelled_instance(demangle(symbol).instance)


def recorder() -> Path:
    """The program that loads such a library and calls it."""
    sources = (str(_RUNTIME / name) for name in ("runtime.cpp", "steps.cpp"))
    arguments = [
        "-std=c++17",
        "-O1",
        "-w",
        "-U_FORTIFY_SOURCE",
        "-rdynamic",
        *_includes(),
        *sources,
        "-Wl,--no-as-needed",
        "-ldl",
        "-lm",
    ]
    return find_compiler(_USER).build_once("recorder", arguments, _runtime_digest())


def _includes() -> list[str]:
    return [f"-I{folder}" for folder in include_folders()]


@cache
def _runtime_digest() -> str:
    return digest(*(each.read_bytes() for each in (Path(__file__), *sorted(_RUNTIME.iterdir()))))
