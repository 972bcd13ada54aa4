"""Which `__device__` variables a module can write. The compiler has resolved pointers, references and methods."""

import re

from kopt_daemon.core.base import closure

_DECLARATION = re.compile(r"(?m)^(?:\.\w+ )?\.global (?:\.\S+ |\d+ )*([\w$]+)")
_NOT_CODE = re.compile(r"(?m)//.*|^\s*\.(?:loc|file)\b.*|\.section\s+\.debug[\s\S]*")
_INSTRUCTION = re.compile(r"(?:@!?%\w+\s+)?([a-z]\w*)\S*\s+(.*)")
_OPERAND = re.compile(r"[%\w$]+")
_ADDRESS_ARITHMETIC = frozenset({"mov", "cvta", "add", "sub", "mad", "selp", "and", "or"})
_READS = frozenset({"ld", "ldu", "setp", "prefetch"})


def written_variables(ptx: str) -> set[str]:
    """The symbols whose address has any use but a load: it may be stored to, or kept for something that stores."""
    if not (symbols := set(_DECLARATION.findall(ptx))):
        return set()
    code = _NOT_CODE.sub("", ptx)
    written = symbols & set(re.findall(r"generic\(([\w$]+)\)", code))
    for function in re.split(r"\.(?:entry|func)\b", code)[1:]:
        flows: dict[str, set[str]] = {}
        escaping: set[str] = set()
        for found in filter(None, (_INSTRUCTION.match(line.strip(" \t{}")) for line in re.split("[;\n]", function))):
            operands = _OPERAND.findall(found[2])
            if found[1] in _ADDRESS_ARITHMETIC:
                flows.setdefault(operands[0], set()).update(operands[1:])
            elif found[1] not in _READS:
                escaping.update(operands)
        written |= symbols & _origins(escaping, flows)
    return written


def _origins(registers: set[str], flows: dict[str, set[str]]) -> set[str]:
    return closure(registers, lambda each: flows.get(each, ()))
