"""Wide accesses: each thread moves several neighbouring items of an array with one load or store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tree_sitter import Node

from kopt_daemon.search.tuner.body import (
    COOPERATION,
    KernelBody,
    bare,
    children,
    condition_of,
    is_thread_index,
    mentions,
    replacing,
    summands,
    thread_index,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    WRITES,
    carried_variables,
    declared_in,
    dependents,
    is_memory,
    names_in,
    only_declare,
    reads_position,
    takes_references,
    target_of,
    without_unused,
)
from kopt_daemon.search.tuner.statement_rules import nest_guards, operands
from kopt_daemon.search.tuner.streams import Stream, find_streams, packed_work, with_pack, work_text
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.source.text.lines import Replacement, apply_replacements
from kopt_daemon.source.text.syntax import descendants

_ALONG_X = re.compile(r"\b(threadIdx|blockIdx|blockDim|gridDim)\.x\b")
_JUMPS = re.compile(r"\b(return|break|continue|goto|asm)\b|(?m:^\s*#\s*(if|el|endif|define))")


@dataclass(frozen=True)
class Elementwise:
    index: str
    index_type: str
    bound: str
    statement: Node
    """The guard or the grid-stride loop."""
    work: Node
    declaration: Node | None
    """The index's own, above a guard."""


def _find_elementwise(body: KernelBody, threads: str | None) -> Elementwise | None:
    found = _guarded(body, threads) or next(filter(None, (_strided(body, node) for node in body.statements)), None)
    if found is None:
        return None
    work, index = body.of(found.work), found.index
    reassigned = re.search(rf"(?<![\w.]){index}\s*([-+*/%&|^]?=(?!=)|<<=|>>=|\+\+|--)|(\+\+|--)\s*{index}\b", work)
    own = (name for name, value in _declared(body).items() if _ALONG_X.search(value) and name != index)
    by_thread = any(_ALONG_X.search(text) for text in (work, found.bound)) or any(
        mentions(f"{work} {found.bound}", name) for name in own
    )
    irregular = reassigned or by_thread or mentions(found.bound, index) or _JUMPS.search(work)
    return None if irregular or COOPERATION.search(work) else found


def _guarded(body: KernelBody, threads: str | None) -> Elementwise | None:
    own = thread_index(body, "x", threads)
    guard = body.statements[-1] if body.statements else None
    if own is None or guard is None or guard.type != "if_statement" or guard.child_by_field_name("alternative"):
        return None
    declaration, declarator = own
    index, work = body.field(declarator, "declarator"), guard.child_by_field_name("consequence")
    bound = _bound(body, guard.child_by_field_name("condition"), index)
    above = [body.of(node) for node in body.statements[:-1] if node != declaration]
    # A thread now stands for several, so nothing else may happen once for each.
    plain = all(node.type == "declaration" or node in body.guards for node in body.statements[:-1])
    alone = len(declaration.children_by_field_name("declarator")) == 1 and not mentions(" ".join(above), index)
    if not (bound and work and plain and alone):
        return None
    return Elementwise(index, _type(body, declaration), bound, guard, work, declaration)


def _strided(body: KernelBody, loop: Node) -> Elementwise | None:
    start, work = loop.child_by_field_name("initializer"), loop.child_by_field_name("body")
    if loop.type != "for_statement" or start is None or work is None:
        return None
    declarators, declared = start.children_by_field_name("declarator"), _declared(body)
    if len(declarators) != 1:
        return None
    index, first = (body.field(declarators[0], part) for part in ("declarator", "value"))
    step = re.fullmatch(rf"{re.escape(index)} \+= (.+)", body.field(loop, "update"), re.DOTALL)
    bound = _bound(body, loop.child_by_field_name("condition"), index)
    if not (step and bound and is_thread_index(declared.get(first, first), "x")):
        return None
    whole_grid = summands(declared.get(step[1], step[1])) == ["blockDim.x*gridDim.x"]
    return Elementwise(index, _type(body, start), bound, loop, work, None) if whole_grid else None


def _declared(body: KernelBody) -> dict[str, str]:
    return {body.field(each, "declarator"): body.field(each, "value") for each in body.declarators}


def _type(body: KernelBody, declaration: Node) -> str:
    written = body.field(declaration, "type")
    return "unsigned" if written == "auto" else written


def _bound(body: KernelBody, condition: Node | None, index: str) -> str | None:
    """`n`, from `index < n`, or from `!(index >= n)` where `n` is not known to be an integer."""
    text, test = bare(body.of(condition)), condition
    while test and test.type != "binary_expression":
        test = next(iter(children(test)), None)
    bound = body.field(test, "right") if test else ""
    return bound if text in (f"{index} < {bound}", f"!({index} >= {bound})") else None


def vectorize(draft: KernelDraft, value: str) -> KernelDraft | None:
    """`value` is the bytes that a thread takes from the array with the largest items."""
    assert draft.layout
    layout, axis = draft.layout, draft.layout.axes[0]
    draft = replace(draft, kernel=_with_one_guard(draft.body, axis.threads_name))
    body = draft.body
    found = _find_elementwise(body, axis.threads_name)
    if found is None or not _items_are_independent(draft, found):
        return None
    streams = find_streams(draft, found.work, found.index)
    count = int(value) // max((stream.item_bytes for stream in streams), default=int(value))
    shrinks = bool(axis.extent) and axis.tile == axis.threads > 1 and found.statement == body.statements[-1]
    if count < 2 or (found.declaration and not shrinks):
        return None
    draft, lanes, pack = with_pack(draft, count)
    edits: list[Replacement] = [replacing(found.statement, _tiles(draft, found, streams, lanes, pack))]
    draft = draft.edited(*edits, *([body.removing(found.declaration)] if found.declaration else []))
    layout = layout.with_axis(0, replace(axis, repeats=(lanes, count))) if shrinks else layout
    # A grid-stride loop's start and stride may have had names of their own.
    return replace(draft, kernel=without_unused(draft.kernel, holding="blockDim.x"), layout=layout)


def _items_are_independent(draft: KernelDraft, found: Elementwise) -> bool:
    """Whether it does not matter which thread takes an item, or which items that thread took before."""
    body = draft.body
    if reads_position(draft.helpers) or takes_references(draft.helpers, body.of(found.work)):
        return False
    others = [node for node in body.statements if node not in (found.statement, found.declaration)]
    outside, work = "\n".join(map(body.of, others)), body.of(found.work)
    carried = carried_variables(body, [found.work])
    if found.declaration:
        return not carried and only_declare(body, others)
    # A grid-stride loop may reduce into a variable, as long as no result is kept for each thread or block.
    reduces = r"(?<![\w.]){0}\s*(\+=|\+\+|=\s*f?(max|min)f?\s*\(\s*{0}\b)"
    only_reduced = not any(mentions(re.sub(reduces.format(name), "", work), name) for name in carried)
    stores = [
        body.of(target_of(each))
        for node in others
        for each in descendants(node, *WRITES)
        if is_memory(body, target_of(each))
    ]
    keeps_parts = any(names_in(each) & dependents(body, ["blockIdx.x"]) for each in stores)
    return not carried or (only_reduced and not keeps_parts and "atomic" in outside)


def _tiles(draft: KernelDraft, found: Elementwise, streams: Sequence[Stream], lanes: str, pack: str) -> str:
    return draft.body.render(
        "vectorize",
        **{name: draft.local_name(name) for name in ("aligned", "tile", "start")},
        **packed_work(draft, found.work, found.index, streams, lanes, pack),
        index_type=found.index_type,
        is_guarded=found.declaration is not None,
        bound=wrapped(found.bound),
        narrow=work_text(draft.body, found.work),
    )


def _with_one_guard(body: KernelBody, threads: str | None) -> str:
    """The kernel with all that depends on the index along x inside one `if`, and the other axes' bounds above it."""
    own, guard = thread_index(body, "x", threads), next(iter(body.guards), None)
    if own is None or guard is None or (test := condition_of(guard)) is None:
        return nest_guards(body)
    index = body.field(own[1], "declarator")
    derived = dependents(body, [index])
    above = (each for each in body.statements if each.start_byte < guard.start_byte and each != own[0])
    moved = [each for each in above if each.type == "declaration" and names_in(body.of(each)) & derived]
    tests = [body.of(each) for each in operands(body, test, "||")]
    others = [each for each in tests if not names_in(each) & derived]
    lines = [f"if ({' || '.join(each for each in tests if each not in others)}) return;", *map(body.of, moved)]
    if len(others) == len(tests) or not declared_in(body, moved).isdisjoint(names_in(body.of(test))):
        return nest_guards(body)
    edits = [*map(body.removing, moved), replacing(guard, f"\n{body.indent}".join(lines))]
    nested = KernelBody(nest_guards(KernelBody(apply_replacements(body.text, edits), body.helpers)), body.helpers)
    if not others or not nested.statements:
        return nested.text
    at = nested.statements[-1].start_byte
    return f"{nested.text[:at]}if ({' || '.join(others)}) return;\n{body.indent}{nested.text[at:]}"
