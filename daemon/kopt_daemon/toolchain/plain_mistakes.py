"""Tells the errors of NVRTC that nvcc would only repeat, ten times slower."""

import re
from pathlib import Path

from kopt_daemon.core.build import INSTANCE_NAMES, CompileFailure, Program
from kopt_daemon.toolchain.compiler_log import first_cause
from kopt_daemon.toolchain.nvcc import library_names
from kopt_daemon.toolchain.toolkit import include_folders

_UNDEFINED = re.compile(r'identifier "((?!__|typeof|asm)\w+)" is undefined')
_UNFINISHED = re.compile(r'expected a "[;)}\]]"|missing closing quote|comment unclosed')
_LEFT_OUT = re.compile(r"expected (an expression|an identifier|a member name|a statement)")
_WRONG_TYPE = re.compile(
    r"a value of type .* cannot be|operand types are incompatible|operand of .* must be a pointer"
    r"|expression must (be a modifiable lvalue|have (arithmetic|integral|class|pointer|bool))|class .* has no member"
    r"|no suitable (conversion function|user-defined conversion|constructor)|.* has already been declared in"
    r"|(?P<call>argument of type .* is incompatible|too (few|many) arguments in function call)"
)
_BUILT_IN_TYPE = re.compile(
    r"const|volatile|__restrict__|(un)?signed|void|bool|size_t|dim3|u?(char|short|int|long|longlong|float|double)[1-4]?"
)
_LIBRARY_OR_GNU = re.compile(r"""::|["']|\.\w+\s*=[^;]*\}|\)\s*\{[^;]*\}""")
"""A qualified name, a literal that GNU C++ converts more freely, or one of its forms of initializer."""


def is_plain_mistake(failure: CompileFailure, program: Program, shims: Path) -> bool:
    """What typing leaves behind, and what ptxas refuses. nvcc has more headers than `shims`, and GNU's extensions."""
    error = first_cause(failure.log)
    if error is None or any(Path(failure.file or "").is_relative_to(each) for each in (shims, *include_folders())):
        return False
    if name := _UNDEFINED.match(error["text"]):
        return name[1] not in library_names(program.libraries)
    if failure.file == INSTANCE_NAMES or error[0].startswith("ptxas"):
        return True
    quoted, _, below = failure.log[error.end() :].lstrip("\n").partition("\n")
    # GNU's extensions give these messages too, but at the token that opens them.
    column = below.partition("\n")[0].find("^")
    is_left_out = _LEFT_OUT.match(error["text"]) and column >= 0 and quoted.startswith(tuple(";,=)]}"), column)
    is_extension = re.search(r"\b__(?!global|device|host|shared|restrict|syncthreads)", quoted)
    is_plain = is_left_out or _UNFINISHED.match(error["text"]) or _is_wrong_type(error["text"], quoted, program)
    return bool(is_plain and not is_extension)


def _is_wrong_type(message: str, line: str, program: Program) -> bool:
    """Between built-in types and the user's own, which both compilers see alike."""
    if not (found := _WRONG_TYPE.match(message)) or _LIBRARY_OR_GNU.search(line) or "__attribute__" in program.text:
        return False
    types = re.findall(r'(?:type|class|from|to|and|\() ?"([^"]*)"', message)
    names = {name for each in types for name in re.findall(r"[A-Za-z_]\w*", each)}
    own = set(re.findall(r"\b(?:struct|class|union|enum)\s+(\w+)\s*[{:]", program.text))
    # A library's function may have more overloads in nvcc's headers.
    called = set(re.findall(r"(\w+)\s*\(", line)) - {"if", "for", "while"} if found["call"] else set()
    defined = set(re.findall(r"__device__[^;{}()]*?(\w+)\s*\([^;{}]*\{", program.text)) if called else set()
    return called <= defined and all(name in own or _BUILT_IN_TYPE.fullmatch(name) for name in names)
