"""Has each thread work on a tile of outputs in one loop, so that what they share is loaded or computed once."""

import re
from dataclasses import dataclass, replace

from tree_sitter import Node

from kopt_daemon.search.tuner.body import COOPERATION, KernelBody, mentions, replacing, statements_of, thread_index
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    carried_variables,
    declared_in,
    dependents,
    has_side_effects,
    names_in,
    reads_position,
    stores_in,
    takes_references,
)
from kopt_daemon.search.tuner.layout import GridLayout
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.source.text.brackets import replace_names
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants

_ZERO = re.compile(r"0[.0f]*")
_VARIABLE = re.compile(r"([\w:<> ]+?)( ?\*[\w ]*?)? ?\b(\w+)(?: = ([^{]+))?;")


@dataclass(frozen=True)
class _Index:
    """One axis's index variable, which becomes a function of the thread's first index and an item."""

    statement: Node
    declarator: Node
    kind: str
    name: str
    first: str
    item: str
    count: str
    stride: str
    last: str


def can_tile(draft: KernelDraft) -> bool:
    """Whether the kernel has a loop with statements after it, and its threads keep to themselves."""
    body = draft.body
    if draft.layout is None or not body.loops or body.loops[0] == body.statements[-1]:
        return False
    head = body.text[body.block.start_byte : body.loops[0].end_byte]
    has_effects = has_side_effects(head, draft.helpers) or takes_references(draft.helpers, head)
    return not (has_effects or COOPERATION.search(draft.kernel) or reads_position(draft.helpers))


def register_tile(draft: KernelDraft, value: str) -> KernelDraft | None:
    """`value` gives the outputs along x and perhaps along y, such as `4x8`."""
    assert draft.layout
    layout, body, indices = draft.layout, draft.body, []
    for number, size in enumerate(value.split("x")):
        draft, count = draft.with_constant(f"kItems{AXES[number].upper()}", int(size))
        if (index := _index(draft, layout, number, count)) is None:
            return None
        indices.append(index)
        layout = layout.with_axis(number, replace(layout.axes[number], repeats=(count, int(size))))
    edits = _edits(body, body.loops[0], indices[::-1]) if len(indices) == len(_bounds(body)) else None
    return replace(draft.edited(*edits), layout=layout) if edits else None


def _index(draft: KernelDraft, layout: GridLayout, number: int, count: str) -> _Index | None:
    axis, body, name = layout.axes[number], draft.body, AXES[number]
    found = thread_index(body, name, axis.threads_name)
    if found is None or not axis.extent or axis.repeats:
        return None
    variable, kind = body.field(found[1], "declarator"), body.field(found[0], "type")
    if (bound := _bounds(body).get(variable)) is None or kind == "auto":
        return None
    same_kind = re.search(rf"[(,]\s*(?:const\s+)?{re.escape(kind)}\s+{re.escape(bound)}\b", draft.kernel)
    return _Index(
        *found,
        kind=kind,
        name=variable,
        first=draft.local_name(f"first_{variable}"),
        item=draft.local_name(f"i{name}"),
        count=count,
        stride=axis.threads_name or f"({kind})blockDim.{name}",
        last=f"{bound} - 1" if same_kind else f"({kind})({bound} - 1)",
    )


def _bounds(body: KernelBody) -> dict[str, str]:
    """Each index with its bound, if the kernel's one guard is like `row >= rows || col >= cols` and nothing more.
    A thread leaves on its first item's test, and clamps the others, which no other test would allow."""
    tests = body.field(body.guards[0], "condition")[1:-1].split(" || ") if len(body.guards) == 1 else []
    found = [re.fullmatch(r"(\w+) >= ((?:\([\w ]+\))?[\w.]+(?: [-+*] [\w.]+)*)", each) for each in tests]
    bounds = {match[1]: match[2] for match in found if match}
    is_rectangle = not any(mentions(bound, name) for bound in bounds.values() for name in dependents(body, bounds))
    return bounds if len(bounds) == len(tests) and is_rectangle else {}


def _edits(body: KernelBody, loop: Node, indices: list[_Index]) -> list[Replacement] | None:
    """`indices` start with the outermost."""
    position, guard = body.statements.index(loop), body.guards[0]
    before, after = body.statements[:position], body.statements[position + 1 :]
    declarations = [node for node in before if node not in (guard, *(each.statement for each in indices))]
    if guard not in before or any(node.type != "declaration" for node in declarations):
        return None
    # Each item needs its own copy of what depends on its index, and of what it changes.
    names = {each.name for each in indices}
    changed = carried_variables(body, [loop.children[-1], *after])
    varying = dependents(body, names | changed)
    own = [node for node in declarations if declared_in(body, [node]) & varying]
    variables = [match for node in own if (match := _VARIABLE.fullmatch(body.of(node))) and "auto" not in match[1]]
    copies = {match[3] for match in variables}
    inner = _shared_nest(body, loop, names | copies)
    if inner is None or len(variables) < len(own) or not changed <= copies or stores_in(body, loop):
        return None
    if any(descendants(inner, "break_statement")) or len(body.find("return_statement", "goto_statement")) != 1:
        return None
    if not declared_in(body, [loop, *after]).isdisjoint(names | copies):
        return None

    def tiled(work: str, margin: str, clamp: bool = True) -> str:
        item = "".join(f"[{each.item}]" for each in indices)
        work = re.sub(r"(?<![\w.])(?<!->)\w+", lambda name: name[0] + item * (name[0] in copies), work)
        used = [each for each in indices if mentions(work, each.name)]
        text = body.render("register_tile", indices=indices, used=used, work=work, clamp=clamp)
        return re.sub(r"\n(?=.)", "\n" + margin, text)

    edits = []
    sizes = "".join(f"[{each.count}]" for each in indices)
    for node, (kind, pointer, name, value) in zip(own, (match.groups() for match in variables), strict=True):
        kind = f"{kind}*" if pointer else re.sub(r"\bconst ?", "", kind).strip()
        edits.append(replacing(node, f"{kind} {name}{sizes}{' = {}' * bool(_ZERO.fullmatch(value or ''))};"))
    if values := [f"{match[3]} = {match[4]};" for match in variables if match[4] and not _ZERO.fullmatch(match[4])]:
        edits.append(body.above(loop, tiled("\n".join(values), "")))
    for index, axis in zip(indices[::-1], AXES, strict=False):
        renamed = re.sub(rf"^{index.name}\b", index.first, body.of(index.declarator))
        edits.append(
            replacing(index.declarator, renamed.replace(f"blockIdx.{axis}", f"blockIdx.{axis} * {index.count}"))
        )
    margin, statements = body.margin(inner.parent or loop), statements_of(inner)
    step = body.text[statements[0].start_byte : statements[-1].end_byte].replace("\n" + margin + body.indent, "\n")
    opening = len(body.text[: inner.start_byte].rstrip())
    store = body.of(guard).replace("return", "continue") + "\n" + body.excerpt(after[0].start_byte, body.end)
    return [
        *edits,
        replacing(guard, replace_names(body.of(guard), {each.name: each.first for each in indices})),
        (opening, inner.end_byte, f" {{\n{margin}{body.indent}{tiled(step, margin)}\n{margin}}}"),
        (after[0].start_byte, body.end, tiled(store, "", clamp=False)),
    ]


def _shared_nest(body: KernelBody, loop: Node, own: set[str]) -> Node | None:
    """The body of the innermost loop whose turns are the same for all items. `own` is what differs between them."""
    inside = loop.children[-1]
    statements = [each for each in statements_of(inside) if each.type != "preproc_call"]
    if loop.type != "for_statement" or not statements or names_in(body.text[loop.start_byte : inside.start_byte]) & own:
        return None
    if carried_variables(body, [inside]) - own:
        return None
    are_common = all(each.type == "declaration" and not names_in(body.of(each)) & own for each in statements[:-1])
    return (are_common and _shared_nest(body, statements[-1], own)) or inside
