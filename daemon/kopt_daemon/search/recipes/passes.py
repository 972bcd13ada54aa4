"""One loop over a row, written as a call of `for_each` or `store` whose iterations any thread may run."""

import re
from dataclasses import dataclass
from functools import cached_property

from tree_sitter import Node

from kopt_daemon.search.recipes.indexing import Access, Indexing, loops_around
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, block, excerpt, without_unused_variables
from kopt_daemon.search.recipes.reductions import Reduction, reduction_of
from kopt_daemon.search.tuner.body import ancestors, children, mentions, replacing, statements_of
from kopt_daemon.search.tuner.effects import carried_variables, declared_in, local_arrays, names_in
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants


@dataclass(frozen=True)
class Stream:
    """The accesses of a pass to one element of a row, which moves with the counter."""

    pointer: str
    accesses: tuple[Access, ...]

    @property
    def buffer(self) -> str:
        return self.accesses[0].buffer

    @property
    def is_stored(self) -> bool:
        return any(each.is_store for each in self.accesses)


class RowPass:
    def __init__(self, reading: KernelReading, loop: Node, skips_first: bool) -> None:
        self._reading, self._body, self.loop, self._skips_first = reading, reading.body, loop, skips_first
        test, self.inside = loop.child_by_field_name("condition"), children(loop)[-1]
        assert test
        self.counter, bound = map(self._body.of, children(test))
        self.length = bound if self._body.field(test, "operator") == "<" else f"{wrapped(bound)} + 1"
        self.counter_type = self._body.field(children(loop)[0], "type")
        # Addresses stay in the kernel's own variables, whose statements every thread runs.
        outer = self._body.types.keys() - declared_in(self._body, [self.inside])
        self._indexing = Indexing(self._body).keeping(*outer)
        pointers = {name for name in outer if self._body.types[name].endswith("*")}
        self._indexing.buffers = pointers - local_arrays(self._body)
        self.accesses = self._indexing.accesses(self.inside)

    @cached_property
    def streams(self) -> list[Stream]:
        """Only what every iteration accesses can be loaded ahead: a test may stand for a null pointer or a limit."""
        groups: dict[str, list[Access]] = {}
        changing = {*declared_in(self._body, [self.inside]), *self._carried, self.counter}
        for access in self.accesses:
            pointer, parent = access.pointer(self.counter), access.node.parent
            is_element = not (parent and parent.type == "pointer_expression") or self._load(access) != access.node
            if access.index.coefficient(self.counter) == ONE and is_element and "@" not in pointer:
                groups.setdefault(pointer, []).append(access)
        return [
            Stream(pointer, tuple(group))
            for pointer, group in groups.items()
            if not names_in(pointer) & changing
            and not any(each.node.start_byte > skip.start_byte for skip in self._skips for each in group[:1])
            and _always_reaches(self.inside, [each.node for each in group])
        ]

    @cached_property
    def _skips(self) -> list[Node]:
        skips = descendants(self.inside, "continue_statement")
        return [each for each in skips if next(loops_around(each)) == self.loop]

    @cached_property
    def _carried(self) -> set[str]:
        return carried_variables(self._body, [self.inside])

    @cached_property
    def reductions(self) -> dict[str, Reduction] | None:
        """None if one iteration depends on another in any other way."""
        body = self._body
        found = {name: reduction_of(body, self.inside, name, self.counter) for name in sorted(self._carried)}
        known = {name: each for name, each in found.items() if each}
        positions = {each.position for each in known.values() if each.position}
        if any(mentions(body.of(self.inside), each) > 1 for each in positions):
            return None
        is_steady = not self._carried & {self.counter, *names_in(self.length)}
        return known if is_steady and found.keys() - known.keys() == positions else None

    @property
    def stored(self) -> Stream | None:
        return next((each for each in self.streams if each.is_stored), None)

    @property
    def is_parallel(self) -> bool:
        body, stored = self._body, self.stored
        exits = (each for each in descendants(self.inside, "break_statement") if next(loops_around(each)) == self.loop)
        if self.reductions is None or any(exits) or any(descendants(self.inside, "return_statement")):
            return False
        own = {each.node for each in stored.accesses} if stored else set()
        if not self.counter_type or not set(self._reading.stores(self.inside)) <= own:
            return False
        if self._skips_first and (stored or not all(map(self._starts_at_a_known_element, self.streams))):
            return False
        if stored is None:
            return True
        # With a second place in a buffer, an iteration could read what another stores, at least in a call in place.
        places = [(self._reading.origins(each.buffer), each.pointer()) for each in self.accesses]
        rows = [(self._reading.origins(each.buffer), each.accesses[0].pointer()) for each in self.streams]
        meets = any(origins & others and place != other for origins, place in rows for others, other in places)
        return not (meets or self._skips or body.types[stored.buffer].startswith("auto"))

    def _starts_at_a_known_element(self, stream: Stream) -> bool:
        """Whether the kernel has read the element that the loop skips, which therefore exists."""
        earlier = (each for each in self._body.statements if each.end_byte <= self.loop.start_byte)
        accesses = self._indexing.accesses(*(each for each in earlier if each.type == "declaration"))
        first = stream.accesses[0].index.substituted({self.counter: IndexPolynomial()})
        return any((each.buffer, each.index) == (stream.buffer, first) for each in accesses)

    def _load(self, access: Access) -> Node:
        """The access, or the call of `__ldg` around it."""
        call = next((each for each in ancestors(access.node) if each.type == "call_expression"), None)
        return call if call and self._body.of(call) == f"__ldg(&{self._body.of(access.node)})" else access.node

    @property
    def inputs(self) -> list[Stream]:
        """The streams whose elements are read before they are set."""
        return [each for each in self.streams if not self._setter(each)]

    def _setter(self, stream: Stream) -> Node | None:
        """The first statement that names the element, if it sets it on every way and does not read it."""
        first = next(each for each in statements_of(self.inside) if _holds(each, stream.accesses[0].node))
        own = [each for each in stream.accesses if _holds(first, each.node)]
        sets = all(each.is_store and self._body.field(each.node.parent or first, "operator") == "=" for each in own)
        return first if sets and _always_reaches(first, [each.node for each in own]) else None

    def call(self, kept: dict[str, str], edits: list[Replacement]) -> str:
        """`kept` gives the variable of each row that is held in registers, and `edits` other changes to its body."""
        body, stored, names = self._body, self.stored, dict[Stream, str]()
        for stream in self.streams:
            names[stream] = self._reading.fresh(f"{stream.buffer}_{self.counter}", *names.values())
        edits = edits + [replacing(each, "return;") for each in self._skips]
        edits += [replacing(self._load(each), name) for stream, name in names.items() for each in stream.accesses]
        statements = [each for each in statements_of(self.inside) if each.type != "preproc_call"]
        lines = [excerpt(body, each, edits) for each in statements]
        if stored:
            kind, name, setter = body.types[stored.buffer][:-1], names[stored], self._setter(stored)
            if re.match(rf"{name} = ", lines[-1]):
                lines[-1] = lines[-1].replace(f"{name} = ", "return ", 1)
            else:
                lines.append(f"return {name};")
            if setter and not lines[at := statements.index(setter)].startswith("return "):
                lines[at] = (
                    f"{kind} {lines[at]}" if lines[at].startswith(f"{name} = ") else f"{kind} {name};\n{lines[at]}"
                )
        code = without_unused_variables("\n".join([f"if ({self.counter} == 0) return;"] * self._skips_first + lines))
        parameters = [
            self.counter_type + f" {self.counter}" * bool(mentions(code, self.counter)),
            *(f"{body.types[each.buffer][:-1]} {names[each]}" for each in self.inputs),
        ]
        rows = (kept.get(each.pointer, each.pointer) for each in self.inputs)
        arguments = ", ".join((self.length, f"[&]({', '.join(parameters)}) {block(code)}", *rows))
        return f"store({stored.pointer}, {arguments});" if stored else f"for_each({arguments});"


def _holds(outer: Node, inner: Node) -> bool:
    return outer.start_byte <= inner.start_byte and inner.end_byte <= outer.end_byte


def _always_reaches(node: Node, targets: list[Node]) -> bool:
    """Whether running the node evaluates one of the targets on every way."""
    if node in targets or not any(_holds(node, each) for each in targets):
        return node in targets
    parts = children(node)
    if node.type in ("if_statement", "conditional_expression"):
        first, *branches = (_always_reaches(each, targets) for each in parts)
        return first or branches == [True, True]
    if node.type == "binary_expression" and node.children[1].type in ("&&", "||"):
        return _always_reaches(parts[0], targets)
    is_optional = node.type in ("for_statement", "while_statement", "switch_statement", "lambda_expression")
    return not is_optional and any(_always_reaches(each, targets) for each in parts)
