"""Compiles a slice in this process with NVRTC. It needs no GPU and no driver.

CCCL and cooperative groups take ten times as long to compile as a kernel, so their headers are precompiled.
"""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from kopt_daemon.core.build import Binary, CompileFailure, Program
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.hardware import arch_number
from kopt_daemon.core.home import node_id, state_folder
from kopt_daemon.toolchain.compiler_log import read_failure, read_resources
from kopt_daemon.toolchain.nvcc import architecture_of, compile_with_nvcc
from kopt_daemon.toolchain.plain_mistakes import is_plain_mistake
from kopt_daemon.toolchain.toolkit import choose_nvrtc, include_folders

_SHIMS = Path(__file__).with_name("shims")
# --minimal saves a fifth of a small compile by leaving out textures, surfaces and the device runtime.
_NEEDS_FULL_RUNTIME = re.compile(r"\b(tex|surf)(\d|Cube)|\bcuda(?!GridDependency|TriggerProgrammatic)[A-Z]|curand")
# NVRTC lacks these functions of programmatic dependent launch, which nvcc's headers define in the same way.
_DEPENDENT_LAUNCH = {
    "cudaGridDependencySynchronize": "wait",
    "cudaTriggerProgrammaticLaunchCompletion": "launch_dependents",
}
_FIRST_WITH_SUFFIX = 90
_NEEDS_SUFFIX = re.compile(r"not supported on \.target|_SM_\d+a_")


def compile_program(program: Program, arch: str, may_use_nvcc: bool = True) -> Binary | CompileFailure:
    """One compile gives the cubin with line information, the PTX, the linker's names and the kernel's resources."""
    _check_arch(arch)
    if len(program.names) > 1:  # A managed variable has no constant address to be named by, and no host shares it here.
        program = program.model_copy(update={"text": re.sub(r"\b__managed__\b", "__device__", program.text)})
    arch = architecture_of(program, arch)
    result = _compile_with_fallback(program, arch, may_use_nvcc)
    # A project that names its architectures has chosen. Otherwise code that uses `wgmma` can only be meant for sm_90a.
    may_gain_suffix = arch_number(arch) >= _FIRST_WITH_SUFFIX and arch[-1].isdigit() and not program.architectures
    if isinstance(result, CompileFailure) and may_gain_suffix and _NEEDS_SUFFIX.search(result.log):
        return _compile_with_fallback(program, arch + "a", may_use_nvcc)
    return result


def toolkit_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        choose_nvrtc()
        nvrtc.nvrtcVersion()
    except Exception as error:  # The bindings raise their own types, which differ between versions.
        raise UnavailableError(
            f"NVRTC cannot be loaded ({str(error).partition(chr(10))[0]}). Run: pip install nvidia-cuda-nvrtc"
        ) from error
    return nvrtc


def supported_architectures() -> list[str]:
    return [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]


def _check_arch(arch: str) -> None:
    supported = supported_architectures()
    if arch not in supported and not (arch[-1:] in ("a", "f") and arch[:-1] in supported):
        raise InputError(f"CUDA {toolkit_version()} cannot compile for '{arch}'. Choose from: {', '.join(supported)}.")


def _options(program: Program, arch: str) -> list[str]:
    options = [f"--gpu-architecture={arch}", "-lineinfo", "-default-device", "--ptxas-options=-v", "--device-int128"]
    if uses_slow_headers(program.text):
        options.append("-DKOPT_WITH_CCCL")
    elif not _NEEDS_FULL_RUNTIME.search(program.text):
        options.append("--minimal")
    if re.search(r"^#define NDEBUG\b", program.text, re.MULTILINE):
        options.append("-DNDEBUG=1")  # NVRTC defines `assert` before it reads the program.
    if re.search(r"\bregister\b", program.text):
        options.append("-Dregister=")  # NVRTC refuses the keyword, which the slower nvcc ignores.
    used = ((name, action) for name, action in _DEPENDENT_LAUNCH.items() if name in program.text)
    options += [f'-D{name}()=asm volatile("griddepcontrol.{action};" ::: "memory")' for name, action in used]
    # The driver's cache would answer a repeated compile without the log that holds the register count.
    options += ["--no-cache", "-D__extension__="]
    options.append("--diag-suppress=2361")  # As nvcc, it then allows a narrowing conversion in braces.
    options += [f"-I{folder}" for folder in (_SHIMS, *include_folders())]
    return [*options, *program.flags]


@lru_cache(maxsize=64)
def _compile_with_fallback(program: Program, arch: str, may_use_nvcc: bool) -> Binary | CompileFailure:
    options = _options(program, arch)
    if text := with_header_prefix(program.text):
        with _PCH_LOCK:
            # 20283 says that `#line` stops a second header from being made.
            options += ["--pch", f"--pch-dir={_pch_folder().name}", "--pch-messages=false", "--diag-suppress=20283"]
            result = _compile(program.model_copy(update={"text": text}), arch, options)
    else:
        result = _compile(program, arch, options)
    if isinstance(result, CompileFailure) and may_use_nvcc and not is_plain_mistake(result, program, _SHIMS):
        return compile_with_nvcc(program, arch) or result
    return result


def _compile(program: Program, arch: str, options: list[str]) -> Binary | CompileFailure:
    nvrtc = _nvrtc()
    _, handle = nvrtc.nvrtcCreateProgram(program.text.encode("utf-8", "replace"), b"kopt_slice.cu", 0, [], [])

    def output(size: Callable[..., Any], read: Callable[..., Any]) -> bytes:
        buffer = bytearray(size(handle)[1])
        read(handle, buffer)
        return bytes(buffer)

    try:
        expressions = {name: f"&{name.removeprefix('&')}".encode() for name in program.names}
        for expression in expressions.values():
            nvrtc.nvrtcAddNameExpression(handle, expression)
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        log = _text(output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return read_failure(log, program)
        symbols = {name: nvrtc.nvrtcGetLoweredName(handle, each)[1].decode() for name, each in expressions.items()}
        return Binary(
            arch=arch,
            image=output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            symbols=symbols,
            ptx=_text(output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
            resources=read_resources(log, next(iter(symbols.values()), "")),
            log=log,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _text(output: bytes) -> str:
    return output.rstrip(b"\0").decode("utf-8", "replace")


# NVRTC keeps one heap for precompiled headers in each process.
_PCH_LOCK = threading.Lock()

_INCLUDE = re.compile(r"^[ \t]*#include [<\"](.+)[>\"]$", re.MULTILINE)
_SLOW = re.compile(r"cooperative_groups.*|(cub|cuda|thrust)/.*|cuda_(pipeline|awbarrier)\.h|utility|array|tuple")
_MAY_AFFECT_HEADERS = re.compile(r"^[ \t]*#\s*(if|define\s+(_|CUDA_|CUB_|CCCL_|LIBCU|NDEBUG))", re.MULTILINE)


def uses_slow_headers(text: str) -> bool:
    return any(_SLOW.fullmatch(name) for name in _INCLUDE.findall(text))


def with_header_prefix(text: str) -> str | None:
    """The text with its includes repeated ahead of any `#line`, where NVRTC can precompile them. Those after a
    directive that may affect them are left where they are. None if that leaves no slow one."""
    unsafe = _MAY_AFFECT_HEADERS.search(text)
    includes = list(_INCLUDE.finditer(text, 0, unsafe.start() if unsafe else len(text)))
    if not any(_SLOW.fullmatch(each[1]) for each in includes):
        return None
    prefix = "".join(f"#include <{name}>\n" for name in dict.fromkeys(each[1] for each in includes))
    return f"{prefix}#pragma nv_hdrstop\n#line 1\n{text}"


@cache
def _pch_folder() -> tempfile.TemporaryDirectory[str]:
    """Only the process that made a precompiled header can load it, so the folder goes when the process does."""
    parent = state_folder("cache", "headers", node_id())
    for left_behind in parent.iterdir():
        if not Path("/proc", left_behind.name.partition("-")[0]).exists():
            shutil.rmtree(left_behind, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"{os.getpid()}-", dir=parent, ignore_cleanup_errors=True)
