"""Turns a kernel in which one thread loops over a row into one in which a warp, or part of one, does.

All lanes run the statements down to the last shared loop, and end with the same values. One lane runs the rest.
"""

import re
from collections import defaultdict
from dataclasses import replace

from tree_sitter import Node

from kopt_daemon.core.hardware import WARP
from kopt_daemon.search.tuner.body import (
    COOPERATION,
    INTEGERS,
    LOOPS,
    KernelBody,
    ancestors,
    is_thread_index,
    mentions,
    replacing,
    returns_as_continues,
    summands,
    thread_index,
    type_name,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    carried_variables,
    has_side_effects,
    names_in,
    reads_position,
    root_name,
    stores_in,
    takes_references,
)
from kopt_daemon.search.tuner.geometry import with_block_dim
from kopt_daemon.search.tuner.reductions import find_reductions
from kopt_daemon.search.tuner.streams import origins
from kopt_daemon.source.edits.geometry_locals import may_change
from kopt_daemon.source.text.brackets import replace_names, wrapped
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants

LANES = ("32", "8", "4")
_SHORTEST_LOOP = 8


def can_share_rows(draft: KernelDraft) -> bool:
    body, layout = draft.body, with_block_dim(draft).layout
    if layout is None or layout.is_given or not body.loops or body.find("goto_statement"):
        return False
    if COOPERATION.search(draft.kernel) or reads_position(draft.helpers):
        return False
    axis = layout.axes[0]
    return axis.follows == 0 and (not axis.extent or axis.tile == axis.threads) and not axis.threads % WARP


def warp_per_row(draft: KernelDraft, value: str) -> KernelDraft | None:
    """`value` is the lanes that share a row."""
    draft = with_block_dim(draft)
    assert draft.layout
    body, layout, axis, lanes = draft.body, draft.layout, draft.layout.axes[0], int(value)
    if (index := thread_index(body, "x")) is None:
        return _in_grid_stride_loop(draft, value)
    lane = draft.local_name("lane")
    mask = "0xffffffffu" if lanes == WARP else draft.local_name("row_lanes")
    if (edits := _shared(draft, lane, lanes, mask)) is None:
        return None
    declared = f"const int {lane} = threadIdx.x % {lanes};\n{body.indent}"
    if lanes < WARP and any(mask in text for _, _, text in edits):
        declared += f"const unsigned {mask} = {2**lanes - 1:#x}u << (threadIdx.x % {WARP} - {lane});\n{body.indent}"
    top = (body.statements[0] if min(edits)[0] < index[0].start_byte else index[0]).start_byte
    row = replacing(index[1].children[-1], f"blockIdx.x * (blockDim.x / {lanes}) + threadIdx.x / {lanes}")
    axis = replace(axis, tile=axis.tile // lanes) if axis.extent else replace(axis, blocks=axis.blocks * lanes)
    return replace(draft.edited((top, top, declared), row, *edits), layout=layout.with_axis(0, axis))


def _in_grid_stride_loop(draft: KernelDraft, value: str) -> KernelDraft | None:
    """Shares the rows of a kernel that takes one item, and puts the loop over its items back around that."""
    body, loop = draft.body, draft.body.statements[-1]
    parts = (body.field(loop, each).rstrip(";") for each in ("initializer", "condition", "update"))
    header = re.fullmatch(r"([\w: ]+) (\w+) = (.+); (\2 < [^;]+); \2 \+= (.+)", "; ".join(parts))
    if not header or not is_thread_index(header[3], "x") or summands(header[5]) != ["blockDim.x*gridDim.x"]:
        return None
    work = loop.children[-1]
    if any(each.type != "declaration" for each in body.statements[:-1]) or carried_variables(body, [work]):
        return None
    if _leaves(loop) or any(descendants(work, "continue_statement")):
        return None
    kind, row, start, test, _ = header.groups()
    one = f"{kind} {row} = {start};\n{body.indent}{body.inside(work, body.indent)}"
    if (shared := warp_per_row(draft.edited(replacing(loop, one)), value)) is None:
        return None
    inner = shared.body
    first = next(each for each in inner.statements if inner.of(each).startswith(f"{kind} {row} = "))
    turn = inner.excerpt(first.end_byte, inner.end, returns_as_continues(inner) or ())
    values = {"start": inner.of(first), "test": test, "row": row, "lanes": value, "work": turn}
    return shared.edited((first.start_byte, inner.end, inner.render("row_stride", **values)))


def _shared(draft: KernelDraft, lane: str, lanes: int, mask: str) -> list[Replacement] | None:
    """The edits that share as many of the loops as can be. None if that is none."""
    body = draft.body
    found, edits, loops = None, list[Replacement](), list[Node]()
    for count, statement in enumerate(body.statements, 1):
        if has_side_effects(body.of(statement), draft.helpers) or takes_references(draft.helpers, body.of(statement)):
            break
        shared = _share_loop(draft, statement, lane, lanes, mask) if statement in body.loops else None
        if (more := shared or _store_once(body, statement, lane)) is None:
            break
        edits, loops = edits + more, loops + [statement] * bool(shared)
        if shared and _lanes_keep_apart(draft, body.statements[:count], loops):
            # The other lanes' loads must be done before the first lane stores.
            ending = [f"__syncwarp({mask});"] * (mask not in shared[-1][2]) + [f"if ({lane} != 0) return;"]
            text = "".join(f"\n{body.indent}{each}" for each in ending if body.statements[count:])
            found = [*edits, (statement.end_byte, statement.end_byte, text)]
    return found


def _lanes_keep_apart(draft: KernelDraft, head: list[Node], loops: list[Node]) -> bool:
    """Whether no lane reads or writes what another one writes, even with one buffer for two pointers."""
    body, parameters = draft.body, origins(draft)

    def place(element: Node) -> str:
        """Equal for two accesses that the same lane makes, if they are of the same element."""
        statement = next(each for each in ancestors(element) if each in body.statements)
        if statement in loops:
            return f"{body.field(statement, 'initializer')} {body.field(statement, 'update')} " + str(
                _terms(body, element, statement)
            )
        return "first lane" if statement not in head or stores_in(body, statement) else "every lane"

    written: dict[str, set[str]] = defaultdict(set)
    for statement in head:
        for target in stores_in(body, statement):
            element = next(descendants(target, "subscript_expression"), None)
            if element is None or (statement in loops and not _has_own_elements(body, statement, element)):
                return False
            written[root_name(body, target)].add(place(element))
    for name, places in written.items():
        accesses = [each for each in body.find("subscript_expression") if body.field(each, "argument") == name]
        is_indexed = body.pointee(name) is None or len(accesses) == mentions(body.of(body.block), name)
        if len(places | set(map(place, accesses))) > 1 or not is_indexed or _has_alias(body, parameters, name):
            return False
    return True


def _has_alias(body: KernelBody, parameters: dict[str, str], name: str) -> bool:
    """Whether the kernel reaches the pointer's array under another name too."""
    indexed = {body.field(each, "argument") for each in body.find("subscript_expression", "pointer_expression")}
    return any(each != name and parameters[each] == parameters.get(name) for each in indexed & parameters.keys())


def _terms(body: KernelBody, element: Node, statement: Node) -> list[str]:
    index = body.field(element, "indices")[1:-1]
    for local in reversed(list(descendants(statement, "init_declarator"))):
        if _counter(body, statement) != (name := body.field(local, "declarator")):
            index = replace_names(index, {name: body.field(local, "value")})
    return summands(index)


def _counter(body: KernelBody, loop: Node) -> str:
    start = loop.child_by_field_name("initializer")
    return root_name(body, start) if start else ""


def _has_own_elements(body: KernelBody, loop: Node, stored: Node) -> bool:
    counter, terms = _counter(body, loop), _terms(body, stored, loop)
    own = [term for term in terms if mentions(term, counter)]
    if (
        len(own) != 1
        or not re.fullmatch(r"[\w*]+", own[0])
        or any(descendants(loop.child_by_field_name("body") or loop, *LOOPS))
    ):
        return False
    reads = [(root_name(body, each), _terms(body, each, loop)) for each in descendants(loop, "subscript_expression")]
    walked = {name for name, index in reads if own[0] in index}
    return all(set(index) <= set(terms) and own[0] in index for name, index in reads if name in walked)


def _store_once(body: KernelBody, statement: Node, lane: str) -> list[Replacement] | None:
    """Every lane runs the statements between loops, but only one may store."""
    if not stores_in(body, statement):
        return []
    if statement.type != "expression_statement" or carried_variables(body, [statement]):
        return None
    return [(statement.start_byte, statement.start_byte, f"if ({lane} == 0) ")]


def _share_loop(draft: KernelDraft, loop: Node, lane: str, lanes: int, mask: str) -> list[Replacement] | None:
    body = draft.body
    start = re.fullmatch(r"([\w: ]+) (\w+) = ([^,]+);", body.field(loop, "initializer"))
    initializer, update = (loop.child_by_field_name(name) for name in ("initializer", "update"))
    if not (start and initializer and update) or body.of(update) != f"++{start[2]}" or _leaves(loop):
        return None
    kind, counter, first = start.groups()
    bound = re.fullmatch(rf"{counter} <=? ([^&|?]+)", body.field(loop, "condition"))
    if not bound or names_in(bound[1]) & {counter, *carried_variables(body, [loop])}:
        return None
    is_wide = draft.types.built_in(type_name(kind)) in INTEGERS or kind in draft.instances
    if not is_wide or (bound[1].isdecimal() and first.isdecimal() and int(bound[1]) - int(first) < _SHORTEST_LOOP):
        return None
    if (reductions := find_reductions(draft, loop, counter)) is None or not (reductions or stores_in(body, loop)):
        return None
    sums = [each.name for each in reductions if each.operation in ("+=", "^=") and not _is_zero(body, each.name, loop)]
    first = lane if first == "0" else f"{wrapped(first) if re.search('[<>?&|^]', first) else first} + {lane}"
    edits = [
        *(body.above(loop, f"if ({lane} != 0) {name} = 0;") for name in sums),
        replacing(initializer, f"{kind} {counter} = {first};"),
        replacing(update, f"{counter} += {lanes}"),
    ]
    if reductions:
        names = (name for each in reductions for name in (each.name, each.position))
        others = {name: draft.local_name(f"other_{name.replace('.', '_')}") for name in names}
        values = {"offset": draft.local_name("offset"), "others": others, "lanes": lanes, "mask": mask}
        text = body.render("warp_reduce", reductions=reductions, **values)
        edits.append((loop.end_byte, loop.end_byte, f"\n{body.indent}{text}"))
    return edits


def _leaves(loop: Node) -> bool:
    """Whether a turn may end the loop."""
    scopes = (
        next(each for each in ancestors(jump) if each.type in (*LOOPS, "switch_statement"))
        for jump in descendants(loop, "break_statement")
    )
    return loop in scopes or any(descendants(loop, "return_statement"))


def _is_zero(body: KernelBody, name: str, loop: Node) -> bool:
    zeroed = re.search(rf"\w\s+{re.escape(name)} = 0[.0f]*;", body.text[: loop.start_byte])
    return zeroed is not None and not may_change(body.text[zeroed.end() : loop.start_byte], name)
