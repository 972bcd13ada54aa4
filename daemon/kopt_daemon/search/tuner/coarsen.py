"""Thread coarsening: each block does the work of several neighbours, so accesses stay as coalesced as they were."""

import re
from dataclasses import replace

from tree_sitter import Node

from kopt_daemon.search.tuner.body import (
    COOPERATION,
    LOOPS,
    KernelBody,
    children,
    mentions,
    replacing,
    returns_as_continues,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    WRITES,
    carried_variables,
    declared_in,
    has_side_effects,
    is_guarded,
    is_memory,
    names_in,
    only_declare,
    only_store,
    reads_position,
    root_name,
    takes_references,
    target_of,
    without_unused,
)
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.source.text.syntax import descendants, parse_code

LOADS_FIRST = " with loads first"
FACTORS = ("x4", "y4", "x2", "y2", "x8", "y8", "x16", *(each + LOADS_FIRST for each in ("x4", "x8", "y4")))
_WIDE = re.compile(r"float|double|(unsigned|int|long|\s)+|u?int(32|64)_t|size_t|uint")
"""The types whose sums may be taken in another order: those of 16 bits and less would lose too much."""


def has_one_item(draft: KernelDraft) -> bool:
    """Whether the launch may change, and no earlier transformation has given a thread several items."""
    return draft.layout is not None and not any(axis.repeats for axis in draft.layout.axes)


def coarsen(draft: KernelDraft, value: str) -> KernelDraft | None:
    """`value` is an axis and a factor, such as `x4`, which `LOADS_FIRST` may follow."""
    assert draft.layout
    name, index = value[0], AXES.index(value[0])
    axis = draft.layout.axes[index]
    if not axis.extent or axis.tile == 1 or f"gridDim.{name}" in draft.kernel:
        return None
    if not is_guarded(draft.body, name) or re.search(r"\b(blockIdx|gridDim)\b", draft.helpers):
        return None
    count = int(value[1:].removesuffix(LOADS_FIRST))
    grown, items = draft.with_constant("kItemsPerThread", count)
    item = draft.local_name("item")
    plain = _sum_while_loading if COOPERATION.search(draft.kernel + draft.helpers) else _repeat_body
    rewritten = (_load_then_store if value.endswith(LOADS_FIRST) else plain)(grown, name, items, item)
    if rewritten is None:
        return None
    block = f"(blockIdx.{name} * {items} + {item})"
    kernel = re.sub(rf"\(blockIdx\.{name}\)|\bblockIdx\.{name}\b", block, rewritten.kernel)
    return replace(
        rewritten, kernel=kernel, layout=draft.layout.with_axis(index, replace(axis, repeats=(items, count)))
    )


def _first_repeated(draft: KernelDraft, axis: str) -> Node | None:
    """The statement from which on the body can run once for each item. What stands above it then runs once for
    all of them, so it must have no effect, and no item may change its variables for the next."""
    body = draft.body
    first = next((node for node in body.statements if f"blockIdx.{axis}" in body.of(node)), None)
    if first is None or reads_position(draft.helpers) or body.find("goto_statement"):
        return None
    # What the items change is declared anew for each, also where C's style has put it at the top.
    changed = carried_variables(body, body.statements[body.statements.index(first) :])
    first = next(node for node in body.statements if node == first or declared_in(body, [node]) & changed)
    position = body.statements.index(first)
    above, repeated = body.statements[:position], body.statements[position:]
    is_passed = above and takes_references(draft.helpers, body.text[first.start_byte :])
    is_independent = not carried_variables(body, repeated) and not is_passed
    return first if is_independent and only_declare(body, above) else None


def _repeat_body(draft: KernelDraft, axis: str, items: str, item: str) -> KernelDraft | None:
    body = draft.body
    first, continues = _first_repeated(draft, axis), returns_as_continues(body)
    if first is None or continues is None:
        return None
    work = body.excerpt(first.start_byte, body.end, continues)
    # Copies of a body with loops of its own gain nothing, and can take the compiler many seconds.
    text = body.render("coarsen", work=work, items=items, item=item, unroll=not body.find(*LOOPS))
    return draft.edited((first.start_byte, body.end, text))


def _load_then_store(draft: KernelDraft, axis: str, items: str, item: str) -> KernelDraft | None:
    """Needs no `__restrict__`: the items were different threads' work, so their order was never defined."""
    body = draft.body
    first = _first_repeated(draft, axis)
    store, continues = only_store(body), returns_as_continues(body)
    if first is None or store is None or continues is None:
        return None
    *sides, kind = store
    results = draft.local_name("results")
    edits = ([replacing(side, f"{results}[{item}]"), *continues] for side in sides)
    phases = [without_unused(body.excerpt(first.start_byte, body.end, each)) for each in edits]
    text = body.render("loads_first", kind=kind, results=results, phases=phases, items=items, item=item, unroll=True)
    return draft.edited((first.start_byte, body.end, text))


def _sum_while_loading(draft: KernelDraft, axis: str, items: str, item: str) -> KernelDraft | None:
    """In a block-wide sum that ends in `atomicAdd`, each thread adds up several items before the block cooperates."""
    body = draft.body
    declarations = [node for node in body.statements if f"blockIdx.{axis}" in body.of(node)]
    if len(declarations) != 1 or "atomicAdd" not in draft.kernel or mentions(draft.kernel, f"blockIdx.{axis}") != 1:
        return None
    declaration = declarations[0]
    declarators = declaration.children_by_field_name("declarator")
    if len(declarators) != 1:
        return None
    index = body.field(declarators[0], "declarator")
    users = [node for node in body.statements if node != declaration and mentions(body.of(node), index)]
    load = _load(body, users[0]) if len(users) == 1 else None
    if load is None:
        return None
    kind, carrier, loaded = load
    if (
        not _WIDE.fullmatch(kind)
        or not _is_zero_outside(body, loaded, index)
        or has_side_effects(body.of(declaration) + body.of(loaded), draft.helpers)
    ):
        return None
    atomics = re.findall(r"\batomic\w+|\bprintf\b", draft.kernel)
    if set(atomics) != {"atomicAdd"} or not only_sums(body, carrier, loaded):
        return None
    total = draft.local_name("sum")
    loop = body.render(
        "sum_while_loading", kind=kind, total=total, items=items, item=item, index=body.of(declaration),
        loaded=body.of(loaded),
    )  # fmt: skip
    return draft.edited(
        body.removing(declaration),
        (users[0].start_byte, users[0].start_byte, f"{loop}\n{body.indent}"),
        replacing(loaded, total),
    )


def _is_zero_outside(body: KernelBody, loaded: Node, index: str) -> bool:
    """Whether a surplus item adds nothing, as in `i < n ? x[i] : 0`."""
    ways = [body.field(loaded, part) for part in ("consequence", "alternative")]
    return mentions(body.field(loaded, "condition"), index) > 0 and any(map(ZERO.fullmatch, ways))


def _load(body: KernelBody, statement: Node) -> tuple[str, str, Node] | None:
    """The type, variable and value of a thread's first contribution: `T v = ...;` or `shared[...] = ...;`."""
    parts = children(statement)
    is_alone = len(statement.children_by_field_name("declarator")) == 1
    if statement.type == "declaration" and is_alone and (value := parts[-1].child_by_field_name("value")):
        return body.field(statement, "type"), root_name(body, parts[-1]), value
    if statement.type != "expression_statement" or not parts or body.field(parts[0], "operator") != "=":
        return None
    array = body.field(parts[0], "left").partition("[")[0].strip()
    declared = re.search(rf"__shared__\s+([\w ]+?)\s+{re.escape(array)}\s*\[", body.text)
    value = parts[0].child_by_field_name("right")
    return (declared[1], array, value) if declared and value else None


ZERO = re.compile(r"(?:\(\s*[\w ]+\s*\)\s*)?(?:0[.0]*[fFuUlL]*|\w+\s*[({]\s*0[.0]*f?\s*[)}])")
_PASSES_ON = re.compile(r"__shfl\w*_sync|__reduce_add_sync")
_MAX_DEPTH = 4


def only_sums(body: KernelBody, carrier: str, load: Node) -> bool:
    """`carrier` is the variable or shared array that `load`, an expression, goes into. Partial sums may then pass
    through variables, shuffles and functions, but are never tested, scaled, offset or stored elsewhere."""
    sums = _Sums(body, carrier, 0)
    totals = [each for each in body.find("call_expression") if body.field(each, "function") == "atomicAdd"]
    return (
        bool(totals)
        and not body.find("return_statement")
        and sums.holds(load, [children(each)[-1].named_children[-1] for each in totals])
    )


class _Sums:
    def __init__(self, body: KernelBody, carrier: str, depth: int) -> None:
        self._body, self._helpers, self._depth = body, body.helpers, depth
        self._flows = [
            (each, target_of(each) if each.type in WRITES else each.children[0], each.children[-1])
            for each in body.find("init_declarator", *WRITES)
        ]
        self._carriers = {carrier}
        while more := {root_name(body, to) for _, to, value in self._flows if self._reads(value)} - self._carriers:
            self._carriers |= more
        self._summed: set[Node] = set()

    def holds(self, load: Node | None, results: list[Node]) -> bool:
        body = self._body
        shared = {
            root_name(body, each.children_by_field_name("declarator")[0])
            for each in body.find("declaration")
            if "__shared__" in body.of(each)
        }
        for flow, target, value in self._flows:
            name = root_name(body, target)
            if flow.type in WRITES and is_memory(body, target) and name not in shared and not self._depth:
                return False
            if name not in self._carriers:
                continue
            self._summed.add(next(descendants(target, "identifier")))
            if value != load and not (body.field(flow, "operator") in ("", "=", "+=") and self._is_sum(value)):
                return False
        if not all(map(self._is_sum, results)):
            return False
        declared = {
            next(descendants(each, "identifier"))
            for node in body.find("declaration")
            for each in node.children_by_field_name("declarator")
        }
        uses = (each for each in body.find("identifier") if body.of(each) in self._carriers)
        return all(each in self._summed or each in declared for each in uses)

    def _reads(self, node: Node) -> bool:
        return not self._carriers.isdisjoint(names_in(self._body.of(node)))

    def _is_sum(self, node: Node) -> bool:
        """Whether the expression is zero, or a sum of partial sums."""
        body, parts = self._body, children(node)
        if ZERO.fullmatch(body.of(node)):
            return True
        if node.type in ("identifier", "subscript_expression"):
            self._summed.add(next(descendants(node, "identifier")))
            return root_name(body, node) in self._carriers
        if node.type == "parenthesized_expression" or body.field(node, "operator") == "+":
            return all(map(self._is_sum, parts))
        if node.type == "conditional_expression":
            return all(map(self._is_sum, parts[1:]))
        if node.type != "call_expression":
            return False
        name, arguments = body.of(parts[0]).partition("<")[0], children(parts[1])
        if _PASSES_ON.fullmatch(name):
            return len(arguments) > 1 and self._is_sum(arguments[1])
        return bool(arguments) and self._is_sum(arguments[0]) and self._sums_first_argument(name)

    def _sums_first_argument(self, name: str) -> bool:
        texts = (
            self._helpers[each.start_byte : each.end_byte]
            for each in descendants(parse_code(self._helpers), "function_definition")
        )
        definitions = [
            (text, match) for text in texts if (match := re.match(rf"[^{{]*\b{name}\s*\([^,)]*?(\w+)\s*[,)]", text))
        ]
        for text, parameter in definitions:
            body = KernelBody(text, self._helpers)
            results = [each for node in body.find("return_statement") for each in children(node)]
            if (
                self._depth == _MAX_DEPTH
                or not results
                or not _Sums(body, parameter[1], self._depth + 1).holds(None, results)
            ):
                return False
        return bool(definitions)
