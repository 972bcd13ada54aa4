"""What the recognizers share: a kernel's coordinates, its sums of products, and the code around such a sum."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tree_sitter import Node

from kopt_daemon.core.base import closure
from kopt_daemon.core.lexicon import without_comments
from kopt_daemon.search.recipes.helpers import can_move
from kopt_daemon.search.recipes.indexing import Access, Indexing, loops_around
from kopt_daemon.search.recipes.polynomial import IndexPolynomial
from kopt_daemon.search.tuner.body import (
    BUILTIN,
    INTEGERS,
    KernelBody,
    children,
    condition_of,
    mentions,
    replacing,
    thread_index,
    unused_name,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    ACCESSES,
    WRITES,
    carried_variables,
    is_memory,
    local_arrays,
    names_in,
    root_name,
    target_of,
)
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.source.text.lines import Replacement, apply_replacements
from kopt_daemon.source.text.syntax import descendants

INDENT = "    "
"""Of all code until it is written into a file."""
_WIDENING = re.compile(r"__(half|bfloat16)2float|__ldg")
_TAKES_ADDRESS = re.compile(r"__ldg\b|atomic")
_DECLARATION = re.compile(r"(?m)^[ \t]*(?!return\b|else\b)\w[\w:<>*& ]*[ *&](\w+)(\[[^\]]*\])*( = [^;]*)?;[ \t]*\n?")
_NARROW = ("half", "__half", "__nv_bfloat16", "nv_bfloat16")


@dataclass(frozen=True)
class Summation:
    """A statement `target += factor * factor...` in a loop."""

    node: Node
    target: Node
    factors: tuple[Node, ...]
    """Without conversions, and followed through variables that only hold a loaded element."""

    @property
    def loops(self) -> list[Node]:
        """The outermost first."""
        return list(loops_around(self.node))[::-1]


@dataclass(frozen=True)
class Epilogue:
    sum: str
    sum_type: str
    finish: str


class KernelReading:
    def __init__(self, draft: KernelDraft, grid: Sequence[str], constant: Callable[[str], int | None]) -> None:
        """`grid` is the launch's size along each axis, as the launch can write it. `constant` gives the value of an
        expression in the file's constants."""
        self.body, self.layout, self.item_bytes = draft.body, draft.layout, draft.item_bytes
        self.block, self.bins, self.constant = draft.block, draft.bins, constant
        self.grid = dict(zip(AXES, grid, strict=True))

    def fresh(self, name: str, *taken: str) -> str:
        return unused_name(name, " ".join((self.body.text, self.body.helpers, *taken)))

    @cached_property
    def shows_its_accesses(self) -> bool:
        """Whether every build has the same statements, and no function is handed a buffer."""
        body = self.body
        calls = (each for each in body.find("call_expression") if not _TAKES_ADDRESS.match(body.of(each)))
        arguments = (argument for each in calls for argument in children(children(each)[-1]))
        addresses = (each for each in arguments if not _is_element(body, each))
        handed = (name for each in addresses for name in names_in(re.sub(r"(?<!&)\b\w+\[", "[", body.of(each))))
        return bool(body.statements) and not re.search(r"#\s*if", body.text) and not any(map(self.origins, handed))

    @property
    def is_plain(self) -> bool:
        """Whether its effects are all in its own assignments, and only its guards return."""
        body = self.body
        is_whole = len(body.find("return_statement")) == len(body.guards)
        return is_whole and self.shows_its_accesses and can_move(body.text[body.block.start_byte :], body.helpers)

    def origins(self, name: str) -> set[str]:
        """The buffers that a variable may point into."""
        is_pointer = self.body.types.get(name, "int") in ("", "auto") or self.body.types.get(name, "").endswith("*")
        return {each for each, derived in self._derived.items() if is_pointer and name in derived}

    @cached_property
    def _derived(self) -> dict[str, set[str]]:
        body = self.body
        setters = [each for each in body.find(*WRITES) if not is_memory(body, target_of(each))]
        flows = [(root_name(body, each), children(each)[-1]) for each in (*body.find("init_declarator"), *setters)]
        addresses = [(name, re.sub(r"(?<!&)\b\w+\[", "[", body.of(value))) for name, value in flows]
        return {
            buffer: closure([buffer], lambda known: [name for name, text in addresses if mentions(text, known)])
            for buffer in Indexing(body).buffers
        }

    def stores(self, node: Node, but: Collection[str] = ()) -> list[Node]:
        """The targets of its writes to memory other than the kernel's own arrays and `but`, atomic ones included."""
        body = self.body
        targets = [each for each in map(target_of, descendants(node, *WRITES)) if is_memory(body, each)]
        atomics = (each for each in descendants(node, "call_expression") if body.of(each).startswith("atomic"))
        targets += [children(children(each)[-1])[0] for each in atomics]
        return [each for each in targets if root_name(body, each) not in {*local_arrays(body), *but}]

    def loads(self, node: Node) -> list[Node]:
        stores = self.stores(node)
        accesses = (each for each in descendants(node, *ACCESSES) if each not in stores)
        return [each for each in accesses if self.origins(root_name(self.body, each))]

    def bounds_by(self, guards: Sequence[Node]) -> dict[str, IndexPolynomial]:
        """Each variable that the guards bound, with its bound. Empty unless all are coordinates that count from 0."""
        body, plain, bounds, values = self.body, Indexing(self.body), {}, []
        for test in (each for guard in guards for each in operands(body, condition_of(guard), "||")):
            name = body.of(children(test)[0]) if body.field(test, "operator") == ">=" else ""
            if not name.isidentifier() or name in bounds or name in map(body.of, map(target_of, body.find(*WRITES))):
                return {}
            bounds[name] = plain.value(children(test)[1])
            values.append(plain.value(children(test)[0]))
        sizes = names_in(" ".join(each.written() for each in bounds.values()))
        counts = all(
            all(BUILTIN.search(" ".join(term)) for term, _ in each.terms)
            and "[" not in each.written()
            and not any(map(plain.is_size, names_in(each.written()) - sizes))
            for each in values
        )
        return bounds if counts and plain.is_uniform(*bounds.values()) else {}

    @cached_property
    def _guarded(self) -> tuple[dict[str, IndexPolynomial], dict[str, IndexPolynomial]]:
        """Each variable that a guard bounds, with its bound; and a flat index in terms of the two that divide it."""
        body, plain, flat = self.body, Indexing(self.body), {}
        bounds = self.bounds_by(body.guards) if body.guards else dict(self._covered_exactly())
        last = body.statements.index(body.guards[-1]) if body.guards else 0
        if any(map(self.stores, body.statements[:last])):
            return {}, {}
        for name in list(bounds):
            parts = {}
            for each in body.declarators:
                value = each.child_by_field_name("value")
                if value and value.type == "binary_expression" and body.of(children(value)[0]) == name:
                    parts[body.field(value, "operator")] = root_name(body, each), plain.value(children(value)[1])
            if {"/", "%"} <= parts.keys() and len(parts["/"][1].atoms) == 1 and parts["/"][1] == parts["%"][1]:
                (outer, size), inner = parts["/"], parts["%"][0]
                bounds |= {outer: bounds.pop(name).coefficient(min(size.atoms)), inner: size}
                flat[name] = IndexPolynomial.of(outer) * size + IndexPolynomial.of(inner)
        return (bounds, flat) if plain.is_uniform(*bounds.values()) and all(bounds.values()) else ({}, {})

    def _covered_exactly(self) -> Iterator[tuple[str, IndexPolynomial]]:
        """With no guard, each of a thread's indices ends where the launch's own size does."""
        for name, axis in zip(AXES, self.layout.axes if self.layout else (), strict=False):
            found = thread_index(self.body, name, axis.threads_name)
            is_visible = all(mentions(self.body.text, each) for each in names_in(" ".join(axis.extent)))
            if found and axis.extent and is_visible:
                yield root_name(self.body, found[1]), IndexPolynomial.of(wrapped(" * ".join(axis.extent)))

    @property
    def bounds(self) -> dict[str, IndexPolynomial]:
        """The thread's coordinates, each with the size that its guard compares it with."""
        return self._guarded[0]

    @property
    def statements(self) -> list[Node]:
        """Without the guards, and the pragmas of loops that a recipe replaces."""
        return [each for each in self.body.statements if each not in self.body.guards and each.type != "preproc_call"]

    @cached_property
    def indexing(self) -> Indexing:
        return Indexing(self.body, self._guarded[1]).keeping(*self.bounds)

    @cached_property
    def accesses(self) -> list[Access]:
        return self.indexing.accesses(*self.body.statements)

    @cached_property
    def output(self) -> Access | None:
        """A store, if all of the kernel's are to one element."""
        stores = [each for each in self.accesses if each.is_store]
        is_all = [each.node for each in stores] == self.stores(self.body.block)
        return stores[-1] if is_all and len({(each.buffer, each.index) for each in stores}) == 1 else None

    @cached_property
    def summations(self) -> list[Summation]:
        body, found = self.body, []
        for node in body.find("assignment_expression"):
            (target, value), operator = children(node), body.field(node, "operator")
            terms = [value] if operator == "+=" and "*" not in body.type_of(target) else []
            if operator == "=" and re.fullmatch(r"fmaf?|__fmaf?_rn", body.field(value, "function")):
                *terms, addend = children(children(value)[-1])
                terms = terms if body.of(addend) == body.of(target) else []
            loop = next(loops_around(node), None)
            if terms and loop and node.start_byte >= children(loop)[-1].start_byte:
                kind = body.type_of(target)
                factors = tuple(each for term in terms for each in self._factors(term, kind))
                found.append(Summation(node, target, factors))
        return found

    def _factors(self, node: Node, kind: str) -> Iterator[Node]:
        """`kind` is the sum's type. A conversion to any other but a floating one may round, and stays."""
        body, parts, kinds = self.body, children(node), (kind, "float", "double")
        function = body.field(node, "function")
        if node.type == "parenthesized_expression" or (node.type == "cast_expression" and body.type_of(node) in kinds):
            yield from self._factors(parts[-1], kind)
        elif _WIDENING.fullmatch(function) or re.sub(r"^static_cast<(.*)>$", r"\1", function or "?") in kinds:
            yield from (each for argument in children(parts[-1]) for each in self._factors(argument, kind))
        elif node.type == "pointer_expression" and body.field(node, "operator") == "&":
            yield from self._factors(parts[-1], kind)
        elif node.type == "binary_expression" and body.field(node, "operator") == "*":
            yield from (each for part in parts for each in self._factors(part, kind))
        elif (
            node.type == "identifier"
            and (setter := self.indexing.definition(node))
            and any(loops_around(setter))
            and body.type_of(node) in (*kinds, "auto", body.type_of(children(setter)[-1]))
            and self.indexing.is_set_once(node)
        ):
            yield from self._factors(children(setter)[-1], kind)
        else:
            yield node

    def only_sums(self, summation: Summation) -> bool:
        """Whether its loops run to their ends, and change nothing else that the rest of the kernel sees."""
        body, loop = self.body, summation.loops[0]
        after, target = body.text[loop.end_byte :], body.of(summation.target)
        changed = carried_variables(body, [loop]) - {target}
        reads = mentions(body.of(loop), target) if target.isidentifier() else body.of(loop).count(target)
        return (
            set(self.stores(loop)) <= {summation.target}
            and not any(descendants(loop, "break_statement"))
            and not any(mentions(after, name) for name in changed)
            and reads == 1 + (body.field(summation.node, "operator") == "=")
        )

    def sum_type(self, summation: Summation) -> str:
        kind = self.body.types.get(root_name(self.body, summation.target), "").rstrip("*")
        return "float" if kind in _NARROW else kind

    def epilogue(self, summation: Summation, scale: Sequence[str], indexing: Indexing) -> Epilogue | None:
        """The kernel's statements with the summation's loops done, as code that returns the output's element.
        `indexing` has the variables that this code is given, and `scale` the factors that the sum left out."""
        body, output, loop = self.body, self.output, summation.loops[0]
        assert output
        target, total, element = body.of(summation.target), self.fresh("sum"), self.fresh("value")
        zeroed = [
            each for each in body.statements if re.fullmatch(rf"[\w: ]+ {re.escape(target)} = 0[.0fF]*;", body.of(each))
        ]
        is_sum = zeroed and not scale and mentions(body.text[: loop.start_byte], target) == 1
        given = [name for name, value in indexing.fixed.items() if value == IndexPolynomial.of(name)]
        kept = [
            each
            for each in self.statements
            if not (is_sum and each in (*zeroed, loop)) and not self._is_address(each, given)
        ]
        accesses = indexing.accesses(*(each for each in kept if each != loop))
        stores = [each for each in accesses if each.is_store]
        last = children(kept[-1])[0] if kept and kept[-1].type == "expression_statement" else None
        is_in_place = summation.target.type != "identifier"
        is_plain = (
            not is_in_place
            and len(stores) == 1
            and last == stores[0].node.parent
            and last
            and body.field(last, "operator") == "="
        )
        own = next(each for each in indexing.accesses(output.node) if each.node == output.node)
        edits = [
            replacing(each.node, element if not is_plain and each.buffer == own.buffer else spelled(each))
            for each in accesses
            if not (is_plain and each.is_store)
        ]
        if is_plain and last:
            edits.append((last.start_byte, children(last)[-1].start_byte, "return "))
        edits.append(replacing(loop, f"{element if is_in_place else target} += {' * '.join((*scale, total))};"))
        lines = [excerpt(body, each, edits) for each in kept]
        if not is_plain:
            lines = [f"{body.types[own.buffer][:-1]} {element} = {spelled(own)};", *lines, f"return {element};"]
        finish, total = without_unused_variables("\n".join(lines)), target if is_sum else total
        declared = {each[1] for each in _DECLARATION.finditer(finish)}
        if "@" in finish or indexing.is_local(finish, (*given, total, *declared)) or not self.sum_type(summation):
            return None
        return Epilogue(total, self.sum_type(summation), finish)

    def _is_address(self, statement: Node, given: Sequence[str]) -> bool:
        """Whether it only defines a coordinate or moves a pointer, both of which the polynomials account for."""
        is_coordinate = statement.type == "declaration" and root_name(self.body, children(statement)[-1]) in given
        return is_coordinate or moves_pointer(self.body, statement)

    def block_index(self, name: str) -> str | None:
        """The axis of the grid whose block index the variable is."""
        values = (
            self.body.field(each, "value") for each in self.body.declarators if root_name(self.body, each) == name
        )
        found = BUILTIN.fullmatch(next(values, ""))
        return found[2] if found and found[1] == "blockIdx" else None


def moves_pointer(body: KernelBody, statement: Node) -> bool:
    targets = (target_of(each) for each in descendants(statement, *WRITES))
    return statement.type == "expression_statement" and any("*" in body.type_of(each) for each in targets)


def from_parameters(indexing: Indexing, node: Node) -> list[Replacement]:
    """The edits that spell the node's accesses from the kernel's parameters, where they go through other pointers."""
    accesses = ((each, indexing.value(children(each.node)[0])) for each in indexing.accesses(node))
    return [
        replacing(each.node, spelled(each))
        for each, array in accesses
        if (array.written(), indexing.body.field(each.node, "argument")) != (each.buffer, each.buffer)
    ]


def spelled(access: Access) -> str:
    return f"{access.buffer}[{access.index.written(wide=True)}]"


def excerpt(body: KernelBody, node: Node, edits: Sequence[Replacement]) -> str:
    """A node's code with the outermost of the edits that are inside it, at the left margin and with no comments."""
    inside: list[Replacement] = []
    for start, end, text in sorted(edits, key=lambda each: (each[0], -each[1])):
        if node.start_byte + (inside[-1][1] if inside else 0) <= start and end <= node.end_byte:
            inside.append((start - node.start_byte, end - node.start_byte, text))
    lines = without_comments(apply_replacements(body.of(node), inside)).split("\n")
    moved = (each.removeprefix(body.margin(node)).rstrip() for each in lines if each.strip())
    return re.sub(rf"(?m)^({body.indent})+", lambda at: INDENT * at[0].count(body.indent), "\n".join(moved))


def block(statements: str, longest: int = 60) -> str:
    """In braces, and on one line if they are short."""
    code = statements.strip()
    return f"{{ {code} }}" if "\n" not in code and len(code) <= longest else f"{{\n{textwrap.indent(code, INDENT)}\n}}"


def without_unused_variables(code: str) -> str:
    for declaration in reversed(list(_DECLARATION.finditer(code))):
        if mentions(code, declaration[1]) == 1:
            code = code[: declaration.start()] + code[declaration.end() :]
    return code.strip()


def inlined(indexing: Indexing, node: Node) -> str:
    """An expression with the body's variables replaced by their definitions, except those that `indexing` keeps."""
    edits = from_parameters(indexing, node)
    for name in descendants(node, "identifier"):
        is_free = indexing.body.of(name) not in indexing.fixed and indexing.is_set_once(name)
        if is_free and (setter := indexing.definition(name)):
            value, kind = inlined(indexing, children(setter)[-1]), indexing.body.type_of(name)
            given = indexing.body.type_of(children(setter)[-1])
            if given and kind not in ("", "auto", given) and not {kind, given} <= set(INTEGERS):
                value = f"({kind}){wrapped(value)}"
            edits.append(
                replacing(
                    name, value if name == node or len(names_in(value)) == len(value.split()) == 1 else f"({value})"
                )
            )
    return excerpt(indexing.body, node, edits)


def operands(body: KernelBody, node: Node | None, operator: str) -> Iterator[Node]:
    if node and node.type == "binary_expression" and body.field(node, "operator") == operator:
        yield from (each for part in children(node) for each in operands(body, part, operator))
    elif node:
        yield node


def _is_element(body: KernelBody, node: Node) -> bool:
    return node.type == "pointer_expression" and body.field(node, "operator") == "*"
