"""Reads a kernel's addresses as polynomials in its parameters, its threads' positions and its loops' iterations."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tree_sitter import Node

from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.tuner.body import BUILTIN, INTEGERS, LOOPS, KernelBody, ancestors, children, type_name
from kopt_daemon.search.tuner.effects import ACCESSES, WRITES, declared_in, names_in, root_name, target_of
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.source.text.syntax import descendants

_ITERATION = "@"
_LIMITS = re.compile(r"(std::|::)?(min|max|clamp)")
_BRANCHES = ("if_statement", "switch_statement", "conditional_expression")
_MOST_TERMS = 64


@dataclass(frozen=True)
class Access:
    """An element of one of the kernel's buffers."""

    node: Node
    buffer: str
    index: IndexPolynomial

    @property
    def is_store(self) -> bool:
        parent = self.node.parent
        return parent is not None and parent.type in WRITES and target_of(parent) == self.node

    def pointer(self, *atoms: str) -> str:
        """C++ for its address where these atoms are 0."""
        offset = self.index.without(*atoms)
        return f"{self.buffer} + {offset.written(wide=True)}" if offset else self.buffer


@dataclass(frozen=True)
class CountedLoop:
    counter: str
    first: IndexPolynomial
    end: IndexPolynomial
    step: IndexPolynomial


class Indexing:
    def __init__(self, body: KernelBody, fixed: Mapping[str, IndexPolynomial] | None = None) -> None:
        """`fixed` gives the variables that are not followed back to their definitions."""
        self.body, self.fixed = body, dict(fixed or {})
        self.locals = declared_in(body, body.statements)
        self._values: dict[Node, IndexPolynomial] = {}

    def keeping(self, *names: str) -> "Indexing":
        return Indexing(self.body, self.fixed | {name: IndexPolynomial.of(name) for name in names})

    @cached_property
    def buffers(self) -> set[str]:
        return {name for name, kind in self.body.types.items() if kind.endswith("*") and name not in self.locals}

    def is_size(self, name: str) -> bool:
        return name not in self.locals and self.body.types.get(name) in INTEGERS

    def is_uniform(self, *values: IndexPolynomial) -> bool:
        """Whether they are the same for every thread and iteration, and can be written outside the kernel's body."""
        text = " ".join(atom for each in values for atom in each.atoms)
        return not re.search(rf"[\[{_ITERATION}]", text) and not self.is_local(text)

    def is_local(self, code: str, given: Iterable[str] = ()) -> bool:
        """Whether the code needs a thread's position, or a variable of the body other than those given."""
        return bool(BUILTIN.search(code) or names_in(code) & self.locals - set(given))

    def accesses(self, *within: Node) -> list[Access]:
        found = []
        for node in (each for root in within for each in descendants(root, *ACCESSES)):
            if self.body.field(node, "operator") == "&":
                continue
            address = self._address(node) if node.type == "subscript_expression" else self.value(children(node)[0])
            names = [name for name in address.atoms & self.buffers if address.coefficient(name) == ONE]
            if len(names) == 1:
                found.append(Access(node, names[0], address.without(names[0])))
        return found

    def loop(self, node: Node) -> CountedLoop | None:
        """That of `for (i = first; i < end; i += step)`, also with `<=`."""
        test = node.child_by_field_name("condition") if node.type == "for_statement" else None
        if test is None or (operator := self.body.field(test, "operator")) not in ("<", "<="):
            return None
        counter, bound = children(test)
        value, end = self._defined(counter), self.value(bound) + IndexPolynomial.of(int(operator == "<="))
        step = value.coefficient(iteration(node)) if value else None
        return CountedLoop(self.body.of(counter), value.without(iteration(node)), end, step) if value and step else None

    def value(self, node: Node) -> IndexPolynomial:
        if node not in self._values:
            whole = self._values[node] = IndexPolynomial.of(wrapped(self.body.of(node)))
            found = self._computed(node)
            self._values[node] = whole if found is None or len(found.terms) > _MOST_TERMS else found
        return self._values[node]

    def _computed(self, node: Node) -> IndexPolynomial | None:
        text, parts, operator = self.body.of(node), children(node), self.body.field(node, "operator")
        match node.type:
            case "number_literal" if number := re.fullmatch(r"(-?(?:0|[1-9]\d*))[uUlL]*", text):
                return IndexPolynomial.of(int(number[1]))
            case "number_literal" if number := re.fullmatch(r"(0[xX][\da-fA-F]+)[uUlL]*", text):
                return IndexPolynomial.of(int(number[1], 16))
            case "identifier":
                return self.fixed[text] if text in self.fixed else self._defined(node)
            case "parenthesized_expression":
                return self.value(parts[0])
            case "cast_expression" if type_name(self.body.of(parts[0])) in INTEGERS:
                return self.value(parts[-1])
            case "unary_expression" if operator == "-":
                return IndexPolynomial() - self.value(parts[0])
            case "pointer_expression" if operator == "&" and parts[0].type == "subscript_expression":
                return self._address(parts[0])
            case "binary_expression":
                left, right = map(self.value, parts)
                if operator in ("+", "-", "*"):
                    return left * right if operator == "*" else left + right if operator == "+" else left - right
                is_wide = self.body.type_of(node) not in INTEGERS[:2]
                first, second = (wrapped(each.written(wide=is_wide)) for each in (left, right))
                first = left.written(wide=is_wide) if len(left.terms) == 1 and operator in "/%" else first
                return IndexPolynomial.of(f"({first} {operator} {second})")
        return None

    def _address(self, subscript: Node) -> IndexPolynomial:
        array, indices = children(subscript)
        return self.value(array) + self.value(children(indices)[0]) if children(indices) else IndexPolynomial()

    def definition(self, use: Node) -> Node | None:
        """The last declarator or assignment that sets the variable on every way to this use."""
        setters = [
            each
            for each in self._setters.get(self.body.of(use), ())
            if each.end_byte <= use.start_byte and _scope(each) in list(ancestors(use))
            if each.type == "init_declarator" or self.body.field(each, "operator") == "="
        ]
        return setters[-1] if setters else None

    def is_set_once(self, use: Node) -> bool:
        """Whether nothing changes the variable between its `definition` and this use, or in a loop around the use."""
        start = self.definition(use)
        loops = [each for each in loops_around(use) if not _is_inside(start, each)]
        end = max((each.end_byte for each in loops), default=use.start_byte)
        writes = self._setters.get(self.body.of(use), ())
        return start is not None and not any(start.start_byte < each.start_byte < end for each in writes)

    def _defined(self, use: Node) -> IndexPolynomial | None:
        """A variable's value from its definition and the steps added since. None if it changes in another way."""
        name, start = self.body.of(use), self.definition(use)
        value = self.value(children(start)[-1]) if start else IndexPolynomial.of(name)
        around = [each for each in ancestors(use) if each.type in LOOPS]
        for write in self._setters.get(name, ()):
            if write.type == "init_declarator" or (start and write.start_byte <= start.start_byte):
                continue
            loops = [each for each in ancestors(write) if each.type in LOOPS and not _is_inside(start, each)]
            if write.start_byte > use.start_byte and not set(loops) & set(around):
                continue
            operator = self.body.field(write, "operator")
            branches = (each for each in ancestors(write) if each.type in _BRANCHES and each not in ancestors(use))
            if operator not in ("++", "+=") or len(loops) > 1 or not set(loops) <= set(around) or any(branches):
                return None
            step = ONE if operator == "++" else self.value(children(write)[-1])
            value += step * IndexPolynomial.of(iteration(loops[0])) if loops else step
        return value

    @cached_property
    def _setters(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.body.find("init_declarator", *WRITES):
            name = root_name(self.body, node) if node.type == "init_declarator" else self.body.of(target_of(node))
            found.setdefault(name, []).append(node)
        return found


class ClampedIndexing(Indexing):
    """Looks through `min` and `max` of a position and a limit."""

    def __init__(self, body: KernelBody, fixed: Mapping[str, IndexPolynomial]) -> None:
        super().__init__(body, fixed)
        self.limits: set[IndexPolynomial] = set()
        """What the clamps keep from being negative."""

    def _computed(self, node: Node) -> IndexPolynomial | None:
        if node.type == "call_expression" and (function := _LIMITS.fullmatch(self.body.field(node, "function"))):
            values = sorted(map(self.value, children(children(node)[-1])), key=self.is_uniform)
            signs = {"max": (1,), "min": (-1,), "clamp": (1, -1)}[function[2]]
            if [self.is_uniform(each) for each in values] == [False, *(True for _ in signs)]:
                pairs = zip(values[1:], signs, strict=True)
                self.limits |= {(values[0] - limit) * IndexPolynomial.of(sign) for limit, sign in pairs}
                return values[0]
        return super()._computed(node)


def iteration(loop: Node) -> str:
    """The atom that counts a loop's iterations from 0."""
    return f"{_ITERATION}{loop.start_byte}"


def loops_around(node: Node) -> Iterator[Node]:
    """The innermost first."""
    return (each for each in ancestors(node) if each.type in LOOPS)


def _scope(setter: Node) -> Node | None:
    statement = setter.parent
    return statement.parent if statement and statement.type in ("declaration", "expression_statement") else statement


def _is_inside(node: Node | None, loop: Node) -> bool:
    return node is not None and loop.child_by_field_name("body") in list(ancestors(node))
