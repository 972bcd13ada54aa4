"""Thread coarsening: each block does the work of several neighbours, so accesses stay as coalesced as they were."""

import re
from dataclasses import replace

from tree_sitter import Node

from kopt_daemon.optimize.tuner.body import (
    COOPERATION,
    LOOPS,
    Body,
    children,
    mentions,
    replacing,
    returns_as_continues,
)
from kopt_daemon.optimize.tuner.draft import Draft
from kopt_daemon.optimize.tuner.layout import AXES
from kopt_daemon.optimize.tuner.single_store import only_store, without_unused

LOADS_FIRST = " with loads first"
FACTORS = ("x4", "y4", "x2", "y2", "x8", "y8", "x16", *(each + LOADS_FIRST for each in ("x4", "x8", "y4")))


def coarsen(draft: Draft, value: str) -> Draft | None:
    """`value` is an axis and a factor, such as `x4`, which `LOADS_FIRST` may follow."""
    name, index = value[0], AXES.index(value[0])
    if draft.layout is None or f"gridDim.{name}" in draft.kernel:
        return None
    axis = draft.layout.axes[index]
    # Without a tile, the kernel has had no reason to guard against the surplus blocks.
    if not axis.extent or axis.tile == 1 or any(each.repeats for each in draft.layout.axes):
        return None
    grown, items = draft.with_constant("kItemsPerThread", int(value[1:].removesuffix(LOADS_FIRST)))
    item = draft.local_name("item")
    plain = _sum_while_loading if COOPERATION.search(draft.kernel) else _repeat_body
    rewritten = (_load_then_store if value.endswith(LOADS_FIRST) else plain)(grown, name, items, item)
    if rewritten is None:
        return None
    block = f"(blockIdx.{name} * {items} + {item})"
    kernel = re.sub(rf"\(blockIdx\.{name}\)|\bblockIdx\.{name}\b", block, rewritten.kernel)
    return replace(rewritten, kernel=kernel, layout=draft.layout.with_axis(index, replace(axis, repeats=items)))


def _repeat_body(draft: Draft, axis: str, items: str, item: str) -> Draft | None:
    body = draft.body
    first = next((node for node in body.statements if f"blockIdx.{axis}" in body.of(node)), None)
    continues = returns_as_continues(body)
    if first is None or continues is None:
        return None
    work = body.excerpt(first.start_byte, body.end, continues)
    # Copies of a body with loops of its own gain nothing, and can take the compiler many seconds.
    text = body.render("coarsen", work=work, items=items, item=item, unroll=not body.find(*LOOPS))
    return draft.edited((first.start_byte, body.end, text))


def _load_then_store(draft: Draft, axis: str, items: str, item: str) -> Draft | None:
    """Needs no `__restrict__`: the items were different threads' work, so their order was never defined."""
    body = draft.body
    first = next((node for node in body.statements if f"blockIdx.{axis}" in body.of(node)), None)
    store, continues = only_store(body), returns_as_continues(body)
    if first is None or store is None or continues is None:
        return None
    *sides, kind = store
    results = draft.local_name("results")
    edits = ([replacing(side, f"{results}[{item}]"), *continues] for side in sides)
    phases = [without_unused(body.excerpt(first.start_byte, body.end, each)) for each in edits]
    text = body.render("loads_first", kind=kind, results=results, phases=phases, items=items, item=item, unroll=True)
    return draft.edited((first.start_byte, body.end, text))


def _sum_while_loading(draft: Draft, axis: str, items: str, item: str) -> Draft | None:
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
    kind, loaded = load
    total = draft.local_name("sum")
    loop = body.render(
        "sum_while_loading", kind=kind, total=total, items=items, item=item, index=body.of(declaration),
        loaded=body.of(loaded),
    )  # fmt: skip
    following = body.statements[body.statements.index(declaration) + 1]
    return draft.edited(
        (declaration.start_byte, declaration.end_byte + _blank_after(body, declaration, following), ""),
        (
            users[0].start_byte,
            loaded.start_byte,
            f"{loop}\n{body.indent}{body.text[users[0].start_byte : loaded.start_byte]}",
        ),
        (loaded.start_byte, loaded.end_byte, total),
    )


def _blank_after(body: Body, node: Node, following: Node) -> int:
    between = body.text[node.end_byte : following.start_byte]
    return len(between) - len(between.lstrip())


def _load(body: Body, statement: Node) -> tuple[str, Node] | None:
    """The type and the expression of a thread's first contribution: `T v = ...;` or `shared[...] = ...;`."""
    parts = children(statement)
    if statement.type == "declaration" and (value := parts[-1].child_by_field_name("value")):
        return body.field(statement, "type"), value
    if statement.type != "expression_statement" or not parts or body.field(parts[0], "operator") != "=":
        return None
    array = body.field(parts[0], "left").partition("[")[0].strip()
    declared = re.search(rf"__shared__\s+([\w ]+?)\s+{re.escape(array)}\s*\[", body.text)
    value = parts[0].child_by_field_name("right")
    return (declared[1], value) if declared and value else None
