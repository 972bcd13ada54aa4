"""The few changes that turn device code into host C++ and that no macro can make. Line numbers stay as they are."""

import re
from collections.abc import Sequence

from kopt_daemon.model.build import Program

# What these declare for device code is in the precompiled header already.
_BUILT_IN = (
    "cuda|cuda_runtime|cuda_runtime_api|device_launch_parameters|device_functions|device_atomic_functions|"
    "vector_types|vector_functions|math_functions|builtin_types|driver_types|host_defines|cuda_profiler_api|"
    r"sm_\d+_\w+"
)
_BUILT_IN_INCLUDE = re.compile(rf'^[ \t]*#[ \t]*include[ \t]*[<"](?:{_BUILT_IN})\.h[>"]', re.MULTILINE)
_ASM = re.compile(r'\b(?:asm|__asm|__asm__)\b(?P<gap>(?:\s|volatile\b|__volatile__\b)*)\((?P<empty>\s*""\s*(?=[:)]))?')
_NESTED = r"(?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*"
_BOUNDED_KERNEL = re.compile(
    rf"^(?![ \t]*#).*?\b__launch_bounds__\s*\((?P<bounds>{_NESTED})\)[^;{{}}]*\{{", re.MULTILINE
)
_FUNCTION_POINTER = re.compile(r"\s*(?:&|\(|static_cast\b)")


def export_name(index: int) -> str:
    return f"kopt_export_{index}"


def host_source(program: Program) -> str:
    text = _BUILT_IN_INCLUDE.sub("", program.text)
    text = _ASM.sub(_replace_asm, text)
    text = _BOUNDED_KERNEL.sub(_check_bounds, text)
    exports = [
        f"KOPT_DESCRIBE({export_name(index)}, {name if _FUNCTION_POINTER.match(name) else '&' + name})"
        for index, name in enumerate(program.names)
    ]
    return "\n".join([*_definitions(program.flags), '#line 1 "kernel.cu"', text, '#line 1 "<exports>"', *exports, ""])


def language_standard(flags: Sequence[str]) -> str:
    return "-std=c++20" if any(flag.endswith("c++20") for flag in flags) else "-std=c++17"


def _replace_asm(match: re.Match[str]) -> str:
    macro = "KOPT_EMPTY_ASM" if match["empty"] else "KOPT_INLINE_PTX"
    return macro + re.sub(r"\w", "", match["gap"]) + "(" + (match["empty"] or "")


def _check_bounds(match: re.Match[str]) -> str:
    bounds = re.sub(r"//.*|[\\\n]", " ", match["bounds"])
    return f"{match[0]} kopt::check_launch_bounds({bounds});"


def _definitions(flags: Sequence[str]) -> list[str]:
    """Macros go in the text: on the command line they would invalidate the precompiled header."""
    lines = []
    for flag in re.sub(r"(?m)^(-[DU])\n", r"\1", "\n".join(flags)).splitlines():
        if match := re.fullmatch(r"(?:-D|--define-macro=)([^=]+)(?:=(.*))?", flag):
            lines.append(f"#define {match[1]} {'1' if match[2] is None else match[2]}")
        elif match := re.fullmatch(r"(?:-U|--undefine-macro=)(\w+)", flag):
            lines.append(f"#undef {match[1]}")
    return lines
