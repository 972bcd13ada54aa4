"""Rewrites the loops of a kernel into the forms that recognizers read. Unlike the normal form, these reorder sums and
need another launch, so only a recipe may use the result."""

import re
from dataclasses import replace

from kopt_daemon.search.recipes.indexing import Indexing, loops_around
from kopt_daemon.search.recipes.polynomial import IndexPolynomial
from kopt_daemon.search.recipes.reading import block, excerpt, without_unused_variables
from kopt_daemon.search.tuner.body import COOPERATION, INTEGERS, ancestors, children, mentions, replacing, statements_of
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import carried_variables, declared_in, names_in
from kopt_daemon.source.text.syntax import descendants

_THREAD, _BLOCK, _THREADS, _BLOCKS = map(IndexPolynomial.of, ("threadIdx.x", "blockIdx.x", "blockDim.x", "gridDim.x"))


def with_plain_loops(draft: KernelDraft) -> KernelDraft:
    return _with_sums_in_registers(_without_grid_stride(_with_an_atomic_for_each_term(draft)))


def _with_sums_in_registers(draft: KernelDraft) -> KernelDraft:
    """`for (...) y[i] += term;` sums in a variable, which is added to `y[i]` after the loop."""
    body, indexing = draft.body, Indexing(draft.body)
    for loop in body.loops:
        for access in (each for each in indexing.accesses(loop) if each.is_store):
            write, element, kind = access.node.parent or loop, body.of(access.node), body.type_of(access.node)
            statements = (each for each in ancestors(write) if each.start_byte > loop.start_byte)
            changing = declared_in(body, [loop]) | carried_variables(body, [loop])
            if (
                body.field(write, "operator") == "+="
                and kind in ("float", "double", *INTEGERS)
                and all(each.type in ("expression_statement", "compound_statement") for each in statements)
                and sum(each.buffer == access.buffer for each in indexing.accesses(loop)) == 1
                and not names_in(element) & changing
                and not any(descendants(loop, "return_statement", "continue_statement", "break_statement"))
            ):
                total, below = draft.local_name("sum"), f"\n{body.indent}"
                before = loop.start_byte, loop.start_byte, f"{kind} {total} = 0;{below}"
                after = loop.end_byte, loop.end_byte, f"{below}{element} += {total};"
                return _with_sums_in_registers(draft.edited(before, replacing(access.node, total), after))
    return draft


def _with_an_atomic_for_each_term(draft: KernelDraft) -> KernelDraft:
    """`sum = 0; for (...) sum += term; atomicAdd(total, sum);` adds each term to `total`."""
    body = draft.body
    added = re.fullmatch(r"atomicAdd\((\w+), (\w+)\);", body.of(body.statements[-1])) if body.statements else None
    if not added or body.statements[-2:-1] != body.loops or len(body.loops) != 1:
        return draft
    (total, name), last = added.groups(), statements_of(children(body.loops[0])[-1])[-1:]
    start = re.compile(rf"[\w: ]+ {name} = 0[.0fF]*;")
    zeroed = [each for each in body.statements if start.fullmatch(body.of(each))]
    term = re.fullmatch(rf"(?s){name} \+= (.*);", body.of(last[0])) if last else None
    if not (zeroed and term) or mentions(body.text, name) != 3 or body.types.get(total) != f"{body.types[name]}*":
        return draft
    each_term = replacing(last[0], f"atomicAdd({total}, {term[1]});")
    edited = draft.edited(body.removing(zeroed[0]), each_term, replacing(body.statements[-1], ""))
    return edited if _without_grid_stride(edited) != edited else draft


def _without_grid_stride(draft: KernelDraft) -> KernelDraft:
    """A thread for each iteration. A recipe covers them all with a launch of its own."""
    body = draft.body
    if body.statements[-1:] != body.loops or not body.loops or COOPERATION.search(body.text):
        return draft
    *before, loop = body.statements
    counted, kind, inside = Indexing(body).loop(loop), body.field(children(loop)[0], "type"), children(loop)[-1]
    jumps = body.find("break_statement", "continue_statement")
    test = loop.child_by_field_name("condition")
    if (
        not (counted and kind and test)
        or (counted.first, counted.step) != (_BLOCK * _THREADS + _THREAD, _BLOCKS * _THREADS)
        or body.field(test, "operator") != "<"
        or any(each.type != "declaration" for each in before)
        or any(next(loops_around(each), None) == loop for each in jumps)
        or carried_variables(body, [inside])
        or body.find("return_statement")
    ):
        return draft
    lines = [
        *(excerpt(body, each, ()) for each in before),
        f"{kind} {counted.counter} = blockIdx.x * blockDim.x + threadIdx.x;",
        f"if ({counted.counter} >= {body.field(test, 'right')}) return;",
        *(excerpt(body, each, ()) for each in statements_of(inside)),
    ]
    kernel = body.text[: body.block.start_byte] + block(without_unused_variables("\n".join(lines)), 0)
    return replace(draft, kernel=kernel)
