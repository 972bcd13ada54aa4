"""Parses a PTX module, each function on first use, and inlines a kernel's calls into one list of instructions."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate
from kopt_daemon.ptx.values import encode, is_number


class Position(NamedTuple):
    file: int
    line: int
    column: int


class Operand(NamedTuple):
    """One name or number, a `{vector}`, `a|b` or `(list)` of them, or an `[address+offset]`."""

    names: tuple[str, ...]
    offset: int | None = None
    """None unless this is an address."""


class Instruction(NamedTuple):
    opcode: str
    modifiers: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = ()
    guard: str | None = None
    """A predicate, after `!` if it is negated."""
    origin: tuple[Position, ...] = ()
    """The source position, then each call that it was inlined at."""


class Variable(NamedTuple):
    name: str
    space: str
    size: int
    """Zero for an array of no stated length, such as dynamic shared memory."""
    alignment: int
    contents: bytes = b""


Statement: TypeAlias = Instruction | str
"""A `str` is a label."""


@dataclass
class Body:
    statements: list[Statement] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


@dataclass
class Function:
    results: list[Variable]
    parameters: list[Variable]
    text: str

    @cached_property
    def body(self) -> Body:
        return _BodyParser().parse(self.text)


@dataclass
class Module:
    functions: dict[str, Function]
    variables: dict[str, Variable]
    files: dict[int, str]


_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)".*$', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEADER = re.compile(r"\.(?:entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?[^{;]*([{;])")
_BRACE = re.compile(r"[{}]")
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\s+((?:\.[\w:]+(?:\([^)]*\)|\s+\d+)?\s*)+)([\w$%]+)((?:\[\d*\])*)"
    r"(?:\s*=([^;]*))?"
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$%]+)\s*:(?!:)|\.loc\s([^\n]*)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[([^\]]*)\]|[{(]([^})]*)[})]|([^,\s]+(?:\s*\|\s*[^,\s]+)?)")
_NAME = re.compile(r"[^,|\s{}]+")
_DISPLACED = re.compile(r"\s*([\w$%]+)\s*(?:([-+][^,]*))?")
_INTEGER = re.compile(r"\b(?:(0[0-7]+)|(0[xXbB][\da-fA-F]+|\d+))[uU]?\b|WARP_SZ")
_ARITHMETIC = re.compile(r"(?<![^,{])(?:[-+*/%<>&|^~()\s]|\b(?:0[xXbB][\da-fA-F]+|\d+)[uU]?\b|WARP_SZ)++(?![^,}])")
_PLAIN_NUMBER = re.compile(r"\s*(?:-?\w+(?<!WARP_SZ))?\s*")
_POSITION = re.compile(r"(?:^|inlined_at)\s*(\d+)\s+(\d+)\s+(\d+)")


@lru_cache(maxsize=32)
def parse_module(ptx: str) -> Module:
    files = {int(number): _unescaped(path) for number, path in _FILE.findall(ptx)}
    text = _COMMENT.sub("", _FILE.sub("", ptx))
    module = Module({}, {}, files)
    position = 0
    while header := _HEADER.search(text, position):
        module.variables |= {found.name: found for found in declared_variables(text[position : header.start()])}
        results, name, parameters, opener = header.groups("")
        position = _closing_brace(text, header.end()) if opener == "{" else header.end()
        if opener == "{":
            body = text[header.end() : position]
            module.functions[name] = Function(
                list(declared_variables(results)), list(declared_variables(parameters)), body
            )
    return module


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace.group() == "{" else -1
        if depth == 0:
            return brace.start()
    return len(text)


def declared_variables(text: str) -> Iterator[Variable]:
    for space, attributes, name, lengths, initializer in _VARIABLE.findall(text):
        element = re.search(r"\.([bsuf](\d+))", attributes)
        if element is None:
            continue
        vector = re.search(r"\.v(\d)", attributes)
        size = width = int(element[2]) // 8 * (int(vector[1]) if vector else 1)
        for length in re.findall(r"\[(\d*)\]", lengths):
            size *= int(length or 0)
        stated = re.search(r"\.align\s+(\d+)", attributes)
        contents = encode(_NAME.findall(initializer), element[1])
        yield Variable(name, space, max(size, len(contents)), int(stated[1]) if stated else width, contents)


def _operand(match: re.Match[str]) -> Operand:
    address, group, single = match.groups()
    if address is None:
        return Operand(tuple(_NAME.findall(single or group)))
    displaced = _DISPLACED.fullmatch(address)
    if displaced is None:  # a texture or a tensor map, with coordinates
        return Operand(tuple(_NAME.findall(address)), 0)
    return Operand((displaced[1],), _constant(displaced[2] or "0") or 0)


@lru_cache(maxsize=4096)
def _constant(text: str) -> int | None:
    """The compiler writes plain numbers, but inline assembly may hold arithmetic, such as `[%0 + 4 * 16]`."""
    with suppress(InputError, ValueError):
        return int(evaluate(_INTEGER.sub(lambda n: str(int(n[1], 8) if n[1] else int(n[2] or "32", 0)), text), {}))
    return None


def _folded(arithmetic: re.Match[str]) -> str:
    value = None if _PLAIN_NUMBER.fullmatch(arithmetic[0]) else _constant(arithmetic[0])
    return arithmetic[0] if value is None else str(value)


def rename(instruction: Instruction, names: dict[str, str]) -> Instruction:
    def renamed(name: str) -> str:
        return "!" + renamed(name[1:]) if name[0] == "!" else names.get(name, name)

    operands = tuple(Operand(tuple(map(renamed, operand.names)), operand.offset) for operand in instruction.operands)
    return instruction._replace(operands=operands, guard=instruction.guard and renamed(instruction.guard))


class _BodyParser:
    """Names declared inside braces get a suffix, because each expansion of inline assembly repeats them."""

    def __init__(self) -> None:
        self.body = Body()
        self.scopes: list[tuple[int, dict[str, str]]] = []
        self.declared = 0
        self.origin: tuple[Position, ...] = ()
        self.origins: dict[Position, tuple[Position, ...]] = {}

    def parse(self, text: str) -> Body:
        position = 0
        while match := _STATEMENT.match(text, position):
            position = match.end()
            brace, label, location, statement = match.groups()
            if statement:
                self._statement(statement)
            elif location:
                self._locate(location)
            elif label:
                self.body.statements.append(self._declare(label))
            elif brace == "{":
                self.scopes.append((len(self.body.statements), {}))
            elif brace and self.scopes:
                self._close_scope()
        return self.body

    def _declare(self, name: str) -> str:
        if not self.scopes:
            return name
        self.declared += 1
        return self.scopes[-1][1].setdefault(name, f"{name}#{self.declared}")

    def _close_scope(self) -> None:
        start, names = self.scopes.pop()
        if names:
            inside = self.body.statements[start:]
            self.body.statements[start:] = [item if isinstance(item, str) else rename(item, names) for item in inside]

    def _locate(self, text: str) -> None:
        positions = [Position(*map(int, numbers)) for numbers in _POSITION.findall(text)]
        if positions:
            callers = self.origins.get(positions[1], (positions[1],)) if positions[1:] else ()
            self.origin = self.origins[positions[0]] = (positions[0], *callers)

    def _statement(self, text: str) -> None:
        if text.startswith(".reg"):
            for name in re.findall(r"(?<![.\w])[%a-zA-Z_$][\w$]*(?![\w$<])", text):
                self._declare(name)
        elif text[0] == "." and not text.startswith(".branchtargets"):
            self.body.variables += [
                found._replace(name=self._declare(found.name)) for found in declared_variables(text)
            ]
        elif match := _INSTRUCTION.match(text):
            opcode, *modifiers = match[2].lstrip(".").split(".")
            operands = tuple(map(_operand, _OPERAND.finditer(_ARITHMETIC.sub(_folded, match[3]))))
            self.body.statements.append(Instruction(opcode, tuple(modifiers), operands, match[1], self.origin))


def _unescaped(path: str) -> str:
    """`.file` writes a name as a C string, with each byte beyond ASCII in octal."""
    return path.encode().decode("unicode_escape", "replace").encode("latin-1", "replace").decode(errors="replace")


END = "$end"
_MAX_CALL_DEPTH = 24
_MAX_RECURSIVE_COPIES = 128
_MAX_INSTRUCTIONS = 30_000


@dataclass
class FlatKernel:
    parameters: list[Variable]
    variables: dict[str, Variable] = field(default_factory=dict)
    """Those in use. The arguments and results of calls count as local memory."""
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def flatten(module: Module, entry: str) -> FlatKernel:
    inliner = _Inliner(module, module.functions[entry])
    inliner.append(module.functions[entry], {}, (), END)
    kernel = inliner.kernel
    if "%envreg" in module.functions[entry].text or "mapa" in module.functions[entry].text:
        kernel.instructions[:] = _within_one_block(kernel.instructions)
    used = {name for instruction in kernel.instructions for operand in instruction.operands for name in operand.names}
    kernel.variables |= {name: variable for name, variable in module.variables.items() if name in used}
    return kernel


def _within_one_block(instructions: list[Instruction]) -> Iterator[Instruction]:
    """A grid-wide barrier opens at once, and another block's shared memory stands where this one's does.

    cooperative_groups finds that barrier's counter in `%envreg`, adds to it, and waits for its top bit to flip.
    """
    counter: set[str] = set()
    for each in instructions:
        result, *sources = each.operands or [Operand(())]
        names = {name for operand in sources for name in operand.names}
        value, is_counter = None, bool(names & counter)
        if not names.isdisjoint(("%envreg1", "%envreg2")):
            value, is_counter = "1", True
        elif is_counter and each.opcode in ("atom", "ld"):
            value, is_counter = "0" if each.opcode == "atom" else "-1", False
        counter.update(result.names if is_counter and each.opcode != "setp" else ())
        moved = sources[0] if each.opcode == "mapa" else value and Operand((value,))
        yield each._replace(opcode="mov", modifiers=each.modifiers[-1:], operands=(result, moved)) if moved else each


def _jump(label: str, guard: str | None = None) -> Instruction:
    return Instruction("bra", (), (Operand((label,)),), guard)


class _Inliner:
    def __init__(self, module: Module, entry: Function) -> None:
        self.module = module
        self.kernel = FlatKernel(entry.parameters)
        self.copies = 0
        self.stack: list[Function] = []

    def append(self, function: Function, names: dict[str, str], callers: tuple[Position, ...], end: str) -> None:
        for variable in function.body.variables:
            name = names.get(variable.name, variable.name)
            space = "local" if variable.space == "param" else variable.space
            self.kernel.variables[name] = variable._replace(name=name, space=space)
        targets: tuple[Operand, ...] = ()
        for statement in function.body.statements:
            if isinstance(statement, str):
                self._label(names.get(statement, statement))
                continue
            if names:
                statement = rename(statement, names)._replace(origin=statement.origin + callers)
            if statement.opcode == "branchtargets":
                targets = statement.operands
            elif statement.opcode == "brx":
                self.kernel.instructions.append(statement._replace(operands=(statement.operands[0], *targets)))
            else:
                self._instruction(statement, end)
        self._label(end)

    def _label(self, name: str) -> None:
        self.kernel.labels[name] = len(self.kernel.instructions)

    def _fresh(self) -> str:
        self.copies += 1
        return f"@{self.copies}"

    def _instruction(self, instruction: Instruction, end: str) -> None:
        opcode, guard, instructions = instruction.opcode, instruction.guard, self.kernel.instructions
        if opcode in ("ret", "exit"):
            instructions.append(_jump(end if opcode == "ret" else END, guard))
        elif guard and opcode != "bra":
            skip = self._fresh()
            instructions.append(_jump(skip, guard[1:] if guard[0] == "!" else "!" + guard))
            self._instruction(instruction._replace(guard=None), end)
            self._label(skip)
        elif opcode == "call":
            self._call(instruction)
        elif opcode == "trap":
            instructions += [instruction, _jump(END)]
        else:
            instructions.append(instruction)

    def _call(self, call: Instruction) -> None:
        operands = [operand.names for operand in call.operands]
        results = operands.pop(0) if operands[0] and operands[0][0] in self.kernel.variables else ()
        name, arguments = operands[0][0], operands[1] if operands[1:] else ()
        callee = self.module.functions.get(name)
        if name == "__assertfail":
            self._instruction(Instruction("trap", origin=call.origin), END)
        elif callee and self._has_room_for(callee):
            suffix = self._fresh()
            formal = [variable.name for variable in (*callee.results, *callee.parameters)]
            names = {own: own + suffix for own in self._own_names(callee)}
            self.stack.append(callee)
            self.append(callee, names | dict(zip(formal, results + arguments, strict=False)), call.origin, suffix)
            self.stack.pop()
        elif name != "vprintf":
            self.kernel.instructions.append(Instruction("call", origin=call.origin))

    def _has_room_for(self, callee: Function) -> bool:
        calls = sum(not isinstance(item, str) and item.opcode == "call" for item in callee.body.statements)
        copies: int = calls ** sum(caller is callee for caller in self.stack)
        is_small = len(self.stack) < _MAX_CALL_DEPTH and len(self.kernel.instructions) < _MAX_INSTRUCTIONS
        return is_small and copies <= _MAX_RECURSIVE_COPIES

    def _own_names(self, function: Function) -> set[str]:
        """Labels, registers and stack variables: what each inlined copy needs its own of."""
        names = {variable.name for variable in function.body.variables}
        for statement in function.body.statements:
            if isinstance(statement, str):
                names.add(statement)
            elif statement.operands and statement.operands[0].offset is None and statement.opcode != "call":
                names.update(name for name in statement.operands[0].names if not is_number(name))
        return names - {variable.name for variable in function.body.variables if variable.space == "shared"}
