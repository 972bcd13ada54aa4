"""The arrays of which neighbouring items use neighbouring elements, so that one wide access can serve several."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tree_sitter import Node

from kopt_daemon.search.tuner.aliasing import is_restricted
from kopt_daemon.search.tuner.body import INTEGERS, LOOPS, KernelBody, ancestors, children, mentions, replacing
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    WRITES,
    is_pure,
    names_in,
    root_name,
    target_of,
    varying_in,
    without_unused,
)
from kopt_daemon.search.tuner.number_types import unwrapped
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants

_WIDEST_INSTRUCTION = 16
_STRAIGHT = (
    *("compound_statement", "expression_statement", "declaration", "init_declarator", "condition_clause"),
    *("assignment_expression", "update_expression", "unary_expression", "cast_expression", "parenthesized_expression"),
    *("call_expression", "argument_list", "initializer_list", "field_expression", "pointer_expression"),
    *("subscript_expression", "subscript_argument_list", "else_clause"),
)
"""Nodes that always evaluate each of their parts."""


@dataclass(frozen=True)
class Stream:
    """A pointer that the work uses only as `name[base + index]`, and on every path: no access is invented for it."""

    name: str
    start: str
    """`name + base`."""
    type: str
    item_bytes: int
    uses: tuple[Node, ...]
    writes: tuple[Node, ...]
    loaded: bool


def origins(draft: KernelDraft) -> dict[str, str]:
    """The parameter that each pointer points into: itself, or the one that a local pointer is set from."""
    body, found = draft.body, {name: name for name in draft.item_bytes}
    for each in body.find("init_declarator"):
        sources = (found[name] for name in re.findall(r"\w+", body.field(each, "value")) if name in found)
        is_pointer = re.match("[*&]", body.field(each, "declarator")) or draft.types.of(each.children[-1])[-1:] == "*"
        if is_pointer and (source := next(sources, None)):
            found[root_name(body, each)] = source
    return found


def find_streams(draft: KernelDraft, work: Node, index: str) -> list[Stream]:
    body, parameters = draft.body, origins(draft)
    used = [name for name in parameters if mentions(body.of(work), name)]
    streams: list[Stream] = []
    for name in used:
        size, parameter = draft.item_bytes[parameters[name]], parameters[name]
        # Another name for the array would miss what is still in a pack.
        is_alone = [parameters[each] for each in used].count(parameter) == 1
        is_plain = body.types.get(name) == body.types.get(parameter) and name not in _variables(body, work)[1]
        if is_alone and is_plain and size < _WIDEST_INSTRUCTION and size.bit_count() == 1:
            streams += filter(None, [_find_stream(draft, work, index, name, parameter)])
    return streams


def _find_stream(draft: KernelDraft, work: Node, index: str, name: str, parameter: str) -> Stream | None:
    body = draft.body
    written = body.pointee(parameter)
    uses = tuple(each for each in descendants(work, "subscript_expression") if body.field(each, "argument") == name)
    if not written or "volatile" in written or len(uses) != mentions(body.of(work), name):
        return None
    bases = {_base(body, work, index, children(children(each)[-1])[0]) for each in uses}
    wholes = [_with_fields(use) for use in uses]
    if len(bases) != 1 or (base := bases.pop()) is None:
        return None
    if any(_is_referred_to(body, whole) for whole in wholes) or not _always(body, work, set(uses)):
        return None
    writes = tuple(whole.parent for whole in wholes if whole.parent and _is_target(whole))
    replaced = all(_is_target(use) and use.parent and body.field(use.parent, "operator") == "=" for use in uses)
    kind = " ".join(word for word in written.split() if word != "const")
    return Stream(name, " + ".join((name, *base)), kind, draft.item_bytes[parameter], uses, writes, not replaced)


@lru_cache(maxsize=8)
def _variables(body: KernelBody, work: Node) -> tuple[dict[str, Node], set[str]]:
    """The value of each integer that the work sets just once, and all variables that may differ between items."""
    changed = {root_name(body, target_of(each)) for each in descendants(work, *WRITES)}
    declarators = list(descendants(work, "init_declarator"))
    names = [body.field(each, "declarator") for each in declarators]
    once = {name for name, count in Counter(names).items() if count == 1 and body.types.get(name) in INTEGERS} - changed
    values = {name: each.children[-1] for name, each in zip(names, declarators, strict=True) if name in once}
    return values, varying_in(body, work)


def _base(body: KernelBody, work: Node, index: str, subscript: Node) -> tuple[str, ...] | None:
    """The other terms of a sum with the index, if all items have the same."""
    values, varying = _variables(body, work)

    def terms(node: Node) -> list[Node]:
        name = body.of(inner := unwrapped(node))
        if inner.type == "cast_expression" and body.type_of(inner) in INTEGERS and mentions(name, index):
            return terms(children(inner)[-1])
        if name in values:
            return terms(values[name])
        is_sum = inner.type == "binary_expression" and body.field(inner, "operator") == "+"
        return [each for part in children(inner) for each in terms(part)] if is_sum else [node]

    found = terms(subscript)
    others = [each for each in found if body.of(each) != index]
    if len(others) != len(found) - 1 or any(not is_pure(each) or "[" in body.of(each) for each in others):
        return None
    texts = [body.of(each) for each in others]
    names = names_in(" ".join(texts))
    is_fixed = index not in names and not names & varying and not any(re.search(r"[<>&|^?]", each) for each in texts)
    return tuple(texts) if is_fixed else None


def _with_fields(use: Node) -> Node:
    return _with_fields(use.parent) if use.parent and use.parent.type == "field_expression" else use


def _is_target(node: Node) -> bool:
    parent = node.parent
    if parent and parent.type == "assignment_expression":
        return parent.child_by_field_name("left") == node
    return parent is not None and parent.type == "update_expression"


def _is_referred_to(body: KernelBody, node: Node) -> bool:
    parent = next(each for each in ancestors(node) if each.type != "parenthesized_expression")
    if parent.type == "init_declarator":
        return body.field(parent, "declarator").startswith("&")
    return parent.type == "pointer_expression"


def _always(body: KernelBody, node: Node | None, uses: set[Node]) -> bool:
    """Whether evaluating the node reaches one of the uses, whichever way its branches go."""
    if node is None or node in uses:
        return node is not None
    if node.type in ("if_statement", "conditional_expression"):
        test, *ways = (node.child_by_field_name(part) for part in ("condition", "consequence", "alternative"))
        return _always(body, test, uses) or all(_always(body, way, uses) for way in ways)
    if node.type == "binary_expression":
        parts = children(node)[:1] if body.field(node, "operator") in ("&&", "||", "and", "or") else children(node)
    else:
        parts = children(node) if node.type in _STRAIGHT else []
    return any(_always(body, part, uses) for part in parts)


def with_pack(draft: KernelDraft, count: int) -> tuple[KernelDraft, str, str]:
    """With the names of the number of items in a pack, and of its type."""
    draft, lanes = draft.with_constant("kLanes", count)
    values = {"type": draft.generic, "lanes": lanes}
    packed, pack = draft.with_declaration("Pack", lambda name: draft.body.render("pack", name=name, **values))
    return packed, lanes, pack


def packed_work(
    draft: KernelDraft, work: Node, index: str, streams: Sequence[Stream], lanes: str, pack: str
) -> dict[str, object]:
    """What the `packs` template needs, and the `tests` that allow it."""
    names = {name: draft.local_name(name) for name in ("first", "lane")}
    packs = {stream.name: draft.local_name(f"{stream.name}_pack") for stream in streams}
    in_packs = [replacing(use, f"{packs[each.name]}.item[{names['lane']}]") for each in streams for use in each.uses]
    wide = without_unused(work_text(draft.body, work, in_packs) + "\n", holding=index).rstrip()
    starts = [(each.start if each.start == each.name else f"({each.start})", each.type) for each in streams]
    tests = [f"(size_t){start} % sizeof({pack}<{kind}>) == 0" for start, kind in starts]
    return names | {
        "tests": [*tests, *_kept_apart(draft, work, index, streams)],
        "streams": streams,
        "packs": packs,
        "pack": pack,
        "lanes": lanes,
        "wide": wide,
        "index": index,
        "needs_index": mentions(wide, index),
    }


def work_text(body: KernelBody, work: Node, edits: Sequence[Replacement] = ()) -> str:
    if work.type != "compound_statement":
        return body.excerpt(work.start_byte, work.end_byte, edits)
    return body.excerpt(work.start_byte + 1, work.end_byte - 1, edits).replace("\n" + body.indent, "\n")


def _kept_apart(draft: KernelDraft, work: Node, index: str, streams: Sequence[Stream]) -> Iterator[str]:
    """A caller may pass one buffer twice. What follows a store must then see it, which a loaded pack would not."""
    body, wide, parameters = draft.body, {each.name for each in streams}, origins(draft)
    # An array that stays narrow can meet a pack only at the item's own index.
    accesses = [
        each
        for each in descendants(work, "subscript_expression")
        if _base(body, work, index, children(children(each)[-1])[0]) is not None
    ]
    uses = {name: [each for each in accesses if body.field(each, "argument") == name] for name in parameters}
    writes = list(descendants(work, *WRITES))
    shared = [name for name, parameter in parameters.items() if uses[name] and not is_restricted(draft, parameter)]
    in_loop = any(descendants(work, *LOOPS))

    def follows(stored: str, other: str) -> bool:
        own = (each for each in writes if root_name(body, target_of(each)) == stored)
        return any(in_loop or use.start_byte >= write.end_byte for write in own for use in uses[other])

    for one, other in itertools.combinations(shared, 2):
        is_alike = draft.item_bytes[parameters[one]] == draft.item_bytes[parameters[other]]
        if wide & {one, other} and is_alike and (follows(one, other) or follows(other, one)):
            yield f"(size_t){one} != (size_t){other}"
