"""Fuses kernels in which each thread works on an element of its own, and so reads only what it wrote itself."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from tree_sitter import Node

from kopt_daemon.core.lexicon import only_code
from kopt_daemon.program.fusion.pointers import macro_names
from kopt_daemon.program.fusion.stand_in import StandIn, StepKernel
from kopt_daemon.search.tuner.body import (
    BUILTIN,
    INTEGERS,
    KernelBody,
    ancestors,
    bare,
    children,
    condition_of,
    is_thread_index,
    mentions,
    replacing,
    statements_of,
    summands,
    unused_name,
)
from kopt_daemon.search.tuner.effects import WRITES, declared_in, is_thread_local, names_in, root_name, target_of
from kopt_daemon.source.text.brackets import conjuncts, replace_names, wrapped
from kopt_daemon.source.text.lines import Replacement, apply_replacements
from kopt_daemon.source.text.syntax import descendants
from kopt_daemon.source.text.tokens import identifiers, is_identifier, tokens

_VARIABLE = re.compile(r"__(device|managed)__[^;(){}]*;")
"""One in global memory, through which a thread could reach another's results."""


class _NotPlainError(Exception):
    pass


class _Access(NamedTuple):
    node: Node
    is_own: bool
    reads: bool
    writes: bool


@dataclass(frozen=True)
class _Domain:
    """Which threads work, in the fused kernel's names."""

    bounds: tuple[tuple[str, str, str], ...]
    """For each axis, its index's type and its bound."""
    is_strided: bool


def _require(holds: object) -> None:
    if not holds:
        raise _NotPlainError


class _Step:
    """A kernel as declarations of a thread's position, one guard or grid-stride loop, and its work."""

    def __init__(self, own: StepKernel, names: dict[str, str], pointers: set[str]) -> None:
        """`names` has the fused kernel's name for each parameter."""
        self.body = body = KernelBody(own.text, own.helpers)
        self.names, self._pointers, self.in_macros = names, pointers, macro_names(own.helpers)
        _require(body.statements and is_thread_local(body) and not _VARIABLE.search(own.body + own.helpers))
        _require("#" not in tokens(own.body.replace("#pragma", "")) and not body.find("lambda_expression"))
        self.locals = declared_in(body, body.statements)
        _require(self.locals.isdisjoint(names) and self.in_macros.isdisjoint(pointers))
        self._changed = {root_name(body, target_of(each)) for each in body.find(*WRITES)}
        self._declared = [root_name(body, each) for node in body.find("declaration") for each in _declarators(node)]
        self._values: dict[str, str] = {}
        self.axes: dict[str, str] = {}
        """The variable that holds the thread's index along each axis."""
        rest = list(body.statements)
        self.leading: list[Node] = []
        while rest and self._is_position(rest[0]):
            self.leading.append(rest.pop(0))
        _require(rest)
        self.guard, self.work, self.domain = self._split(rest)
        for node in self.work:
            self._is_position(node)
        self._check_work()

    def _is_position(self, node: Node) -> bool:
        """Whether it declares only integers that follow from the position and the arguments, which are then noted."""
        body, found = self.body, dict[str, str]()
        for each in _declarators(node) if node.type == "declaration" else [None]:
            name, value = (root_name(body, each), body.field(each, "value")) if each else ("", "")
            known = self._values.keys() | found.keys() | self.names.keys() - self._pointers
            is_known = all(
                BUILTIN.fullmatch(word) or word in known or word not in self.locals | self._pointers
                for word in names_in(value)
            )
            is_steady = self._declared.count(name) == 1 and name not in self._changed
            if not (value and is_known and is_steady and body.types.get(name) in INTEGERS) or re.search(
                r"[\[{]|\w\s*\(", value
            ):
                return False
            found[name] = value
        for name, value in found.items():
            axis = next((each for each in "xy" if is_thread_index(self._expanded(value), each)), None)
            if axis and axis not in self.axes:
                self.axes[axis] = name
            else:
                self._values[name] = value
            self._values.setdefault(name, name)
        return True

    def _expanded(self, text: str) -> str:
        """In terms of the axes' variables, built-ins and parameters."""
        inner = {name: value for name, value in self._values.items() if name != value and mentions(text, name)}
        return replace_names(text, {name: wrapped(self._expanded(value)) for name, value in inner.items()})

    def _split(self, rest: list[Node]) -> tuple[Node, list[Node], _Domain]:
        body, first = self.body, rest[0]
        if body.is_exit(first, "return"):
            return first, rest[1:], self._domain(f"!({body.of(condition_of(first))})")
        _require(len(rest) == 1)
        if first.type == "if_statement" and not first.child_by_field_name("alternative") and condition_of(first):
            inner = first.child_by_field_name("consequence")
            return first, statements_of(inner) if inner else [], self._domain(body.of(condition_of(first)))
        start, inner = first.child_by_field_name("initializer"), first.child_by_field_name("body")
        _require(first.type == "for_statement" and start and inner and len(_declarators(start)) == 1)
        assert start and inner
        name, value = root_name(body, _declarators(start)[0]), body.field(_declarators(start)[0], "value")
        counter, _, stride = body.field(first, "update").partition("+=")
        is_strided = counter.strip() == name and _terms(self._expanded(stride)) == ["blockDim.x*gridDim.x"]
        begins = self._expanded(value)
        _require(is_strided and (is_thread_index(begins, "x") or begins == self.axes.get("x")))
        changes = (root_name(body, target_of(each)) for each in descendants(inner, *WRITES))
        _require(name not in changes and self._declared.count(name) == 1 and body.types.get(name) in INTEGERS)
        _require(not any(descendants(inner, "continue_statement", "break_statement")))
        self._values = {other: text if other != text else "threadIdx.x" for other, text in self._values.items()}
        self.axes, self._values[name] = {"x": name}, name
        return first, statements_of(inner), self._domain(body.field(first, "condition"), is_strided=True)

    def _domain(self, condition: str, is_strided: bool = False) -> _Domain:
        bounds = {}
        for part in conjuncts(condition):
            negated = part.startswith("!")
            test = re.fullmatch(r"([^<>=]+?)\s*(>=|<=|<|>)\s*([^<>=]+)", bare(part.removeprefix("!")))
            _require(test and ("=" in test[2]) == negated)
            assert test
            index, bound = (test[1], test[3]) if test[2] in ("<", ">=") else (test[3], test[1])
            axis = next((each for each, name in self.axes.items() if name == bare(index)), "")
            words = names_in(bound := self._expanded(bound))
            is_uniform = words.isdisjoint(self.locals | self._pointers) and not BUILTIN.search(bound)
            _require(axis and axis not in bounds and is_uniform)
            bounds[axis] = (
                axis,
                self.body.types[self.axes[axis]],
                "".join(bare(replace_names(bound, self.names)).split()),
            )
        _require(bounds.keys() == self.axes.keys() and "x" in bounds)
        return _Domain(tuple(bounds[axis] for axis in sorted(bounds)), is_strided)

    def _check_work(self) -> None:
        body = self.body
        _require(self.work and not any(any(descendants(each, "return_statement")) for each in self.work))
        _require(self._changed <= self.locals | self._pointers)
        # Each of these could write where no assignment shows it.
        _require(not body.find("reference_declarator", "pointer_declarator"))
        _require(not any(body.of(each)[0] == "&" for each in body.find("pointer_expression")))
        _require(
            not any(re.search(r"[.>]\w+$|swap", body.field(each, "function")) for each in body.find("call_expression"))
        )

    def accesses(self, pointer: str) -> Iterator[_Access]:
        """Every use of a pointer must index it."""
        body = self.body
        for name in (each for each in body.find("identifier") if body.of(each) == pointer):
            node = name.parent
            _require(node and node.type == "subscript_expression" and children(node)[0] == name)
            assert node
            write = next((each for each in ancestors(node) if each.type in WRITES), None)
            writes = write is not None and target_of(write).start_byte <= node.start_byte < target_of(write).end_byte
            writes = writes and write is not None and root_name(body, target_of(write)) == pointer
            is_store = write is not None and target_of(write) == node and body.field(write, "operator") == "="
            yield _Access(node, self._is_own(body.of(children(node)[1])[1:-1]), not is_store, writes)

    def _is_own(self, index: str) -> bool:
        """One element for each thread: its index, or in two dimensions the row-major one."""
        x, y, width = self.axes["x"], self.axes.get("y"), self.domain.bounds[0][2]
        terms = _terms(replace_names(self._expanded(index), self.names | {x: "X_", y or "": "Y_"}))
        return terms == (_terms(f"Y_ * {wrapped(width)} + X_") if y else ["X_"]) and terms != []

    def always_stores(self, pointer: str, statements: Sequence[Node]) -> bool:
        for node in statements:
            inner = children(node)
            if node.type == "expression_statement" and inner and self.body.field(inner[0], "operator") == "=":
                if root_name(self.body, target_of(inner[0])) == pointer:
                    return True
            elif node.type == "if_statement" and (otherwise := node.child_by_field_name("alternative")):
                branches = (node.child_by_field_name("consequence"), children(otherwise)[0])
                if all(each and self.always_stores(pointer, statements_of(each)) for each in branches):
                    return True
        return False

    def written(
        self, nodes: Sequence[Node], names: dict[str, str], edits: Sequence[Replacement], end: int | None = None
    ) -> str:
        """Statements with their comments, renamed and moved to the left margin."""
        body, start, end = self.body, nodes[0].start_byte, end or nodes[-1].end_byte
        before = nodes[0].prev_named_sibling
        while before and before.type == "comment" and body.starts_line(before):
            start, before = before.start_byte, before.prev_named_sibling
        if (after := nodes[-1].next_named_sibling) and after.type == "comment" and not body.starts_line(after):
            end = after.end_byte if end == nodes[-1].end_byte else end
        words = (each for each in body.find("identifier") if body.of(each) in names)
        renamed = [replacing(each, names[body.of(each)]) for each in words]
        renamed = [each for each in renamed if not any(low <= each[0] < high for low, high, _ in edits)]
        inside = [(low - start, high - start, new) for low, high, new in (*edits, *renamed) if start <= low < end]
        return apply_replacements(body.text[start:end], inside).replace(f"\n{body.margin(nodes[0])}", "\n")


def _declarators(node: Node) -> list[Node]:
    return node.children_by_field_name("declarator")


def _terms(text: str) -> list[str]:
    """As `summands`, but nothing for an expression in which parentheses or a narrowing cast might matter."""
    plain = re.sub(r"\(\s*(?:size_t|long|long long|u?int64_t|int|unsigned)\s*\)", "", bare(text.strip()))
    plain = re.sub(r"\(([\w.\s*]+)\)", r"\1", plain)
    return summands(plain) if re.fullmatch(r"[\w.\s*+]+", plain) else []


def plain_fusion(stand_in: StandIn) -> str | None:
    """The fused kernel's definition, or None unless its text shows that no thread needs another."""
    try:
        return _Fusion(stand_in).definition()
    except _NotPlainError:
        return None


def overwrites_memset(stand_in: StandIn) -> bool:
    """For a memset and a launch: whether each working thread stores its own element there, and reads none.

    The gate then finds whether those elements are all that the memset sets.
    """
    with suppress(_NotPlainError):
        step, accesses = _read_step(stand_in, 1)
        target, private = stand_in.steps[0].arguments[0], stand_in.sequence.private
        found, is_apart = accesses.get(target, []), target in private or accesses.keys() <= {target, *private}
        if found and is_apart and all(each.is_own and not each.reads for each in found):
            return step.always_stores(root_name(step.body, found[0].node), step.work)
    return False


def _read_step(stand_in: StandIn, index: int) -> tuple[_Step, dict[int, list[_Access]]]:
    """With its accesses, by the position of the fused kernel's parameter."""
    kernel, step, parameters = stand_in.work[index].kernel, stand_in.steps[index], stand_in.parameters
    _require(kernel and not step.geometry)
    assert kernel
    places = {own.name: at for own, at in zip(kernel.parameters, step.arguments, strict=True) if own.name}
    pointers = {name for name, at in places.items() if parameters[at].is_pointer}
    own = _Step(stand_in.kernels[kernel], {name: parameters[at].name for name, at in places.items()}, pointers)
    accesses: dict[int, list[_Access]] = {}
    for name in sorted(pointers):
        _require(parameters[places[name]].type.count("*") == 1)
        accesses.setdefault(places[name], []).extend(own.accesses(name))
    return own, accesses


class _Fusion:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in, parameters = stand_in, stand_in.parameters
        read = [_read_step(stand_in, index) for index in range(len(stand_in.steps))]
        self._steps, self._accesses = [each for each, _ in read], [each for _, each in read]
        _require(len({each.domain for each in self._steps}) == 1)
        self._written = {at for step in self._accesses for at, each in step.items() if any(one.writes for one in each)}
        self._pointers = [at for at, each in enumerate(parameters) if each.is_pointer]
        _require(all(each.is_own for at in self._written for each in self._all(at)))
        _require(
            all(self._may_overlap(*pair) for pair in permutations(self._pointers, 2) if not self._are_apart(*pair))
        )

    def _all(self, at: int) -> list[_Access]:
        return [each for step in self._accesses for each in step.get(at, ())]

    def _are_apart(self, written: int, other: int) -> bool:
        """Or are only read, so that it makes no difference."""
        return written not in self._written or not {written, other}.isdisjoint(self._stand_in.sequence.private)

    def _may_overlap(self, written: int, other: int) -> bool:
        """Whether it does no harm if the two are one buffer: each thread still keeps to its own element, or else the
        original has a race then."""
        one, two = (self._stand_in.parameters[at] for at in (written, other))

        def conflicts(accesses: Sequence[_Access]) -> bool:
            return any(one.pointee != two.pointee or not each.is_own for each in accesses)

        writing = (step for step in self._accesses if any(each.writes for each in step.get(written, ())))
        return not conflicts(self._all(other)) or any(conflicts(step.get(other, ())) for step in writing)

    def _is_in_register(self, at: int) -> bool:
        """For scratch whose first step stores to it whatever happens, and reads nothing of it."""
        step, found = next(
            ((step, each[at]) for step, each in zip(self._steps, self._accesses, strict=True) if each.get(at)),
            (None, []),
        )
        if step is None or any(each.reads for each in found):
            return False
        return step.always_stores(root_name(step.body, found[0].node), step.work)

    def definition(self) -> str:
        stand_in, first, parameters = self._stand_in, self._steps[0], self._stand_in.parameters
        taken = {each.name for each in parameters}
        outer = [identifiers(only_code(each.body.text)) - each.locals - each.names.keys() for each in self._steps]
        everything = " ".join([*taken, *(each.body.text + each.body.helpers for each in self._steps)])
        _require(
            all(
                taken.isdisjoint(names_in(each.body.of(each.body.block)) - each.locals - each.names.keys())
                for each in self._steps
            )
        )
        taken = taken.union(*outer, *(each.in_macros - each.locals - each.names.keys() for each in self._steps))
        registers = {
            at: unused_name(f"{parameters[at].name}_value", everything)
            for at in stand_in.sequence.scratch
            if self._is_in_register(at)
        }
        parts, opening, index_names = [], [], dict[str, str]()
        for step, accesses in zip(self._steps, self._accesses, strict=True):
            names = step.names | {name: index_names[axis] for axis, name in step.axes.items() if index_names}
            for name in sorted(step.locals - names.keys()):
                names[name] = unused_name(name, " ".join([*taken, everything])) if name in taken else name
                taken.add(names[name])
            _require(all(names.get(name, name) == name for name in step.in_macros))
            edits = [replacing(each.node, name) for at, name in registers.items() for each in accesses.get(at, ())]
            work = step.written(step.work, names, edits)
            if step is first:
                index_names = {axis: names[name] for axis, name in step.axes.items()}
                opening = [step.written([each], names, ()) for each in step.leading]
                heading = self._guard(names)
            else:
                work = "\n".join([*_needed(step, names, work), work])
            parts.append(work)
        declared = [f"{parameters[at].pointee} {name};" for at, name in registers.items()]
        restricted = [at for at in self._pointers if self._keeps_restrict(at)]
        values = {"opening": opening, "heading": heading, "is_nested": not first.body.is_exit(first.guard, "return")}
        body = stand_in.render("plain.cu.j2", **values, work="\n".join([*declared, "\n\n".join(parts)]))
        return f"{stand_in.heading(restricted)} {body}"

    def _guard(self, names: dict[str, str]) -> str:
        step = self._steps[0]
        inner = step.guard.child_by_field_name("consequence") or step.guard.child_by_field_name("body")
        end = None if step.body.is_exit(step.guard, "return") or not inner else inner.start_byte
        return step.written([step.guard], names, (), end).rstrip()

    def _keeps_restrict(self, at: int) -> bool:
        uses = (
            each.type
            for kernel, name in self._stand_in.uses(at)
            for each in kernel.kernel.parameters
            if each.name == name
        )
        is_apart = all(
            self._are_apart(at, other) and self._are_apart(other, at) for other in self._pointers if other != at
        )
        return is_apart and all("__restrict" in each for each in uses)


def _needed(step: _Step, names: dict[str, str], work: str) -> list[str]:
    """The leading declarations of a later step that its work uses, other than the indices that all steps share."""
    body, lines = step.body, list[str]()
    declared = [(node, each) for node in step.leading for each in _declarators(node)]
    for node, each in reversed(declared):
        name = root_name(body, each)
        is_used = mentions("\n".join([*lines, work]), names[name]) or name in step.in_macros
        if is_used and name not in step.axes.values() and is_identifier(name):
            kind = body.text[node.start_byte : _declarators(node)[0].start_byte]
            lines.insert(0, f"{kind}{replace_names(body.of(each), names)};")
    return lines
