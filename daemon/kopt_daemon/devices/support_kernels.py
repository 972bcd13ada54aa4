"""kopt's own kernels, built once for each architecture."""

import re
from importlib.resources import files

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Binary, CompileFailure, Program
from kopt_daemon.core.cache import keep_text
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.home import state_folder
from kopt_daemon.devices.buffer_contents import Contents, OverlayPattern, Required
from kopt_daemon.toolchain.toolkit import cuda_major

ELEMENT_CODES = {element: code for code, element in enumerate(Element)}
CONTENTS_CODES = {contents: code for code, contents in enumerate(Contents)}
PATTERN_CODES = {pattern: code for code, pattern in enumerate(OverlayPattern)}
REQUIRED_CODES = {required: code for code, required in enumerate(Required)}
_SOURCES = ("elements.cuh", "offsets.cuh", "verify.cu", "rounding.cu", "required.cu", "relocate.cu")


def _program(*sources: str) -> Program:
    codes = [*ELEMENT_CODES.items(), *CONTENTS_CODES.items()]
    text = "".join(f"#define KOPT_{member.name} {code}\n" for member, code in codes)
    text += "".join(f"#define KOPT_PATTERN_{member.name} {code}\n" for member, code in PATTERN_CODES.items())
    text += "".join(f"#define KOPT_REQUIRED_{member.name} {code}\n" for member, code in REQUIRED_CODES.items())
    text += "".join((files("kopt_daemon.devices") / "kernels" / name).read_text() for name in sources)
    return Program(text=text, names=tuple(re.findall(r"__global__ void (\w+)", text)))


def cpu_support() -> Binary:
    from kopt_daemon.toolchain.cpu_build import compile_for_cpu

    return compile_for_cpu(_program(*_SOURCES), checked=False)


def _gpu_program() -> Program:
    return _program(*_SOURCES, "measure.cu")


def mangled_prefixes() -> list[str]:
    """How the linker's name of each of these kernels starts. Its parameters' types follow."""
    return [f"_Z{len(name)}{name}" for name in _gpu_program().names]


def gpu_support(arch: str) -> Binary:
    program = _gpu_program()
    cached = state_folder("cache") / f"support-{digest(program.text, arch, str(cuda_major()))}.json"
    try:
        return Binary.model_validate_json(cached.read_bytes())
    except (OSError, ValueError):
        pass
    from kopt_daemon.toolchain.nvrtc import compile_program

    binary = compile_program(program, arch)
    if isinstance(binary, CompileFailure):
        raise UnavailableError(f"NVRTC cannot build for {arch}: {binary.message}. kopt needs sm_75 or newer.")
    binary = binary.model_copy(update={"ptx": ""})
    keep_text(cached, binary.model_dump_json())
    return binary
