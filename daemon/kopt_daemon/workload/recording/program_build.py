"""Builds a whole program against the recording runtime."""

import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import CompileFailure
from kopt_daemon.core.cache import drafted, mark_used
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.machine import processors
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.slices.slicing import translation_unit
from kopt_daemon.toolchain.host_compiler import BuildError, find_compiler, first_error
from kopt_daemon.toolchain.nvcc import ObjectFile
from kopt_daemon.toolchain.toolkit import include_folders
from kopt_daemon.workload.recording.missing_headers import compile_without_missing

PROGRAM = "program"
_LIBRARY = "libcuda.so.1"
_RUNTIME = Path(__file__).with_name("runtime")
_RECORDER = Path(__file__).parents[1] / "capture" / "injection"
_UNDEFINED = re.compile(r"undefined reference to [`']([\w.$]+)'")
_LIBRARIES = "cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|npp"
_STUBS = {
    r"cublasI[sdcz]am(ax|in)|cusparse\w*([nN]nz|GetSize)": "kopt_needs_result",
    rf"cuda(Mem(cpy|set)|Graph(Launch|Add))|({_LIBRARIES})(?!.*(Create|Destroy|Set))": "kopt_write_unseen",
    rf"cuda[A-Z]|nvtx|{_LIBRARIES}": "kopt_succeed",
    "": "kopt_missing",
}
"""For a call that nothing defines, by the start of its name: see runtime/unrecorded.cpp."""


def build_program(units: Sequence[Unit], arch: str, folder: Path) -> list[ObjectFile]:
    """Leaves `PROGRAM` in the folder. Any unit but the first may fail to compile, as long as it is not called."""
    wholes = [translation_unit(each.source, each.project) for each in units]
    with ThreadPoolExecutor(processors()) as pool:
        library = pool.submit(_runtime_library)
        compiled = list(pool.map(lambda unit, whole: compile_without_missing(unit, whole, arch), units, wholes))
    if isinstance(compiled[0], CompileFailure):
        raise InputError(f"it does not build with nvcc: {compiled[0].message}")
    objects = [each for each in compiled if isinstance(each, ObjectFile)]
    files = [folder / f"{index}.o" for index in range(len(objects))]
    for file, each in zip(files, objects, strict=True):
        file.write_bytes(each.image)
    _link([*files, shutil.copyfile(library.result(), folder / _LIBRARY)], folder)
    return objects


def _link(files: Sequence[Path], folder: Path) -> None:
    compiler = find_compiler("A dry run")
    # An old-style rpath comes before LD_LIBRARY_PATH, where the real driver may be.
    options = [
        "-fopenmp",
        "-Wl,-z,muldefs,--no-demangle,--disable-new-dtags,-rpath,$ORIGIN",
        "-o",
        str(folder / PROGRAM),
    ]
    try:
        compiler.run(*files, *options)
    except BuildError as error:
        names = sorted(set(_UNDEFINED.findall(str(error))))
        stubs = [f"-Wl,--defsym,{name}={next(_STUBS[at] for at in _STUBS if re.match(at, name))}" for name in names]
        try:
            compiler.run(_RUNTIME / "unrecorded.cpp", *files, *stubs, *options)
        except BuildError as again:
            raise InputError(f"it does not link: {first_error(str(again))}") from None


def runtime_digest() -> str:
    return digest(*(each.read_bytes() for folder in (_RUNTIME, _RECORDER) for each in sorted(folder.iterdir())))


def _runtime_library() -> Path:
    compiler = find_compiler("A dry run")
    flags = [
        "-std=c++17",
        "-w",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{_LIBRARY}",
        *(f"-I{at}" for at in include_folders()),
    ]
    target = state_folder("cache") / f"dry-run-{digest(compiler.version, runtime_digest(), *flags)}.so"
    if not mark_used(target):
        with drafted(target) as draft:
            compiler.run(*flags, _RUNTIME / "runtime.cpp", _RUNTIME / "program.cpp", "-ldl", "-o", draft)
    return target
