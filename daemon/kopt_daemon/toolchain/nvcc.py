"""nvcc: it takes the slices that NVRTC cannot, lists a file's instances, and checks that an edit leaves it building."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import INSTANCE_NAMES, Binary, CompileFailure, Libraries, Program
from kopt_daemon.core.cache import keep_text, mark_used
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.hardware import arch_number
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.source import FileChange, TranslationUnit
from kopt_daemon.toolchain.compiler_log import read_failure, read_resources
from kopt_daemon.toolchain.process import find_tool, raise_if_killed, run_compiler
from kopt_daemon.toolchain.toolkit import include_folders

_TIMEOUT_S = 300
_PARALLEL_BUILDS = 4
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
    text = f'{program.text}\n#line 1 "{INSTANCE_NAMES}"\n{pointers}'
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
        folder = Path(temporary)
        options = [arch_option(arch), "-cubin", "-lineinfo", "-Xptxas=-v", "--keep", *_options(program.flags)]
        succeeded, log = _run_slice(nvcc, text, program.libraries, options, folder)
        if not succeeded:
            return read_failure(log, program)
        ptx = next(folder.glob("slice*.ptx")).read_text(encoding="utf-8", errors="replace")
        image = (folder / "slice.cubin").read_bytes()
    lowered = dict(re.findall(rf"{_POINTER}(\d+) = (?:generic\()?([\w$]+)", ptx))
    symbols = {name: lowered[str(index)] for index, name in enumerate(program.names)}
    resources = read_resources(log, next(iter(symbols.values()), ""))
    return Binary(arch=arch, image=image, symbols=symbols, ptx=ptx, resources=resources, log=log)


def with_suffix(arch: str, named: Sequence[str]) -> str:
    """`sm_90a` for `sm_90`, if that is among the project's architectures."""
    return next((arch + suffix for suffix in "af" if arch + suffix in named), arch)


def tests_suffix(text: str, arch: str) -> bool:
    """Whether the code has a branch for this architecture's `a` variant, such as sm_90a."""
    return f"__CUDA_ARCH_FEAT_SM{arch_number(arch)}_ALL" in text


def architecture_of(program: Program, arch: str) -> str:
    """A project that names no architecture gets the suffix that its code has a branch for. A build that stands in for
    another architecture, by defining `__CUDA_ARCH__`, must not take that branch."""
    if not tests_suffix(program.text, arch):
        return with_suffix(arch, program.architectures)
    plain = arch.rstrip("af")
    if re.search(r"(?m)^#define __CUDA_ARCH__ ", program.text):
        return plain
    return with_suffix(arch, program.architectures) if program.architectures else f"{plain}a"


def arch_option(arch: str) -> str:
    """`-arch=sm_90a` would also make PTX for plain sm_90, which has no `wgmma`."""
    return f"-arch={arch}" if arch[-1].isdigit() else f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"


@lru_cache(maxsize=4)
def library_names(libraries: Libraries) -> frozenset[str]:
    """Every word in the headers that nvcc would read ahead of a slice, macros' names included."""

    def preprocess(nvcc: str) -> list[str] | None:
        with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
            succeeded, text = _run_slice(nvcc, "", libraries, ["-E", "-Xcompiler=-dD"], Path(temporary))
        return sorted(set(re.findall(r"\b[A-Za-z_]\w*", text))) if succeeded else None

    # The folders' times change when a header is installed.
    folders = (*map(Path, (*libraries.folders, "/usr/include", "/usr/local/include")), *include_folders())
    stamps = (str(each.stat().st_mtime_ns) for each in folders if each.is_dir())
    return frozenset(_cached_words(preprocess, libraries.model_dump_json(), *stamps))


def entries_of(unit: TranslationUnit, texts: dict[Path, str], arch: str, key: str) -> list[str]:
    """The linker's name for each kernel that the unit instantiates. `texts` stand in for those files."""

    def build(nvcc: str) -> list[str] | None:
        built, log = _build(nvcc, unit, texts, arch, ("-cubin", "-Xptxas=-v"))
        return re.findall(r"Compiling entry function '([^']+)'", log)[::-1] if built else None

    return _cached_words(build, unit.path, arch, key, *unit.flags)


class ObjectFile(NamedTuple):
    image: bytes
    ptx: str
    log: str


def compile_object(
    unit: TranslationUnit, arch: str, texts: dict[Path, str] | None = None
) -> ObjectFile | CompileFailure:
    """Host and device code, with what `ptxas -v` says of each kernel. Device functions may be another unit's."""
    if (nvcc := find_tool("nvcc")) is None:
        raise UnavailableError("nvcc was not found. Install nvidia-cuda-nvcc")
    options = ("-c", "-O1", "-Xptxas=-v,-c", "--keep", "-Xcompiler=-fopenmp,-fpermissive,-w")
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
        folder = Path(temporary)
        built, log = _build_in(folder, nvcc, unit, texts or {}, arch, options)
        if not built:
            return read_failure(log)
        ptx = next(folder.glob("edited*.ptx")).read_text(encoding="utf-8", errors="replace")
        return ObjectFile((folder / "edited.o").read_bytes(), ptx, log)


def compile_slice_object(program: Program, arch: str, options: Sequence[str], target: Path) -> Binary | CompileFailure:
    """Writes a slice's host code to `target`, and returns all of its kernels, each under the linker's name."""
    if (nvcc := find_tool("nvcc")) is None:
        raise UnavailableError("This host code needs nvcc, which was not found. Install nvidia-cuda-nvcc.")
    folder = target.parent
    options = [arch_option(arch), "-c", "-lineinfo", "-Xptxas=-v", "--keep", *_options(program.flags), *options]
    succeeded, log = _run_slice(nvcc, program.text, program.libraries, [*options, "-o", target.name], folder)
    if not succeeded:
        return read_failure(log, program)
    ptx = next(folder.glob("slice*.ptx")).read_text(encoding="utf-8", errors="replace")
    symbols = {name: name for name in re.findall(r"Compiling entry function '([^']+)'", log)}
    return Binary(arch=arch, image=next(folder.glob("slice*.cubin")).read_bytes(), symbols=symbols, ptx=ptx, log=log)


def _cached_words(find: Callable[[str], list[str] | None], *key: str) -> list[str]:
    """None are found where there is no nvcc, or it fails."""
    if (nvcc := find_tool("nvcc")) is None:
        return []
    file = state_folder("cache", "nvcc") / digest(os.path.realpath(nvcc), *key)
    with suppress(OSError):
        mark_used(file)
        return file.read_text("utf-8").split()
    if (words := find(nvcc)) is not None:
        keep_text(file, "\n".join(words))
    return words or []


def _run_slice(nvcc: str, text: str, libraries: Libraries, options: Sequence[str], folder: Path) -> tuple[bool, str]:
    """kopt's own headers and the project's folders come after nvcc's, so that they only supply what it lacks."""
    (folder / "slice.cu").write_text(libraries.preamble() + text, encoding="utf-8", errors="replace")
    searched = []
    for index, included in enumerate((*map(Path, libraries.folders), *include_folders())):
        (folder / f"include{index}").symlink_to(included)
        searched.append(f"-Xcompiler=-idirafter,include{index}")
    return _run([nvcc, *_LANGUAGE, *options, *searched, "slice.cu"], folder)


def breaks_build(changes: Sequence[FileChange], units: Sequence[TranslationUnit], arch: str) -> str | None:
    """nvcc's first error, if one of the units built before the changes and does not after them. Otherwise None."""
    nvcc = find_tool("nvcc")
    if nvcc is None:
        return None
    before = {Path(change.path).resolve(): change.before for change in changes}
    after = {Path(change.path).resolve(): change.after for change in changes}
    changed = {path for path in after if before[path] != after[path]}

    def check(unit: TranslationUnit) -> str | None:
        if changed.isdisjoint(Path(path).resolve() for path in (unit.path, *unit.headers)):
            return None
        built, log = _build(nvcc, unit, after, arch)
        if built or not _build(nvcc, unit, before, arch)[0]:
            return None
        return f"{Path(unit.path).name} no longer builds with nvcc: {read_failure(log).message}"

    with ThreadPoolExecutor(_PARALLEL_BUILDS) as pool:
        return next(filter(None, pool.map(check, units)), None)


def _build(
    nvcc: str, unit: TranslationUnit, texts: dict[Path, str], arch: str, output: Sequence[str] = ("-c",)
) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
        return _build_in(Path(temporary), nvcc, unit, texts, arch, output)


def _build_in(
    folder: Path, nvcc: str, unit: TranslationUnit, texts: dict[Path, str], arch: str, output: Sequence[str]
) -> tuple[bool, str]:
    """nvcc hands its arguments to a shell, so macros go into the text and folders behind links with plain names."""

    def values(prefix: str) -> list[str]:
        return [flag.removeprefix(prefix) for flag in unit.flags if flag.startswith(prefix)]

    path = Path(unit.path)
    lines = [f"#define {each.replace('=', ' ', 1) if '=' in each else each + ' 1'}" for each in values("-D")]
    lines += [f'#include "{name}"' for name in values("-include=")]
    lines += [f"#line 1 {json.dumps(path.name, ensure_ascii=False)}", texts.get(path.resolve(), unit.text), ""]
    options = [*_options(unit.flags), *([arch_option(arch)] if arch.startswith("sm_") else [])]
    searched = [each.resolve() for each in (path.parent, path.resolve().parent, *map(Path, values("-I")))]
    edited = {header: texts[header] for header in map(Path, unit.headers) if header in texts}
    places = _mirror(folder / "tree", [*searched, *(Path(each).parent for each in unit.headers)], edited)
    for index, included in enumerate(searched):
        (folder / f"include{index}").symlink_to(places.get(included, included))
        options.append(f"-Iinclude{index}")
    (folder / "edited.cu").write_text("\n".join(lines), encoding="utf-8", errors="replace")
    return _run([nvcc, *_LANGUAGE, *options, *output, "edited.cu"], folder)


def _mirror(tree: Path, folders: Sequence[Path], texts: dict[Path, str]) -> dict[Path, Path]:
    """Copies the folders as links, with `texts` in place of those files, so that every `#include` finds the edit."""
    if not texts:
        return {}
    top = Path(os.path.commonpath(folders))
    copied = {up for folder in folders for up in (folder, *folder.parents) if up.is_relative_to(top) and up.is_dir()}
    places = {path: tree / path.relative_to(top) for path in (*copied, *texts)}
    for folder in sorted(copied):
        places[folder].mkdir()
        for entry in folder.iterdir() if os.access(folder, os.R_OK) else ():
            if entry not in places:
                target = Path(os.path.realpath(entry)) if entry.is_symlink() else entry
                (places[folder] / entry.name).symlink_to(places.get(target, target))
    for path, text in texts.items():
        places[path].write_text(text, encoding="utf-8", errors="replace")
    return places


def _options(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if _OPTION.fullmatch(flag)]


def _run(command: list[str], folder: Path) -> tuple[bool, str]:
    try:
        done = run_compiler(command, _TIMEOUT_S, folder, {"TMPDIR": str(folder)})
    except TimeoutError:
        return False, f"nvcc fatal: it did not finish in {_TIMEOUT_S} s"
    raise_if_killed("nvcc", done.status, done.output)
    return done.status == 0, done.output
