"""Wide accesses in the loops by which a block or a warp walks along its row. The launch stays as it is."""

import re
from typing import NamedTuple

from tree_sitter import Node

from kopt_daemon.search.tuner.aliasing import is_unaliased
from kopt_daemon.search.tuner.body import COOPERATION, LOOPS, KernelBody, ancestors, mentions, replacing
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    carried_variables,
    has_side_effects,
    names_in,
    root_name,
    stores_in,
    takes_references,
)
from kopt_daemon.search.tuner.reductions import find_reductions
from kopt_daemon.search.tuner.streams import Stream, find_streams, origins, packed_work, with_pack
from kopt_daemon.source.text.brackets import replace_names, wrapped
from kopt_daemon.source.text.lines import Replacement

_HEADER = re.compile(r"([\w: ]+) (\w+) = ([\w.]+); \2 < ([^&|?;]+); \2 \+= ([\w.]+)")
_IRREGULAR = re.compile(r"\b(return|break|continue|goto)\b|#\s*(if|el|endif|define)")


class _Row(NamedTuple):
    loop: Node
    kind: str
    counter: str
    start: str
    bound: str
    step: str
    streams: list[Stream]


def vectorize_rows(draft: KernelDraft, value: str) -> KernelDraft | None:
    """`value` is the bytes that a thread takes from the array with the largest items."""
    body = draft.body
    rows = [row for loop in body.loops if (row := _row(draft, loop))]
    count = int(value) // max((each.item_bytes for row in rows for each in row.streams), default=int(value))
    if count < 2:
        return None
    packed, lanes, pack = with_pack(draft, count)
    edits: list[Replacement] = []
    for number, (loop, kind, counter, start, bound, step, streams) in enumerate(rows, 1):
        names = {each: draft.local_name(each + f"_{number}" * (len(rows) > 1)) for each in ("aligned", "packed")}
        values = packed_work(draft, loop.children[-1], counter, streams, lanes, pack)
        values |= {"index_type": kind, "start": start, "step": step, "bound": wrapped(bound)}
        edits.append(body.above(loop, body.render("vectorize_row", **names, **values)))
        edits.append(replacing(loop.children[2], f"{kind} {counter} = {names['packed']} + {start};"))
    return packed.edited(*edits)


def _row(draft: KernelDraft, loop: Node) -> _Row | None:
    body, work = draft.body, loop.children[-1]
    parts = [body.field(loop, each).rstrip(";") for each in ("initializer", "condition", "update")]
    if not (header := _HEADER.fullmatch("; ".join(parts))):
        return None
    kind, counter, start, bound, step = header.groups()
    if (own := _own_names(draft, start, step)) is None or names_in(f"{bound} {body.of(work)}") & own - {counter}:
        return None
    if _IRREGULAR.search(text := body.of(work)) or COOPERATION.search(text) or has_side_effects(text, draft.helpers):
        return None
    if takes_references(draft.helpers, text) or mentions(bound, counter):
        return None
    reductions = find_reductions(draft, loop, counter)
    if reductions is None or any(each.position or mentions(bound, each.name) for each in reductions):
        return None
    if not _may_swap_items(draft, loop, own, bool(reductions)):
        return None
    streams = find_streams(draft, work, counter)
    return _Row(loop, kind, counter, start, bound, step, streams) if streams else None


def _own_names(draft: KernelDraft, start: str, step: str) -> set[str] | None:
    """The names that tell a row's threads apart. None unless those threads start at each number below the step."""
    body = draft.body
    values = {body.field(each, "declarator"): body.field(each, "value") for each in body.declarators}
    values = {name: value for name, value in values.items() if value}
    values |= dict(re.findall(r"(?m)(\w+)\s+(?:=\s*)?(\d+)\s*(?:;|$)", draft.helpers)) | {"warpSize": "32"}
    if {start, step} & carried_variables(body, [each for each in body.statements if each.type != "declaration"]):
        return None
    start, step = (replace_names(replace_names(each, values), values) for each in (start, step))
    own = _derived(body, {"threadIdx.x"})
    if start == "threadIdx.x":
        return own if step == "blockDim.x" else None
    if start != f"threadIdx.x % {step}" or not step.isdecimal() or not draft.block or draft.block[0] % int(step):
        return None
    rows = {name for name, value in values.items() if f"threadIdx.x / {step}" in replace_names(value, values)}
    lanes = {name for name, value in values.items() if "threadIdx.x %" in value}
    return own - _derived(body, rows) | _derived(body, lanes)


def _derived(body: KernelBody, seeds: set[str]) -> set[str]:
    """As `dependents`, but not through loops: what they reduce is the same for the whole row."""
    writes = (each for each in body.find("init_declarator", "assignment_expression") if not _is_in_loop(each))
    flows = [(each.children[0], names_in(body.of(each.children[-1]))) for each in writes]
    found = set(seeds)
    while more := {root_name(body, to) for to, names in flows if names & found and "[" not in body.of(to)} - found:
        found |= more
    return found


def _is_in_loop(node: Node) -> bool:
    return any(each.type in LOOPS for each in ancestors(node))


def _may_swap_items(draft: KernelDraft, loop: Node, own: set[str], reduces: bool) -> bool:
    """Whether all of the row's threads come to the loop, and no other code cares which of them took an item."""
    body, parameters = draft.body, origins(draft)

    def arrays(node: Node, only_stored: bool = False) -> set[str]:
        names = {root_name(body, each) for each in stores_in(body, node)} if only_stored else names_in(body.of(node))
        return {parameters.get(name, name) for name in names}

    for exit in (each for each in body.find("return_statement") if each.start_byte < loop.start_byte):
        tests = (body.field(each, "condition") for each in ancestors(exit))
        if names_in(" ".join(tests)) & own:
            return False
    for other in body.statements:
        if other == loop or "[" not in body.of(other) or (other.type == "declaration" and "&" in body.of(other)):
            continue
        low, high = sorted((loop, other), key=lambda each: each.start_byte)
        between = [body.of(each) for each in body.statements if low.end_byte <= each.start_byte < high.start_byte]
        if "__syncthreads();" in between or body.of(other).startswith(("__shared__", "extern")):
            continue
        stored, accessed = arrays(low, True) | arrays(high, True), arrays(low) & arrays(high)
        # With one buffer for two pointers, only a reduction in between keeps the loops' accesses in order.
        is_ordered = COOPERATION.search(" ".join(between) + draft.helpers * bool(between))
        may_alias = other in body.loops and any(not is_unaliased(draft, each) for each in stored & parameters.keys())
        if stored & accessed or (may_alias and not is_ordered):
            return False
    return not reduces or not _keeps_parts(body, parameters, loop, own)


def _keeps_parts(body: KernelBody, parameters: dict[str, str], loop: Node, own: set[str]) -> bool:
    """Whether a thread's own part of a sum could be a result."""
    later = (each for each in body.statements if each.start_byte >= loop.end_byte and each not in body.loops)
    stores = (each for node in later for each in stores_in(body, node) if root_name(body, each) in parameters)
    is_combined = re.search(r"\batomic", body.text) or COOPERATION.search(body.text + body.helpers)
    return not is_combined or any(names_in(body.of(each)) & own for each in stores)
