"""Which variables and arguments a module can write. The compiler has resolved pointers, references and methods."""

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
    return written.union(*(symbols & _escaping(function) for function in _functions(code)))


def read_only_parameters(ptx: str) -> dict[str, list[int]]:
    """For each kernel, the places of those whose value, if it is or holds an address, is only ever loaded from."""
    found = {}
    for function in _functions(_NOT_CODE.sub("", ptx)):
        name, escaping = function.partition("(")[0].strip(), _escaping(function)
        places = re.findall(rf"{re.escape(name)}_param_(\d+)", function.partition(")")[0]) if name else ()
        found[name] = [int(place) for place in places if f"{name}_param_{place}" not in escaping]
    return found


def _functions(code: str) -> list[str]:
    return re.split(r"\.(?:entry|func)\b", code)[1:]


def _escaping(function: str) -> set[str]:
    flows: dict[str, set[str]] = {}
    escaping: set[str] = set()
    for found in filter(None, (_INSTRUCTION.match(line.strip(" \t{}")) for line in re.split("[;\n]", function))):
        operands = _OPERAND.findall(found[2])
        if found[1] in _ADDRESS_ARITHMETIC:
            flows.setdefault(operands[0], set()).update(operands[1:])
        elif found[0].startswith("ld.param"):
            for register in _OPERAND.findall(found[2].partition("[")[0]):
                flows.setdefault(register, set()).update(_OPERAND.findall(found[2].partition("[")[2]))
        elif found[1] not in _READS:
            escaping.update(operands)
    return closure(escaping, lambda each: flows.get(each, ()))
