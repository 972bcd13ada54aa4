"""Recognizes passes over a row, by a thread, a warp or a block: those that reduce, as in softmax, and prefix sums."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.indexing import Access, CountedLoop
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import (
    KernelReading,
    block,
    excerpt,
    from_parameters,
    moves_pointer,
    without_unused_variables,
)
from kopt_daemon.search.tuner.body import (
    COOPERATION,
    LOOPS,
    children,
    condition_of,
    mentions,
    replacing,
    statements_of,
)
from kopt_daemon.search.tuner.effects import WRITES, carried_variables, names_in, root_name, target_of
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants

_SUM = "a + b"


class _Rows:
    def __init__(self, reading: KernelReading) -> None:
        self.reading, self.body = reading, reading.body
        counted = ((each, reading.indexing.loop(each)) for each in self.body.loops)
        self.loops: dict[Node, CountedLoop] = {node: each for node, each in counted if each and self._is_pass(node)}
        self.indexing = reading.indexing.keeping(*(each.counter for each in self.loops.values()))
        self.row = next(iter(reading.bounds), "")
        self.count = reading.bounds[self.row].written() if self.row else reading.grid["x"]
        self.length = next((each.end for each in self.loops.values()), IndexPolynomial())

    def _is_pass(self, loop: Node) -> bool:
        return bool(self.reading.indexing.accesses(loop)) and not COOPERATION.search(self.body.of(loop))

    @property
    def is_regular(self) -> bool:
        """Whether the grid is one row after another, and each pass is one loop over all of it."""
        exits = (*LOOPS, "break_statement", "continue_statement", "return_statement")
        return (
            {each.end for each in self.loops.values()} == {self.length}
            and self.indexing.is_uniform(self.length)
            and len(self.body.guards) <= len(self.reading.bounds) <= 1
            and not re.search(r"(blockIdx|threadIdx)\.[yz]", self.body.text)
            and (bool(self.row) or not any(each.step == ONE for each in self.loops.values()))
            and all(map(self._starts_with_the_row, self.loops))
            and not any(any(descendants(children(each)[-1], *exits)) for each in self.loops)
        )

    def _starts_with_the_row(self, loop: Node) -> bool:
        """An extreme that starts as the first element may skip it, and is no different if it does not."""
        counted, inside = self.loops[loop], children(loop)[-1]
        if counted.step != ONE:
            return not self.indexing.is_uniform(counted.first) and "gridDim" not in counted.step.written()
        only_compares = "+=" not in self.body.of(inside) and not any(each.is_store for each in self.streams(loop))
        return not counted.first or (counted.first == ONE and only_compares)

    def streams(self, loop: Node) -> list[Access]:
        """The accesses that move along the row."""
        return [
            each for each in self.indexing.accesses(loop) if each.index.coefficient(self.loops[loop].counter) == ONE
        ]

    @property
    def index_type(self) -> str:
        return "int" if all(self.body.types.get(each, "int") == "int" for each in self.length.atoms) else "long long"


def recognize_scan(reading: KernelReading) -> Values | None:
    rows, body = _Rows(reading), reading.body
    if len(rows.loops) != 1 or len(reading.summations) != 1 or not rows.is_regular or not rows.row:
        return None
    ((loop, counted),), (summation,) = rows.loops.items(), reading.summations
    streams, total = sorted(rows.streams(loop), key=lambda each: each.is_store), body.of(summation.target)
    if [each.is_store for each in streams] != [False, True] or summation.factors != (streams[0].node,):
        return None
    source, target = streams
    store = target.node.parent
    if counted.step != ONE or len(reading.accesses) != 2 or not store or not mentions(body.of(store), total):
        return None
    return {
        "rows": rows.count,
        "n": rows.length.written(),
        "row": rows.row,
        "index_type": rows.index_type,
        "input": source.pointer(counted.counter),
        "output": target.pointer(counted.counter),
        "exclusive": str(store.start_byte < summation.node.start_byte).lower(),
        "sum_type": reading.sum_type(summation),
    }


def recognize_rows(reading: KernelReading) -> Values | None:
    rows = _Rows(reading)
    if not rows.loops or not rows.is_regular or not all(map(rows.streams, rows.loops)):
        return None
    steps = _StepWriter(rows)
    lines = [line for statement in reading.statements for line in steps.write(statement)]
    if None in lines or not steps.reduced:
        return None
    code = without_unused_variables("\n".join(filter(None, lines)))
    if re.search(r"threadIdx|blockDim|gridDim|@", re.sub(r"threadIdx.x [=!]= 0", "", code)) or COOPERATION.search(code):
        return None
    size = reading.item_bytes.get(rows.streams(next(iter(rows.loops)))[0].buffer, 4)
    return {"rows": rows.count, "steps": code, "width": str(min(16 // size or 1, 8)), "index_type": rows.index_type}


class _StepWriter:
    """Rewrites each statement for the recipe's library. A None among the lines means that one cannot be."""

    def __init__(self, rows: _Rows) -> None:
        self._rows, self._body = rows, rows.body
        self.reduced: list[str] = []
        self._kept: dict[str, str] = {}
        shared = (each for each in self._body.find("declaration") if "__shared__" in self._body.of(each))
        self._scratch = {
            root_name(self._body, each) for node in shared for each in descendants(node, "array_declarator")
        }

    def write(self, statement: Node) -> Iterator[str | None]:
        body, rows, text = self._body, self._rows, self._body.of(statement)
        declared = root_name(body, children(statement)[-1]) if statement.type == "declaration" else ""
        written = {root_name(body, target_of(each)) for each in descendants(statement, *WRITES)}
        is_superseded = COOPERATION.search(text) or {declared, *written} & self._scratch
        if statement in rows.loops:
            yield from self._pass(statement)
        elif declared and declared == rows.row:
            yield f"const {body.types[declared]} {declared} = blockIdx.x;"
        elif self._is_first_thread(statement):
            yield from (line for each in statements_of(children(statement)[1]) for line in self.write(each))
        elif declared and declared not in self._scratch and "__shared__" in text:
            yield re.sub(r"__shared__\s*|static\s*", "", text)
        elif not (is_superseded or moves_pointer(body, statement)):
            code = excerpt(
                body, statement, [*self._reductions_done(statement), *from_parameters(rows.indexing, statement)]
            )
            stores = {each.buffer for each in rows.indexing.accesses(statement) if each.is_store}
            later = (each for each in rows.reading.accesses if each.node.start_byte > statement.end_byte)
            if any(each.buffer in stores and not each.is_store for each in later):
                yield None  # The other threads would race with the one that stores.
            elif not re.fullmatch(r"(\w+) = \1;", code):
                yield f"if (threadIdx.x == 0) {code}" if stores else code

    def _is_first_thread(self, statement: Node) -> bool:
        test = condition_of(statement) if statement.type == "if_statement" and len(children(statement)) == 2 else None
        if test is None or self._body.field(test, "operator") != "==":
            return False
        position, number = map(self._rows.indexing.value, children(test))
        return "threadIdx.x" in position.written() and not number

    def _reductions_done(self, statement: Node) -> Iterator[Replacement]:
        """The original's own reduction, by a helper or in shared memory, gives what `across_row` already has."""
        body = self._body
        for node in descendants(statement, "call_expression", "subscript_expression") if self.reduced else ():
            first = next(iter(children(children(node)[-1])), None)
            if node.type == "subscript_expression" and root_name(body, node) in self._scratch:
                yield replacing(node, self.reduced[-1])
            elif node.type == "call_expression" and body.of(first) in self.reduced and self._cooperates(node):
                yield replacing(node, body.of(first))

    def _cooperates(self, call: Node) -> bool:
        helpers, name = self._body.helpers, root_name(self._body, call)
        definition = re.search(rf"(?ms)\b{name}\s*\([^;{{]*\{{.*?^\}}", helpers)
        return bool(definition and COOPERATION.search(definition[0]))

    def _pass(self, loop: Node) -> Iterator[str | None]:
        body, rows = self._body, self._rows
        counter, length, inside = rows.loops[loop].counter, rows.length.written(), children(loop)[-1]
        streams = [(each, each.pointer(counter)) for each in rows.streams(loop)]
        names: dict[str, str] = {}
        for access, pointer in streams:
            names.setdefault(pointer, rows.reading.fresh(f"{access.buffer}_{counter}", *names.values()))
        types = {pointer: body.types[access.buffer][:-1] for access, pointer in streams}
        stored = {pointer for access, pointer in streams if access.is_store}
        if len(stored) > 1 or sum(each.is_store for each in rows.indexing.accesses(loop)) > sum(
            each.is_store for each, _ in streams
        ):
            yield None
            return
        edits = [replacing(access.node, names[pointer]) for access, pointer in streams] + from_parameters(
            rows.indexing, loop
        )
        edits += self._reductions_done(loop)
        lines, inputs = [excerpt(body, each, edits) for each in statements_of(inside)], list(names)
        for pointer in stored:
            first = next(at for at, line in enumerate(lines) if mentions(line, names[pointer]))
            value = lines[first].removeprefix(f"{names[pointer]} = ")
            if value != lines[first] and not mentions(value, names[pointer]):
                inputs.remove(pointer)
                lines[first] = f"{types[pointer]} {lines[first]}"
            if (
                lines[-1] == f"{types[pointer]} {names[pointer]} = {value}"
                or lines[-1] == f"{names[pointer]} = {value}"
            ):
                lines[-1] = f"return {value}"
            else:
                lines.append(f"return {names[pointer]};")
        for access, pointer in streams:
            if pointer in inputs and pointer not in self._kept and self._is_read_again(loop, access, pointer):
                self._kept[pointer] = rows.reading.fresh(f"{access.buffer}_row", *self._kept.values())
                yield f"const auto {self._kept[pointer]} = keep({pointer}, {length});"
        code = without_unused_variables("\n".join(lines))
        parameters = [
            "Index" + f" {counter}" * bool(mentions(code, counter)),
            *(f"{types[each]} {names[each]}" for each in inputs),
        ]
        step = f"[&]({', '.join(parameters)}) {block(code)}"
        arguments = ", ".join((*stored, length, step, *(self._kept.get(each, each) for each in inputs)))
        combined = {name: _combination(code, name) for name in sorted(carried_variables(body, [inside]))}
        for name in (name for name, how in combined.items() if how == _SUM and not self._is_zero(name, inside)):
            yield f"if (threadIdx.x != 0) {name} = 0;"
        yield f"{'store' if stored else 'for_each'}({arguments});"
        for name, how in combined.items():
            self.reduced.append(name)
            kind = body.types.get(name)
            yield how and f"{name} = across_row({name}, []({kind} a, {kind} b) {{ return {how}; }});"

    def _is_zero(self, name: str, inside: Node) -> bool:
        """Whether a sum starts from zero. Any other start may count only once."""
        use = next(each for each in descendants(inside, "identifier") if self._body.of(each) == name)
        start = self._rows.indexing.definition(use)
        return bool(start and re.fullmatch(r"0[.0fF]*", self._body.of(children(start)[-1])))

    def _is_read_again(self, loop: Node, access: Access, pointer: str) -> bool:
        """Whether a later pass reads the row, and none but the last writes its buffer."""
        rows = self._rows
        passes = [(node, each) for node in rows.loops for each in rows.streams(node) if each.buffer == access.buffer]
        later = (
            each.pointer(rows.loops[node].counter)
            for node, each in passes
            if node.start_byte > loop.start_byte and not each.is_store
        )
        return pointer in later and not any(each.is_store and node != passes[-1][0] for node, each in passes)


def _combination(code: str, name: str) -> str | None:
    """How two threads' values of a variable combine, if the one line that uses it sums or takes an extreme."""
    uses = [
        line.strip()
        for line in re.sub(r"\{\s*(.*;)\s*\}", r"\1", re.sub(r"\)\s*\n\s*", ") ", code)).split("\n")
        if name in names_in(line)
    ]
    line = uses[0] if len(uses) == 1 else ""
    if line.count(f"{name} += ") == mentions(line, name) == 1:
        return _SUM
    if (extreme := re.match(rf"{name} = (f?(?:max|min)f?)\(", line)) and mentions(line, name) == 2:
        return f"{extreme[1]}(a, b)"
    if test := re.fullmatch(rf"if \((.+) ([<>])=? {name}\) {name} = \1;", line):
        return f"b {test[2]} a ? b : a"
    return None
