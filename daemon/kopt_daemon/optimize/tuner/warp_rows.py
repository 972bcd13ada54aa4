"""Turns a kernel in which one thread loops over a row into one in which a warp does, reducing with shuffles."""

import re
from dataclasses import replace

from tree_sitter import Node

from kopt_daemon.optimize.tuner.body import COOPERATION, Body, mentions, replacing, thread_index
from kopt_daemon.optimize.tuner.draft import Draft
from kopt_daemon.optimize.tuner.guards import with_early_return
from kopt_daemon.optimize.tuner.layout import WARP
from kopt_daemon.source.lines import Replacement
from kopt_daemon.source.syntax import descendants

_EFFECTS = ("assignment_expression", "update_expression")
_JUMPS = ("break_statement", "return_statement", "goto_statement")
_EXTREMES = r"f?(?:max|min)f?"


def warp_per_row(draft: Draft, _value: str) -> Draft | None:
    draft = with_early_return(draft)
    body, layout = draft.body, draft.layout
    index = thread_index(body, "x")
    if layout is None or index is None or COOPERATION.search(draft.kernel) or "atomic" in draft.kernel:
        return None
    axis = layout.axes[0]
    loops = [node for node in body.statements if node.type == "for_statement"]
    value = index[1].child_by_field_name("value")
    if not loops or value is None or not axis.tile == layout.threads == axis.threads or axis.threads % WARP:
        return None
    lane = draft.local_name("lane")
    edits = [
        replacing(value, f"blockIdx.x * (blockDim.x / {WARP}) + threadIdx.x / {WARP}"),
        (index[0].start_byte, index[0].start_byte, f"const int {lane} = threadIdx.x % {WARP};\n{body.indent}"),
    ]
    for statement in body.statements:
        more = _share_loop(draft, statement, lane) if statement in loops else _store_once(body, statement, lane)
        if more is None:
            return None
        edits += more
    return replace(draft.edited(*edits), layout=layout.with_axis(0, replace(axis, tile=axis.tile // WARP)))


def _store_once(body: Body, statement: Node, lane: str) -> list[Replacement] | None:
    """Every lane runs the statements between loops, but only one may store."""
    if not any(_is_memory(body, effect) for effect in descendants(statement, *_EFFECTS)):
        return []
    if statement.type != "expression_statement":
        return None
    return [(statement.start_byte, statement.start_byte, f"if ({lane} == 0) ")]


def _share_loop(draft: Draft, loop: Node, lane: str) -> list[Replacement] | None:
    body = draft.body
    start = re.fullmatch(r"[\w ]+ (\w+)\s*=\s*(.+);", body.field(loop, "initializer"))
    initializer, update, inside = (loop.child_by_field_name(name) for name in ("initializer", "update", "body"))
    if not (start and initializer and update and inside) or any(descendants(inside, *_JUMPS)):
        return None
    counter = start[1]
    reductions = _reductions(body, inside, counter)
    counts_up = re.sub(r"\s", "", body.of(update)) in (f"++{counter}", f"{counter}++", f"{counter}+=1")
    if reductions is None or not counts_up or not re.match(rf"{counter}\s*<", body.field(loop, "condition")):
        return None
    first = lane if start[2] == "0" else f"{start[2]} + {lane}"
    edits = [replacing(initializer, f"{start[0][: start.start(2)]}{first};"), replacing(update, f"{counter} += {WARP}")]
    if reductions:
        text = body.render("warp_reduce", reductions=reductions, offset=draft.local_name("offset"))
        edits.append((loop.end_byte, loop.end_byte, f"\n{body.indent}{text}"))
    return edits


def _reductions(body: Body, inside: Node, counter: str) -> dict[str, str] | None:
    """Each variable that the loop carries with its operation, or None if iterations depend on each other otherwise."""
    text = body.of(inside)
    local = {body.field(node, "declarator").strip("*& ") for node in descendants(inside, "init_declarator")}
    reductions = {}
    for effect in descendants(inside, *_EFFECTS):
        name = _target(body, effect)
        if name in local or (_is_memory(body, effect) and any(mentions(name, used) for used in (counter, *local))):
            continue
        extreme = re.match(rf"\w+\s*=\s*({_EXTREMES})\s*\(", body.of(effect))
        zeroed = re.search(rf"\w\s+{re.escape(name)}\s*=\s*0[.0f]*\s*[;,]", body.text[: inside.start_byte])
        if not name.isidentifier():
            return None
        if extreme and mentions(text, name) == 2 == mentions(body.of(effect), name):
            reductions[name] = extreme[1]
        elif zeroed and body.field(effect, "operator") == "+=" and mentions(text, name) == 1:
            reductions[name] = "+"
        else:
            return None
    return reductions


def _target(body: Body, effect: Node) -> str:
    return body.field(effect, "left") or body.field(effect, "argument")


def _is_memory(body: Body, effect: Node) -> bool:
    return any(sign in _target(body, effect) for sign in ("[", "*", "->"))
