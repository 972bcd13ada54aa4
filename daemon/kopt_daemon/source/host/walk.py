"""Follows a host function from its first statement to one point, noting what a launch there would inherit."""

import re
from typing import NamedTuple

from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.statements import (
    Declared,
    Statement,
    labels_that_miss,
    parse_statements,
    read_declaration,
)
from kopt_daemon.source.declarations.symbols import declarations_of, parameters_of
from kopt_daemon.source.host.counts import filter_limit, inner_steps
from kopt_daemon.source.host.dispatch import dispatch_in
from kopt_daemon.source.host.names import (
    HostMemset,
    Names,
    OptIn,
    device_property,
    occupancy_queries,
    read_opt_in,
)
from kopt_daemon.source.host.outputs import CALL, computes_from_numbers, has_body, is_reference_to_number, may_set
from kopt_daemon.source.host.values import NUMBER_TYPE, HostVariable, Role, is_placeholder
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.text.brackets import call_arguments, closing, is_wrapped, split_list, strip_casts
from kopt_daemon.source.text.tokens import identifiers, joined, tokens

_TARGET = r"[A-Za-z_]\w*(?:(?:\.|->)\w+)*(?:\[[0-2]\])?"
_ASSIGNMENT = re.compile(rf"({_TARGET})\s*([-+*/%&|^]|<<|>>)?=(?!=)(.*)", re.DOTALL)
_INDEXED = re.compile(r"(\w+)\s*\[(?![0-2]\])")
_STEP = re.compile(rf"(?:\+\+|--)\s*({_TARGET})|({_TARGET})\s*(?:\+\+|--)")
_ALIAS = re.compile(r"using\s+(?P<name>\w+)\s*=(?P<type>.*)|typedef\s(?P<old>.*?)(?P<new>\w+)", re.DOTALL)
_ENUMERATION = re.compile(r"enum\s*\w*\s*\{(.*)\}", re.DOTALL)
_ASSERTION = re.compile(r"(?:assert|(?:TORCH|AT)_(?:INTERNAL_)?(?:CHECK|ASSERTM?)|CHECK|ASSERT)\s*\(")
_RUNTIME_CALL = re.compile(r"\b(cuda[A-Z]\w*)\s*\(")
_EXIT = re.compile(r"(?:std::)?(?:return|exit|throw|\w*abort)\b", re.IGNORECASE)
_ADDRESS = re.compile(rf"[(,)]\s*&\s*({_TARGET})\s*(?=[,)])")
_EXTRACTION = re.compile(r"[\w:]+((?:\s*>>\s*\w+)+)")
_MAX_AXES = 3


class Visit(NamedTuple):
    statement: Statement
    locals: dict[str, HostVariable]
    """What names mean just before it."""
    is_guard: bool = False
    """Its text is a condition that holds at the target."""


class Walk:
    def __init__(self, names: Names, dispatched: str = "float", iteration: int = 0) -> None:
        """`dispatched` is the floating-point type that an `AT_DISPATCH` macro is taken to choose.

        `iteration` counts the finished iterations of the outermost loop around the target; each inner one has half.
        """
        self.names, self._dispatched, self._iteration = names, dispatched, iteration
        self.loop_carried: set[HostVariable] = set()
        """The numbers that those iterations changed."""
        self.visits: list[Visit] = []
        """The statements on the way to the target, without those around it. The last may start at the target."""
        self.guards: list[str] = []
        self.is_bypassed = False
        """Whether a `switch` on a template argument takes a case that never gets to the target."""
        self.memsets: list[HostMemset] = []
        self.opt_ins: list[OptIn] = []
        self.allocations: dict[HostVariable, str] = {}
        """The bytes allocated for each pointer."""
        self.symbols: dict[str, str] = {}
        """The values copied to `__constant__` scalars."""
        self.tables: dict[str, str] = {}
        """The host array that is copied to each `__constant__` array."""
        self._code = names.unit.main.code
        self._declared: set[str] = set()

    def run_to(self, start: int, end: int, target: int) -> None:
        self._descend(parse_statements(self._code, start, end), target)

    def _descend(self, statements: tuple[Statement, ...], target: int) -> None:
        for statement in statements:
            if statement.end <= target or statement.start == target:
                self.visits.append(Visit(statement, dict(self.names.locals)))
            if statement.end > target:
                return self._enter(statement, target) if statement.start < target else None
            self._run(statement)
        return None

    def _enter(self, statement: Statement, target: int) -> None:
        body = statement.body
        if statement.kind == "simple":
            return self._enter_lambda(statement, target)
        if statement.kind == "if":
            taken = target < body[0].end
            self._guard(statement.text if taken else f"!({statement.text})")
            body = body if taken else statement.otherwise
        elif statement.kind == "for":
            self._simple(re.split(r";|(?<!:):(?!:)", statement.text)[0], "counter")
            self._iterate(statement)
        elif statement.kind == "while":
            self._iterate(statement)
        elif statement.kind == "switch":
            body = self._enter_case(statement, target)
        return self._descend(body, target)

    def _iterate(self, loop: Statement) -> None:
        parts = loop.text.split(";") if loop.kind == "for" else ["", loop.text, ""]
        if len(parts) != 3:
            return
        iterations, self._iteration = self._iteration, self._iteration // 2
        step = Statement("simple", loop.start, loop.end, parts[2].strip())
        for _ in range(iterations):
            changed = self._changes(
                (*(loop.body[0].body if loop.body[0].kind == "block" else loop.body), step), visits=True
            )
            self.names.locals.update(changed)
            for variable in (each for each in changed.values() if each.value and "*" not in each.type):
                variable.role = "counter"
                self.loop_carried.add(variable)
            self.loop_carried.update(each for each in changed.values() if each.needs_run)
        if parts[1].strip():
            self._guard(parts[1])

    def _guard(self, condition: str) -> None:
        self.guards.append(self.names.translate(condition))
        if any(each.needs_run for each in self.names.values.reach(self.guards[-1:])):
            self.visits.append(Visit(Statement("simple", 0, 0, condition), dict(self.names.locals), is_guard=True))

    def _enter_case(self, switch: Statement, target: int) -> tuple[Statement, ...]:
        inside = switch.body[0].body
        labels = [index for index, each in enumerate(inside) if each.kind == "case" and each.start <= target]
        if labels and (label := inside[labels[-1]].text):
            self.guards.append(self.names.translate(f"({switch.text}) == {label}"))
        chosen = self.names.template_values.get(self.names.translate(switch.text))
        if chosen and "goto" not in self._code[switch.start : switch.end]:
            self.is_bypassed |= chosen in map(self.names.translate, labels_that_miss(inside, target))
        return inside[labels[-1] :] if labels else inside

    def _enter_lambda(self, statement: Statement, target: int) -> None:
        opening = self._code.find("{", statement.start, target)
        while opening >= 0 and (end := closing(self._code, opening)) < target:
            opening = self._code.find("{", end, target)
        if opening < 0:
            return
        before = self._code[statement.start : opening]
        if dispatch := dispatch_in(before, self.names.unit.main.macros_at(statement.start)):
            made = dispatch.floats or ("int",)
            self.names.types[dispatch.alias] = self._dispatched if self._dispatched in made else made[0]
        if parameters := re.search(r"\]\s*\(([^()]*)\)[^()]*$", before):
            for parameter in split_list(parameters[1]):
                self._simple(parameter, "parameter")
        self.run_to(opening + 1, end, target)

    def _run(self, statement: Statement) -> None:
        if statement.kind == "simple":
            if not self._run_macro(statement.text):
                self._simple(statement.text, "local")
        elif statement.kind == "block":
            self.names.locals.update(self._changes(statement.body, certain=True))
        elif statement.kind == "if":
            self._branch(statement)
        elif statement.kind != "case":
            self._loop(statement)

    def _run_macro(self, text: str) -> bool:
        """Runs the statements that a leading macro stands for, such as a check or a list of declarations."""
        words, macro = tokens(text), self.names.expanded_macro
        if self._code is not self.names.unit.main.code or not words or not macro(words[0]):
            return False
        if _ASSERTION.match(text) or _RUNTIME_CALL.search(text):
            return False
        self._code = joined(expand(words, macro)) + ";"
        for statement in parse_statements(self._code, 0, len(self._code)):
            self._run(statement)
        self._code = self.names.unit.main.code
        return True

    def _changes(
        self, statements: tuple[Statement, ...], certain: bool = False, visits: bool = False
    ) -> dict[str, HostVariable]:
        """The outer variables that a block assigns. What only may run leaves no guard and adds no memset."""
        names = self.names
        before, types, declared = names.locals, names.types, self._declared
        guards, memsets = list(self.guards), list(self.memsets)
        names.locals, names.types, self._declared = dict(before), dict(types), set()
        for statement in statements:
            self.visits += [Visit(statement, dict(names.locals))] if visits else []
            self._run(statement)
        changed = {
            name: variable
            for name, variable in names.locals.items()
            if before.get(name) is not variable and re.split(r"[.\[]", name)[0] not in self._declared
        }
        names.locals, names.types, self._declared = before, types, declared
        if not certain:
            self.guards, self.memsets = guards, [each for each in memsets if each in self.memsets]
        return changed

    def _branch(self, statement: Statement) -> None:
        names, condition = self.names, self.names.translate(statement.text)
        last = statement.body[0].body[-1:] if statement.body[0].kind == "block" else statement.body
        if last and last[0].kind == "simple" and _EXIT.match(last[0].text):
            is_negation = condition.startswith("!") and is_wrapped(condition[1:])
            self.guards.append(condition[1:] if is_negation else f"!({condition})")
            names.locals.update(self._changes(statement.otherwise, certain=True))
            return
        taken, other = self._under(condition, statement.body), self._under(f"!({condition})", statement.otherwise)
        for name in taken | other:
            old = names.lookup(name)
            first, second = taken.get(name, old), other.get(name, old)
            if first and second and "*" not in first.type and not self._from_outside(f"{condition} {first.symbol}"):
                self.names.bind(name, first.type, "local", f"({condition}) ? {first.symbol} : {second.symbol}")
            elif chosen := (second if second and second.value else first or second):
                names.locals[name], chosen.is_typical = chosen, first is not second

    def _under(self, condition: str, statements: tuple[Statement, ...]) -> dict[str, HostVariable]:
        start, changed = len(self.opt_ins), self._changes(statements)
        added = self.opt_ins[start:]
        self.opt_ins[start:] = [each._replace(conditions=(condition, *each.conditions)) for each in added]
        return changed

    def _from_outside(self, text: str) -> bool:
        """Whether a value comes from the command line or the environment, whose defaults kopt keeps."""
        return any(map(_is_from_outside, self.names.values.free([text])))

    def _loop(self, statement: Statement) -> None:
        names = self.names
        changed = self._changes(statement.body + _loop_step(statement))
        is_plain = all(_ASSIGNMENT.fullmatch(each.text) or _STEP.fullmatch(each.text) for each in statement.leaves())
        for name, variable in changed.items():
            old = names.lookup(name) if is_plain and len(changed) == 1 and statement.kind != "switch" else None
            value = self._as_lambda(statement, old) if old else None
            limit = None if value else filter_limit(statement, variable, names)
            new = names.bind(name, variable.type, "local" if value or limit else "result", value)
            self.guards += [f"{new.symbol} <= ({limit})"] if limit else []

    def _as_lambda(self, loop: Statement, old: HostVariable) -> str:
        """A loop that changes one variable, as an expression for that variable's last value."""
        running = self.names.bind(old.name, old.type, "local", None)
        text = self.names.translate(f"({loop.text}) {self._code[loop.body[0].start : loop.body[0].end]}")
        text = re.sub(rf"\b{running.symbol}\b", "kopt_running", text)
        return f"[&] {{ {old.type} kopt_running = {old.symbol}; {loop.kind} {text} return kopt_running; }}()"

    def _simple(self, text: str, role: Role) -> None:
        if alias := _ALIAS.fullmatch(text):
            self.names.types[alias["name"] or alias["new"]] = self.names.translate(alias["type"] or alias["old"] or "")
            return
        if enumeration := _ENUMERATION.fullmatch(text):
            for name, _, value in (item.partition("=") for item in split_list(enumeration[1]) if "=" in item):
                self._declare(Declared(name.strip(), "auto", value, constant=True), "counter")
            return
        if assertion := _ASSERTION.match(text):
            self.guards += map(self.names.translate, split_list(text[assertion.end() : -1])[:1])
            return
        if not self._runtime_call(text) and "(" in text:
            self._forget(text)
        if extraction := _EXTRACTION.fullmatch(text):
            for name in re.findall(r"\w+", extraction[1]):
                self._drop_placeholder(name)
        if indexed := _INDEXED.match(text):
            self.names.forget_items(indexed[1])
        before, after = (inner_steps(text, self.names, is_prefix=each) for each in (True, False))
        for step in before:
            self._assign(step, role)
        for step in (*before, *after):
            text = text.replace(step, step.strip("+- "))
        for declared in read_declaration(text):
            self._declare(declared, role)
        for part in (*(split_list(text) if _ASSIGNMENT.match(text) or _STEP.match(text) else ()), *after):
            self._assign(part, role)

    def _declare(self, declared: Declared, role: Role) -> None:
        self._declared.add(declared.name)
        role = "constant" if declared.constant and role == "local" else role
        default = "dim3()" if declared.type == "dim3" and role != "parameter" else None
        value = self.names.translate(declared.value) if declared.value else default
        variable = self.names.bind(declared.name, self.names.type(declared.type), role, value)
        if value and any(map(_is_from_outside, self.names.values.reads(value))):
            variable.value, variable.hint = None, value.rpartition(" : ")[2] if " : " in value else None
        for index, item in enumerate(declared.items if len(declared.items) <= _MAX_AXES else ()):
            if NUMBER_TYPE.fullmatch(type := variable.type.removesuffix("*")):
                self.names.bind(f"{declared.name}[{index}]", type, role, self.names.translate(item))
        if declared.value and re.search(r"\b(?:new_)?zeros(?:_like)?\s*\(", declared.value):
            self.memsets.append(HostMemset(variable.symbol, "0", None))

    def _assign(self, text: str, role: Role) -> None:
        if step := _STEP.fullmatch(text):
            text = f"{step[1] or step[2]} {'+' if '++' in text else '-'}= 1"
        if not (assignment := _ASSIGNMENT.fullmatch(text)):
            return
        name, operator, value = assignment[1], assignment[2], assignment[3].strip()
        if _ASSIGNMENT.fullmatch(value):
            self._assign(value, role)
            value = value.partition("=")[0]
        holder, _, member = name.partition(".")
        old = self.names.lookup(holder)
        value = self.names.translate(f"{name} {operator} ({value})" if operator else value)
        if name.endswith("]") and not member:
            array = self.names.locals.get(name.partition("[")[0])
            if array and NUMBER_TYPE.fullmatch(type := array.type.removesuffix("*")):
                self.names.bind(name, type, role, value)
        elif old and old.type == "dim3":
            parts = ", ".join(value if axis == member else f"{old.symbol}.{axis}" for axis in "xyz")
            self.names.bind(holder, "dim3", role, f"dim3({parts})" if member else value)
        else:
            self.names.bind(name, old.type if old and not member else "auto", "counter" if member else role, value)

    def _overwrite(self, argument: str, value: str | None) -> HostVariable | None:
        name = re.sub(r"\s", "", strip_casts(re.sub(r"^\([^()]*\)\s*&", "&", argument))[0]).removeprefix("&")
        old = self.names.lookup(name)
        return (
            self.names.bind(name, old.type if old else "auto", "local", value) if re.fullmatch(_TARGET, name) else None
        )

    def _runtime_call(self, text: str) -> bool:
        for call in _RUNTIME_CALL.finditer(text):
            function, arguments = call[1], call_arguments(text, call.end() - 1)
            if function in ("cudaMemset", "cudaMemsetAsync") and len(arguments) >= 3:
                self.memsets.append(HostMemset(*map(self.names.translate, arguments[:3])))
            elif function in ("cudaMalloc", "cudaMallocManaged", "cudaMallocAsync") and len(arguments) >= 2:
                if pointer := self._overwrite(arguments[0], None):
                    self.allocations[pointer] = self.names.translate(arguments[1])
            elif function.startswith("cudaMemcpyToSymbol") and len(arguments) >= 2:
                if (source := re.sub(r"^\([^()]*\)\s*", "", arguments[1])).startswith("&"):
                    self.symbols[arguments[0]] = self.names.translate(source[1:])
                elif source.isidentifier():
                    self.tables[arguments[0]] = source
            elif function == "cudaFuncSetAttribute" and (opt_in := read_opt_in(arguments, self.names)):
                self.opt_ins.append(opt_in)
            elif function == "cudaDeviceGetAttribute" and len(arguments) == 3:
                value = device_property(arguments[1], self.names.card)
                self._overwrite(arguments[0], None if value is None else str(value))
            elif function.startswith("cudaOccupancy") and (
                queries := occupancy_queries(function, list(map(self.names.translate, arguments)))
            ):
                for argument, query in zip(arguments, queries, strict=False):
                    if stored := self._overwrite(argument, "1"):
                        stored.is_typical, stored.query = True, query
            else:
                continue
            return True
        return False

    def _forget(self, text: str) -> None:
        """A call may write through an address or a reference, or refill a buffer that was cleared."""
        names = self.names
        if self.memsets and not read_declaration(text):
            mentioned = {names.locals.get(name) for name in identifiers(text)}
            reads = names.values.reads
            self.memsets = [each for each in self.memsets if mentioned.isdisjoint(_with_owners(reads(each.pointer)))]
        calls = [(call[1], call_arguments(text, call.end() - 1)) for call in CALL.finditer(text)]
        self._overwritten(text, _ADDRESS.findall(text), any(has_body(names.unit, name) for name, _ in calls))
        for array in re.findall(r"[(,]\s*(\w+)\s*(?=[,)])", text):
            names.forget_items(array)
        for name, arguments in calls:
            named = declarations_of(names.unit, name, DeclarationKind.FUNCTION)
            functions = [pair for pair in named if len(parameters_of(pair[1])) >= len(arguments)]
            for file, function in sorted(functions, key=lambda pair: pair[1].body is None)[:1]:
                body = None if function.body is None else file.code[function.body : function.end]
                places = [at for at, each in enumerate(arguments) if is_reference_to_number(function, at)]
                outputs = [arguments[at] for at in places if may_set(function, at, body)]
                self._overwritten(" ".join(arguments), outputs, body is not None)
                for at in places:
                    self._drop_placeholder(arguments[at])
            if not functions and not names.lookup(name) and name != "dim3":
                unset = [each for each in arguments if (old := names.locals.get(each)) and old.value == "dim3()"]
                self._overwritten(text, unset, False)

    def _overwritten(self, call: str, outputs: list[str], can_run: bool) -> None:
        """What a call may have set. A former value is a default, unless the call computes the new one."""
        is_computed = computes_from_numbers(call, outputs, self.names)
        for name in outputs:
            if (old := self.names.locals.get(name)) and old.role != "constant":
                is_default = "*" not in old.type and not is_placeholder(old, self.names.unit.main.code)
                role: Role = "result" if is_computed and NUMBER_TYPE.fullmatch(old.type) else "local"
                new = self.names.bind(name, old.type, role, None)
                new.hint, new.needs_run = old.symbol if is_default else None, can_run and role == "result"

    def _drop_placeholder(self, name: str) -> None:
        if (old := self.names.locals.get(name)) and is_placeholder(old, self.names.unit.main.code):
            self.names.bind(name, old.type, "local", None)


def _is_from_outside(variable: HostVariable) -> bool:
    return variable.value is None and bool(re.search(r'\barg[cv]\b|"', variable.name))


def _with_owners(variables: list[HostVariable]) -> list[HostVariable]:
    return variables + [variable.owner for variable in variables if variable.owner]


def _loop_step(loop: Statement) -> tuple[Statement, ...]:
    """A `for` loop's own assignments, when its counter was declared outside it."""
    parts = loop.text.split(";")
    if loop.kind != "for" or len(parts) != 3 or read_declaration(parts[0]):
        return ()
    return tuple(Statement("simple", loop.start, loop.end, part.strip()) for part in parts[::2])
