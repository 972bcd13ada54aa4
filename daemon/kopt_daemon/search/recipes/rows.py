"""Recognizes passes over a row by a thread, a warp or a block, as in softmax, norms and quantization.

In the result a block takes each row. All its threads run the statements between the passes, on equal values.
"""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from kopt_daemon.core.hardware import WARP
from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.helpers import can_move, used_by
from kopt_daemon.search.recipes.indexing import CountedLoop, loops_around
from kopt_daemon.search.recipes.passes import RowPass
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, block, excerpt, without_unused_variables
from kopt_daemon.search.recipes.reductions import BARRIER, MAX, SUM, Combining, Reduction
from kopt_daemon.search.tuner.body import (
    BUILTIN,
    COOPERATION,
    children,
    condition_of,
    mentions,
    replacing,
    statements_of,
    type_name,
)
from kopt_daemon.search.tuner.effects import (
    ACCESSES,
    WRITES,
    carried_variables,
    declared_in,
    dependents,
    names_in,
    root_name,
    target_of,
)
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants

_THREAD = IndexPolynomial.of("threadIdx.x")
_LANES = tuple(map(IndexPolynomial.of, ("(threadIdx.x % 32)", "(threadIdx.x & 31)", "(threadIdx.x % warpSize)")))
_WARPS = tuple(map(IndexPolynomial.of, ("(threadIdx.x / 32)", "(threadIdx.x >> 5)", "(threadIdx.x / warpSize)")))
_FIRST = "if (threadIdx.x == 0)"
_OWN_CODE = re.compile(r"threadIdx\.x [=!]= 0|__syncthreads\(\);")
_ATOMIC = re.compile(r"\batomic(Add|Sub|Max|Min)\b")


class _UnfitError(Exception):
    """The kernel does something that the recipe would not."""


def recognize_rows(reading: KernelReading) -> Values | None:
    try:
        return _RowWriter(reading).values()
    except _UnfitError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _UnfitError


class _RowWriter:
    def __init__(self, reading: KernelReading) -> None:
        self._reading, self._body = reading, reading.body
        self._row, self._count = self._guarded_row()
        self._member, self._passes = self._find_passes()
        """A thread's number among those that share a row, or None if it has the row to itself."""
        self._scratch: set[str] = set()
        """The shared memory of the kernel's own reductions."""
        self._shared: set[str] = set()
        """Its shared scalars, of which each thread gets a copy."""
        self._partial: dict[str, str] = {}
        """The kind of each variable that holds one thread's part in the original, and the whole row's here."""
        self._held: dict[str, str] = {}
        """The variable whose reduction ends in the first element of each scratch array."""
        self._kinds: dict[str, str] = {}
        self._kept_names: list[str] = []
        self._has_loaded = False
        """Whether all threads have read memory since the last barrier."""

    def values(self) -> Values:
        reading, body = self._reading, self._body
        streams = [each for one in self._passes.values() for each in one.streams]
        _require(streams and reading.shows_its_accesses)
        code = without_unused_variables("\n".join(self._write(body.statements, is_single=not self._member)))
        for alias in re.finditer(r"(?m)^(?:using (\w+) = .*|typedef .* (\w+));\n", code):
            code = code if mentions(rest := code.replace(alias[0], ""), alias[1] or alias[2]) else rest
        own = _OWN_CODE.sub("", code).replace(f" {self._row} = blockIdx.x;", "")
        _require(all(not self._row and name in ("blockIdx", "gridDim") for name, _ in BUILTIN.findall(own)))
        _require(not COOPERATION.search(own) and not names_in(own) & self._scratch)
        _require(can_move(_ATOMIC.sub("", own), body.helpers))
        size = max(reading.item_bytes.get(each, 4) for each in reading.origins(streams[0].buffer) or ("",))
        is_narrow = all(type_name(each.counter_type) == "int" for each in self._passes.values())
        return {
            "rows": self._count, "steps": code, "width": str(8 if size <= 2 else 4 if size <= 4 else 2),
            "index_type": "int" if is_narrow else "long long",
        }  # fmt: skip

    def _guarded_row(self) -> tuple[str, str]:
        """The variable that numbers the rows of a block that has several, and its bound."""
        body, guards = self._body, self._body.guards[:1]
        bounds = self._reading.bounds_by(guards)
        if len(bounds) != 1 or (row := min(bounds)) not in dependents(body, ("threadIdx.x", "threadIdx.y")):
            return "", ""
        _require(all(each.type == "declaration" for each in body.statements[: body.statements.index(guards[0])]))
        return row, bounds[row].written()

    def _find_passes(self) -> tuple[IndexPolynomial | None, dict[Node, RowPass]]:
        reading = self._reading
        loops = {each: one for each in self._body.find("for_statement") if (one := reading.indexing.loop(each))}
        shared = {
            loop: RowPass(reading, loop, skips_first=False)
            for loop, counted in loops.items()
            if self._is_shared(counted) and (reading.loads(loop) or reading.stores(loop))
        }
        if members := {loops[each].first for each in shared}:
            _require(len(members) == 1 and all(each.is_parallel for each in shared.values()))
            _require(not any(one.position for each in shared.values() for one in (each.reductions or {}).values()))
            return members.pop(), shared
        _require(self._row and not COOPERATION.search(self._body.text))
        passes: dict[Node, RowPass] = {}
        for loop, counted in loops.items():
            if counted.step == ONE and counted.first in (IndexPolynomial(), ONE):
                found = RowPass(reading, loop, skips_first=bool(counted.first))
                if found.streams and found.is_parallel and passes.keys().isdisjoint(loops_around(loop)):
                    passes[loop] = found
        # A row that all threads read alike is already one load for a warp.
        own = dependents(self._body, [self._row])
        _require(any(names_in(one.pointer) & own for each in passes.values() for one in each.streams))
        return None, passes

    def _is_shared(self, loop: CountedLoop) -> bool:
        """Whether a block's or a warp's threads take its iterations in turn."""
        reading, step = self._reading, loop.step.written()
        if loop.first in _LANES:
            return bool(self._row) and (step == "warpSize" or reading.constant(step) == WARP)
        is_block = step == "blockDim.x" or (reading.constant(step),) == reading.block[:1]
        return loop.first == _THREAD and is_block and self._row not in dependents(self._body, ["threadIdx.x"])

    def _write(self, statements: Sequence[Node], is_single: bool) -> Iterator[str]:
        """`is_single`: whether one thread of a row runs them in the original."""
        body, kept = self._body, dict[str, str]()
        for at, statement in enumerate(statements):
            declared = root_name(body, children(statement)[-1]) if statement.type == "declaration" else ""
            if statement in self._passes:
                yield from self._pass(self._passes[statement], statements[at + 1 :], kept)
            elif self._row and statement == body.guards[0]:
                continue
            elif declared and declared == self._row:
                yield f"const {body.types[declared]} {declared} = blockIdx.x;"
            elif statement.type == "preproc_call" or BARRIER.fullmatch(body.of(statement)):
                continue
            elif declared and self._is_scratch(statement, declared):
                self._scratch.add(declared)
            elif declared and "__shared__" in body.of(statement):
                self._shared.add(declared)
                yield re.sub(r"\b(__shared__|static)\s*", "", body.of(statement))
            elif added := self._adds_its_part(statement):
                yield f"{added[1]} += {added[2]};"
            elif not self._replaces(statement):
                yield from self._statement(statement, is_single)

    def _is_scratch(self, declaration: Node, name: str) -> bool:
        text, is_array = self._body.of(declaration), self._body.types[name].endswith("*")
        if "__shared__" in text:
            return is_array or "TempStorage" in text
        return is_array and bool(names_in(text) & self._scratch)

    def _adds_its_part(self, statement: Node) -> re.Match[str] | None:
        """`atomicAdd(&total, part);` by every thread of the block."""
        added = re.fullmatch(r"atomicAdd\(&(\w+), (\w+)\);", self._body.of(statement))
        is_by_all = self._member == _THREAD and not self._row and statement.parent == self._body.block
        return (
            added if added and is_by_all and added[1] in self._shared and self._partial.get(added[2]) == SUM else None
        )

    def _cooperates(self, node: Node) -> bool:
        text = self._body.of(node)
        return bool(COOPERATION.search(text + used_by(text, self._body.helpers)) or names_in(text) & self._scratch)

    def _replaces(self, statement: Node) -> bool:
        """Whether it is a step of the kernel's own reduction, which `across_row` has done."""
        body, values = self._body, {*self._partial, *self._kinds, *self._scratch}
        changed = carried_variables(body, [statement])
        is_step = changed and changed <= values and statement.type != "declaration" and self._cooperates(statement)
        if not is_step or self._reading.stores(statement, but=self._scratch):
            return False
        named = [self._held.get(each, each) for each in names_in(body.of(statement))]
        if not Combining(body, values, {self._kinds[each] for each in named if each in self._kinds}).statement(
            statement
        ):
            return False
        for write in descendants(statement, *WRITES):
            target, value = root_name(body, write), children(write)[-1]
            sources = {self._held.get(each, each) for each in names_in(body.of(value))} & self._kinds.keys()
            if target in self._scratch and sources:
                _require(len(sources) == 1)
                self._held[target] = sources.pop()
            elif target in self._kinds:
                if sources != {target}:
                    return False
                self._partial.pop(target, None)
        return True

    def _results(self, node: Node) -> Iterator[Replacement]:
        """The edits that put a variable in place of each reduction of it."""
        body = self._body
        for each in descendants(node, "call_expression", "subscript_expression"):
            given = [name for name in map(body.of, children(children(each)[-1])) if name in self._partial]
            if each.type == "subscript_expression" and (name := self._held.get(body.of(each).removesuffix("[0]"))):
                yield replacing(each, name)
            elif each.type == "call_expression" and len(given) == 1 and self._cooperates(each):
                _require(Combining(body, {given[0], *self._scratch}, {self._partial[given[0]]}).expression(each))
                yield replacing(each, given[0])

    def _statement(self, statement: Node, is_single: bool) -> Iterator[str]:
        body, parts = self._body, children(statement)
        position = self._tested_for_zero(statement)
        stores, changed = self._reading.stores(statement), carried_variables(body, [statement])
        has_steps = any(each in self._passes for each in descendants(statement, "for_statement"))
        is_simple = statement.type in ("declaration", "expression_statement")
        jumps = any(descendants(statement, "return_statement", "break_statement", "continue_statement"))
        if position and not has_steps:
            _require(not jumps)
            is_single = is_single or position == self._member
            if stores and not changed:
                yield self._stored_once(parts[1], is_single)
            elif lines := list(self._write(statements_of(parts[1]), is_single)):
                yield block("\n".join(lines), 0) if declared_in(body, [statement]) else "\n".join(lines)
        elif stores and not changed and not has_steps and not jumps and statement.type != "declaration":
            yield self._stored_once(statement, is_single)
        elif stores and is_simple:
            yield from self._chain(statement, is_single)
        elif is_simple or not (stores or has_steps or self._cooperates(statement)):
            yield from self._computed(statement)
        else:
            yield self._nested(statement, is_single)

    def _tested_for_zero(self, statement: Node) -> IndexPolynomial | None:
        """The thread's, lane's or warp's number, for a branch that only the first takes."""
        test = condition_of(statement) if statement.type == "if_statement" and len(children(statement)) == 2 else None
        if test is None or not self._member or self._body.field(test, "operator") != "==":
            return None
        position, number = map(self._reading.indexing.value, children(test))
        known = _LANES if self._member in _LANES else (_THREAD, *_LANES, *_WARPS)
        return position if position in known and not number else None

    def _code(self, node: Node, overwritten: str = "") -> str:
        """With its reductions done. It may read no other variable that holds just a thread's part in the original."""
        edits = list(self._results(node))
        rest = excerpt(self._body, node, [(start, end, "0") for start, end, _ in edits])
        _require(not names_in(rest.removeprefix(f"{overwritten} = ")) & self._partial.keys())
        self._has_loaded |= bool(self._reading.loads(node))
        return excerpt(self._body, node, edits)

    def _computed(self, statement: Node) -> Iterator[str]:
        body = self._body
        _require(not _ATOMIC.search(body.of(statement)))
        assigned = re.match(r"(\w+) = ", body.of(statement))
        code = self._code(statement, assigned[1] if assigned else "")
        for name in carried_variables(body, [statement]):
            self._partial.pop(name, None)
            self._kinds.pop(name, None)
            self._held = {array: held for array, held in self._held.items() if held != name}
        if not re.fullmatch(r"(\w+) = \1;", code):
            yield code

    def _stored_once(self, statement: Node, is_single: bool) -> str:
        self._require_unshared(statement, is_single)
        code = self._code(statement)
        is_bare = statement.type in ("expression_statement", "compound_statement")
        return f"{_FIRST} {code if is_bare else block(code, 0)}"

    def _require_unshared(self, statement: Node, is_single: bool) -> None:
        """The other threads must not use what the first one stores."""
        reading, body = self._reading, self._body
        stores = reading.stores(statement)
        _require(is_single or all(each.parent and body.field(each.parent, "operator") == "=" for each in stores))
        stored = {name for each in stores for name in reading.origins(root_name(body, each))}
        start = min((each.start_byte for each in loops_around(statement)), default=statement.start_byte)
        is_last = all(each.start_byte < start for each in self._passes)
        _require(stored)
        for access in body.find(*ACCESSES):
            is_own = statement.start_byte <= access.start_byte < statement.end_byte
            if not is_own and reading.origins(root_name(body, access)) & stored:
                is_scalar_store = access in reading.stores(body.block) and self._passes.keys().isdisjoint(
                    loops_around(access)
                )
                _require(is_scalar_store or (is_last and access.start_byte < start))

    def _chain(self, statement: Node, is_single: bool) -> Iterator[str]:
        """`out[row] = mean = value;`"""
        body, outer = self._body, children(statement)[0]
        inner = children(outer)[-1] if outer.type == "assignment_expression" else outer
        _require(inner.type == "assignment_expression" and self._reading.stores(statement) == [target_of(outer)])
        self._require_unshared(statement, is_single)
        yield f"{self._code(inner)};"
        yield f"{_FIRST} {excerpt(body, statement, [replacing(inner, body.of(target_of(inner)))])}"

    def _nested(self, statement: Node, is_single: bool) -> str:
        """A branch or a loop around passes. All threads take it alike."""
        body, parts = self._body, children(statement)

        def written(inside: Node) -> str:
            self._has_loaded = True  # By an earlier iteration, or the other branch.
            return block("\n".join(self._write(statements_of(inside), is_single)), 0)

        if statement.type == "compound_statement":
            return written(statement)
        _require(statement.type in ("if_statement", "for_statement", "while_statement"))
        first = parts[1] if statement.type == "if_statement" else parts[-1]
        other = statement.child_by_field_name("alternative")
        head = " ".join(body.text[statement.start_byte : first.start_byte].split())
        _require(not names_in(head) & self._partial.keys() and not re.search(r"/[/*]", head))
        _require(not any(self._reading.stores(each) for each in parts[: parts.index(first)]))
        return f"{head} {written(first)}" + (f" else {written(children(other)[-1])}" if other else "")

    def _pass(self, found: RowPass, later: Sequence[Node], kept: dict[str, str]) -> Iterator[str]:
        body, reductions = self._body, found.reductions or {}
        _require(not names_in(body.of(found.loop)) & self._partial.keys() - reductions.keys())
        edits = list(self._results(found.inside))
        _require(all(body.text[start:end].endswith("[0]") for start, end, _ in edits))
        if found.stored and self._has_loaded:
            yield "__syncthreads();  // Every thread has read what the next pass may overwrite."
        for stream in found.inputs:
            if stream.pointer not in kept and self._is_read_again(found, stream.pointer, later):
                self._kept_names.append(self._reading.fresh(f"{stream.buffer}_row", *self._kept_names))
                kept[stream.pointer] = self._kept_names[-1]
                yield f"const auto {kept[stream.pointer]} = keep({stream.pointer}, {found.length});"
        for name in (name for name, each in reductions.items() if each.kind == SUM):
            if not self._is_zero(name, found.loop):
                _require(not self._member or name in self._partial)  # Else each thread's start would count.
                yield f"if (threadIdx.x != 0) {name} = 0;"
        yield found.call(kept, edits)
        yield from (self._across_row(name, each) for name, each in reductions.items())
        if self._member:
            self._partial |= {name: each.kind for name, each in reductions.items()}
            self._kinds |= self._partial
        self._has_loaded = not (found.stored or reductions)
        for pointer in [each for each in kept if not self._is_read_again(found, each, later)]:
            del kept[pointer]

    def _across_row(self, name: str, reduction: Reduction) -> str:
        kind = self._body.types.get(name) or "auto"
        if reduction.position:
            test = f"a {'>' if reduction.kind == MAX else '<'} b"
            return f"first_best({name}, {reduction.position}, []({kind} a, {kind} b) {{ return {test}; }});"
        return f"{name} = across_row({name}, []({kind} a, {kind} b) {{ return {reduction.combined}; }});"

    def _is_zero(self, name: str, loop: Node) -> bool:
        body = self._body
        use = next(each for each in descendants(loop, "identifier") if body.of(each) == name)
        start = self._reading.indexing.definition(use)
        if not start or list(loops_around(start)) != list(loops_around(loop)):
            return False
        is_untouched = not mentions(body.text[start.end_byte : loop.start_byte], name)
        return is_untouched and bool(re.fullmatch(r"0[.0fF]*", body.of(children(start)[-1])))

    def _is_read_again(self, found: RowPass, pointer: str, later: Sequence[Node]) -> bool:
        """Whether a later pass reads the same row before any row is stored, which might be that one."""
        names = names_in(f"{pointer} {found.length}")
        for statement in () if found.stored else later:
            if (other := self._passes.get(statement)) and any(each.pointer == pointer for each in other.inputs):
                return other.length == found.length
            has_steps = any(each in self._passes for each in descendants(statement, "for_statement"))
            if (other.stored if other else has_steps) or carried_variables(self._body, [statement]) & names:
                return False
        return False
