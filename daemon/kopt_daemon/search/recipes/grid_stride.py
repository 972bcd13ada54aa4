"""Writes a grid-stride loop as a thread for each iteration. A recipe covers them all with a launch of its own."""

from dataclasses import replace

from kopt_daemon.search.recipes.indexing import Indexing, loops_around
from kopt_daemon.search.recipes.polynomial import IndexPolynomial
from kopt_daemon.search.recipes.reading import block, excerpt, without_unused_variables
from kopt_daemon.search.tuner.body import COOPERATION, children, statements_of
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import carried_variables

_THREAD, _BLOCK, _THREADS, _BLOCKS = map(IndexPolynomial.of, ("threadIdx.x", "blockIdx.x", "blockDim.x", "gridDim.x"))


def without_grid_stride(draft: KernelDraft) -> KernelDraft:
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
