"""Finishes a reduction through shared memory in one warp, whose steps need no barrier for the whole block."""

import re

from tree_sitter import Node

from kopt_daemon.search.tuner.body import COOPERATION, KernelBody, children, condition_of, mentions, statements_of
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import carried_variables, names_in
from kopt_daemon.source.text.lines import Replacement

_HALVING = re.compile(r"(\w+)(?:>>=1|/=2|=\1/2|=\1>>1)")
_BARRIER = "__syncthreads();"


def finish_in_one_warp(draft: KernelDraft, _choice: str) -> KernelDraft | None:
    """In `for (s = ...; s > 0; s /= 2) { if (tid < s) ...; __syncthreads(); }`, most steps leave most warps idle."""
    if re.search(r"threadIdx\.[yz]", draft.kernel + draft.helpers):
        return None
    edits = [each for loop in draft.body.find("for_statement") for each in _finished(draft.body, loop)]
    return draft.edited(*edits) if edits else None


def _packed(body: KernelBody, node: Node | None) -> str:
    return "".join(body.of(node).split())


def _finished(body: KernelBody, loop: Node) -> list[Replacement]:
    halving = _HALVING.fullmatch(_packed(body, loop.child_by_field_name("update")))
    statements = statements_of(loop.children[-1])
    barriers = [each for each in statements if _packed(body, each) == _BARRIER]
    if not halving or len(statements) != 2 or len(barriers) != 1 or loop.parent is None:
        return []
    stride, step = halving[1], next(each for each in statements if each not in barriers)
    condition = _packed(body, loop.child_by_field_name("condition"))
    if condition not in (f"{stride}>0", f"{stride}>=1", f"{stride}!=0", stride) or step.type != "if_statement":
        return []
    test = re.fullmatch(rf"([\w.]+)<{stride}(&&[^|?]*)?", _packed(body, condition_of(step)))
    if not test or not _is_thread(body, test[1]) or step.child_by_field_name("alternative"):
        return []
    work = body.of(children(step)[-1])
    is_local = body.field(loop, "initializer").count("=") == 1 and body.field(loop, "initializer").split()[1:2] != ["="]
    is_read_later = not is_local and mentions(body.text[loop.end_byte :], stride)
    if COOPERATION.search(work) or re.search(r"\b(return|break|continue|goto)\b", work) or is_read_later:
        return []
    if loop.parent.type != "compound_statement" or {stride, test[1]} & carried_variables(body, [step]):
        return []
    line = f"{body.line_end}{body.margin(barriers[0])}"
    rest = f"else if ({test[1]} < 32) __syncwarp();{line}else break;"
    if barriers[0] == statements[1]:
        # The next step reads only what the threads below this stride wrote.
        text = f"if ({stride} > 32) {_BARRIER}{line}{rest}"
        return [(*barriers[0].byte_range, text), (loop.end_byte, loop.end_byte, _after(body, loop))]
    start = body.field(loop, "initializer").partition("=")[2].strip(" ;")
    if not start or names_in(start) & carried_variables(body, [loop]):
        return []
    # The first step reads what any thread wrote; a later one, what the threads below twice its stride did.
    text = f"if ({stride} >= 16 || {stride} == ({start})) {_BARRIER}{line}{rest}"
    return [(*barriers[0].byte_range, text), (loop.end_byte, loop.end_byte, _after(body, loop))]


def _after(body: KernelBody, loop: Node) -> str:
    return f"{body.line_end}{body.margin(loop)}{_BARRIER}"


def _is_thread(body: KernelBody, name: str) -> bool:
    values = [body.field(each, "value") for each in body.find("init_declarator") if body.of(each.children[0]) == name]
    is_changed = re.findall(rf"(?<![\w.]){re.escape(name)}\s*(?:[-+*/]?=(?!=)|\+\+|--)", body.text)[1:]
    return name == "threadIdx.x" or (values == ["threadIdx.x"] and not is_changed)
