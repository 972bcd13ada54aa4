"""nvcc: the fallback for slices that NVRTC cannot compile, and the check that an edit leaves a file building."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kopt_daemon.model.build import Binary, CompileFailure, Program
from kopt_daemon.model.home import child_environment
from kopt_daemon.model.source import FileChange, Project
from kopt_daemon.toolchain.compiler_log import read_failure, read_resources
from kopt_daemon.toolchain.process import find_tool

_TIMEOUT_S = 300
_POINTER = "kopt_name_"
_OPTION = re.compile(
    r"--(use_fast_math|restrict|extra-device-vectorization|(std|maxrregcount|ftz|fmad|prec-\w+)=[\w+]+)"
)
_LANGUAGE = ("-x", "cu", "--expt-relaxed-constexpr", "--extended-lambda")


def compile_with_nvcc(program: Program, arch: str) -> Binary | CompileFailure | None:
    """None where there is no nvcc."""
    nvcc = find_tool("nvcc")
    if nvcc is None:
        return None
    # Taking each name's address instantiates it, and the PTX then spells out what the linker calls it.
    pointers = "".join(
        f"__device__ auto {_POINTER}{index} = &{name.removeprefix('&')};\n" for index, name in enumerate(program.names)
    )
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
        folder = Path(temporary)
        (folder / "slice.cu").write_text(f"{program.text}\n{pointers}", encoding="utf-8", errors="replace")
        options = [f"-arch={arch}", "-cubin", "-lineinfo", "-Xptxas=-v", "--keep", *_options(program.flags)]
        succeeded, log = _run([nvcc, *_LANGUAGE, *options, "slice.cu"], folder)
        if not succeeded:
            return read_failure(log, program)
        ptx = next(folder.glob("slice*.ptx")).read_text(encoding="utf-8", errors="replace")
        image = (folder / "slice.cubin").read_bytes()
    lowered = dict(re.findall(rf"{_POINTER}(\d+) = (?:generic\()?([\w$]+)", ptx))
    symbols = {name: lowered[str(index)] for index, name in enumerate(program.names)}
    resources = read_resources(log, next(iter(symbols.values()), ""))
    return Binary(arch=arch, image=image, symbols=symbols, ptx=ptx, resources=resources, log=log)


def breaks_build(change: FileChange, project: Project, arch: str) -> str | None:
    """nvcc's first error, if the whole file built before the change and does not after it. Otherwise None.

    `project` comes from `source.slicing.with_resolved_flags`.
    """
    nvcc = find_tool("nvcc")
    if nvcc is None:
        return None
    built, log = _build(nvcc, change.path, change.after, project.flags, arch)
    if built or not _build(nvcc, change.path, change.before, project.flags, arch)[0]:
        return None
    return f"the file no longer builds with nvcc: {read_failure(log).message}"


def _build(nvcc: str, path: str, text: str, flags: Sequence[str], arch: str) -> tuple[bool, str]:
    """nvcc hands its arguments to a shell, so macros go into the text and folders behind links with plain names."""

    def values(prefix: str) -> list[str]:
        return [flag.removeprefix(prefix) for flag in flags if flag.startswith(prefix)]

    lines = [f"#define {each.replace('=', ' ', 1) if '=' in each else each + ' 1'}" for each in values("-D")]
    lines += [f'#include "{name}"' for name in values("-include=")]
    lines += [f"#line 1 {json.dumps(Path(path).name, ensure_ascii=False)}", text, ""]
    options = [*_options(flags), *([f"-arch={arch}"] if arch.startswith("sm_") else [])]
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
        folder = Path(temporary)
        for index, included in enumerate([Path(path).parent, Path(path).resolve().parent, *map(Path, values("-I"))]):
            (folder / f"include{index}").symlink_to(included.absolute())
            options.append(f"-Iinclude{index}")
        (folder / "edited.cu").write_text("\n".join(lines), encoding="utf-8", errors="replace")
        return _run([nvcc, *_LANGUAGE, *options, "-c", "edited.cu"], folder)


def _options(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if _OPTION.fullmatch(flag)]


def _run(command: list[str], folder: Path) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=child_environment() | {"TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return False, f"nvcc fatal: it did not finish in {_TIMEOUT_S} s"
    return done.returncode == 0, done.stdout.decode(errors="replace")
