"""Fewer updates of one place in memory: a thread adds up in a register, and a warp before its atomic."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tree_sitter import Node

from kopt_daemon.search.tuner.aliasing import is_unaliased
from kopt_daemon.search.tuner.body import (
    COOPERATION,
    INTEGERS,
    LOOPS,
    ancestors,
    children,
    field_of,
    mentions,
    replacing,
    statements_of,
    text_of,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    WRITES,
    dependents,
    has_side_effects,
    is_pure,
    names_in,
    root_name,
    stores_in,
    takes_references,
    target_of,
    varying_in,
)
from kopt_daemon.search.tuner.number_types import Precision, arguments_of
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.source.text.syntax import descendants

_STEPS = {
    **dict.fromkeys(("atomicAdd", "atomicSub", "+=", "-="), "{total} += {value}"),
    "atomicOr": "{total} |= {value}",
    "atomicXor": "{total} ^= {value}",
    "atomicAnd": "{total} &= {value}",
    "atomicMax": "{total} = max({total}, {value})",
    "atomicMin": "{total} = min({total}, {value})",
}
_EXTREMES = {"atomicMax": {"int": "INT_MIN", "unsigned": "0"}, "atomicMin": {"int": "INT_MAX", "unsigned": "~0u"}}
"""The value that changes nothing, by type."""


class _Update(NamedTuple):
    """A statement that combines a value into memory, and does nothing with the result."""

    node: Node
    operation: str
    place: Node
    value: Node
    kind: str


def sum_in_registers(draft: KernelDraft, _choice: str) -> KernelDraft | None:
    """A loop's `out[i] += x` waits for a load and makes a store in every turn."""
    return _hoisted(draft, _additions)


def merge_atomics(draft: KernelDraft, choice: str) -> KernelDraft | None:
    """`choice` is who makes one atomic for each place: a `thread` for all its turns, or a `warp` as well."""
    merged = _hoisted(draft, _atomics)
    if choice == "thread":
        return merged
    draft = merged or draft
    additions = [each for each in _atomics(draft) if each.operation == "atomicAdd"]
    if not (calls := [each.node for each in additions if _may_collide(draft, each.place)]):
        return None
    draft, name = draft.with_declaration(
        "warp_atomic_add", lambda name: draft.body.helper("warp_atomic_add", name=name, type=draft.generic)
    )
    return draft.edited(*(replacing(children(each)[0], name) for each in calls))


def _may_collide(draft: KernelDraft, place: Node) -> bool:
    """Whether lanes could share an address: it is not simply offset by the thread's index."""
    body = draft.body
    own = dependents(body, ["threadIdx.x"])
    divided = (each for each in body.find("init_declarator") if re.search(r"[/\[]|>>", field_of(each, "value")))
    coarse = dependents(body, (root_name(body, each) for each in divided))
    return not names_in(text_of(place)) & own - coarse or bool(re.search(r"/|>>|[+\[].*\[", text_of(place)))


def _statements(draft: KernelDraft, kind: str) -> Iterator[Node]:
    return (each for each in draft.body.find(kind) if each.parent and each.parent.type == "expression_statement")


def _atomics(draft: KernelDraft) -> Iterator[_Update]:
    for call in _statements(draft, "call_expression"):
        name, arguments = field_of(call, "function"), arguments_of(call)
        if name in _STEPS and len(arguments) == 2 and not draft.types.is_own(name):
            kind = draft.types.of(arguments[0])
            if kind.endswith("*") and draft.types.is_number(kind[:-1]):
                yield _Update(call, name, arguments[0], arguments[1], kind[:-1])


def _additions(draft: KernelDraft) -> Iterator[_Update]:
    body, types = draft.body, draft.types
    for write in _statements(draft, "assignment_expression"):
        (target, value), operator = children(write), field_of(write, "operator")
        pointer = root_name(body, target)
        if operator not in _STEPS or not is_unaliased(draft, pointer) or text_of(target) == pointer:
            continue
        # A copy of the pointer would miss what is still in the register.
        uses = (each.parent for each in body.find("identifier") if text_of(each) == pointer)
        is_indexed = all(
            each and each.type == "subscript_expression" and not text_of(each.parent).startswith("&") for each in uses
        )
        if is_indexed and (types.is_real(target) or types.precision(value) == types.precision(target) != 0):
            yield _Update(write, operator, target, value, types.of(target))


def _hoisted(draft: KernelDraft, find: Callable[[KernelDraft], Iterator[_Update]]) -> KernelDraft | None:
    start = draft
    while moved := next(filter(None, (_hoist(draft, each, list(find(draft))) for each in find(draft))), None):
        draft = moved
    return None if draft is start else draft


def _hoist(draft: KernelDraft, update: _Update, updates: list[_Update]) -> KernelDraft | None:
    """Moves the update, and its like, below the outermost loop in which its place stays the same."""
    body, types = draft.body, draft.types
    if lifted := _with_place_above(draft, update):
        again = (each for each in _atomics(lifted) if text_of(each.node) == text_of(update.node))
        if merged := next(filter(None, (_hoist(lifted, each, list(_atomics(lifted))) for each in again)), None):
            return merged
    loops = (each for each in ancestors(update.node) if each.type in LOOPS)
    loop = next((each for each in reversed(list(loops)) if _may_wait(draft, update, updates, each)), None)
    identity = _identity(update.operation, update.kind, types.built_in(update.kind))
    if loop is None or identity is None:
        return None
    pointer = root_name(body, update.place)
    total = draft.local_name(f"{pointer}_{'sum' if '+' in _STEPS[update.operation] else update.operation[6:].lower()}")
    edits = []
    for each in _alike(update, updates, loop):
        value = body.of(each.value)
        is_real = types.precision_of(update.kind) >= Precision.FLOAT
        is_wider = is_real or types.precision(each.value) is Precision.INTEGER
        is_typed = types.of(each.value) == update.kind
        if not is_typed and (not is_wider or update.operation in _EXTREMES):
            value = f"({update.kind}){wrapped(value)}"
        edits.append(replacing(each.node, _STEPS[update.operation].format(total=total, value=value)))
    place, margin = body.of(update.place), body.margin(loop)
    last = f"{place} {update.operation} {total}" if "=" in update.operation else f"{update.operation}({place}, {total})"
    # The test also keeps a loop that never ran from touching the place.
    return draft.edited(
        body.above(loop, f"{update.kind} {total} = {identity};"),
        *edits,
        (loop.end_byte, loop.end_byte, f"\n{margin}if ({total} != {identity}) {last};"),
    )


def _with_place_above(draft: KernelDraft, update: _Update) -> KernelDraft | None:
    """Moves an index of the place, which the nearest loop only computes again in each turn, above that loop."""
    body = draft.body
    loop = next((each for each in ancestors(update.node) if each.type in LOOPS), None)
    if loop is None or not loop.parent or loop.parent.type != "compound_statement":
        return None
    declared = [root_name(body, each) for each in body.find("init_declarator", "parameter_declaration")]
    changed = {root_name(body, target_of(each)) for each in body.find(*WRITES)}
    for statement in statements_of(loop.children[-1]):
        index = re.fullmatch(r"[\w: ]+ (\w+) = ([\w\s.+*()-]+);", body.of(statement))
        if not index or not mentions(text_of(update.place), index[1]) or not is_pure(statement):
            continue
        is_fixed = declared.count(index[1]) == 1 and index[1] not in changed and body.types[index[1]] in INTEGERS
        if is_fixed and not names_in(index[2]) & (varying_in(body, loop) | changed):
            return draft.edited(body.above(loop, index[0]), body.removing(statement))
    return None


def _identity(operation: str, kind: str, built_in: str) -> str | None:
    if operation in _EXTREMES:
        return _EXTREMES[operation].get(built_in)
    return f"~({kind})0" if operation == "atomicAnd" else "0"


def _is_inside(node: Node, loop: Node) -> bool:
    return loop.start_byte <= node.start_byte < loop.end_byte


def _alike(update: _Update, updates: list[_Update], loop: Node) -> list[_Update]:
    wanted = update.operation, text_of(update.place)
    return [each for each in updates if (each.operation, text_of(each.place)) == wanted and _is_inside(each.node, loop)]


def _may_wait(draft: KernelDraft, update: _Update, updates: list[_Update], loop: Node) -> bool:
    """Whether nothing in the loop moves the place, looks at it, or lets another thread count on it."""
    body, place, text = draft.body, update.place, text_of(loop)
    if not loop.parent or loop.parent.type != "compound_statement" or takes_references(draft.helpers, text):
        return False
    stored = {root_name(body, each) for each in stores_in(body, loop)} - {root_name(body, place)}
    if not is_pure(place) or names_in(text_of(place)) & (varying_in(body, loop) | stored):
        return False
    if any(descendants(loop, "return_statement", "goto_statement")) or COOPERATION.search(text + draft.helpers):
        return False
    pointer, seen = root_name(body, place), text
    for each in _alike(update, updates, loop):
        seen = seen.replace(text_of(each.place), "", 1)
    if own := re.fullmatch(rf"&?{pointer}\[(\d+)\]", text_of(place)):
        seen = re.sub(rf"\b{pointer}\[(?!{own[1]}\])\d+\]", "", seen)
    for call in (each for each in _statements(draft, "call_expression") if _is_inside(each, loop)):
        if re.fullmatch(r"atomic(Add|Sub|Or|Xor|And|Max|Min|Inc|Dec)", name := field_of(call, "function")):
            text = text.replace(name, "", 1)
    return not mentions(seen, pointer) and not has_side_effects(text, draft.helpers)
