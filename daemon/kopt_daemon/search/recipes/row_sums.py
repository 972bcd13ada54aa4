"""Recognizes one thread's sum along a row: a running one that is stored, or one over a compressed row's entries."""

import re

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.indexing import CountedLoop, iteration
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, Summation, excerpt, spelled, without_unused_variables
from kopt_daemon.search.tuner.body import COOPERATION, children, mentions, replacing, statements_of, type_name
from kopt_daemon.search.tuner.effects import carried_variables, declared_in, root_name
from kopt_daemon.source.text.syntax import descendants

_BRANCHES = ("if_statement", "conditional_expression", "switch_statement")


def _only_sum(reading: KernelReading) -> tuple[str, Summation, CountedLoop] | None:
    """The row's variable, and the sum of the kernel's one loop."""
    body = reading.body
    if len(reading.bounds) != 1 or len(reading.summations) != 1 or COOPERATION.search(body.text):
        return None
    (summation,) = reading.summations
    counted = reading.indexing.loop(summation.loops[0])
    is_alone = summation.loops == body.loops and reading.is_plain
    return (min(reading.bounds), summation, counted) if is_alone and counted and counted.step == ONE else None


def recognize_scan(reading: KernelReading) -> Values | None:
    if (found := _only_sum(reading)) is None or len(reading.accesses) != 2 or reading.output is None:
        return None
    (row, summation, counted), body, target = found, reading.body, reading.output
    (source,) = (each for each in reading.accesses if each != target)
    loop, total, store = summation.loops[0], body.of(summation.target), target.node.parent
    start, step = reading.indexing.definition(summation.target), iteration(loop)
    pointers = [each.pointer(step) for each in (source, target)]
    stored = body.of(store).removeprefix(body.of(target.node)).strip()
    if not (
        store
        and start
        and not counted.first
        and summation.factors == (source.node,)
        and {summation.node.parent, store.parent} <= set(statements_of(children(loop)[-1]))
        and re.fullmatch(rf"= (\(\w+\))?{total}|= (__float2\w+|static_cast<\w+>)\({total}\)", stored)
        and re.fullmatch(r"0[.0fF]*", body.of(children(start)[-1]))
        and mentions(body.text, total) == 3
        and all(each.index.coefficient(step) == ONE for each in (source, target))
        and reading.indexing.is_uniform(counted.end)
        and not reading.indexing.is_local(" ".join(pointers), [row])
        and not any(descendants(loop, *_BRANCHES, "break_statement", "continue_statement"))
    ):
        return None
    return {
        "rows": reading.bounds[row].written(), "n": counted.end.written(), "row": row,
        "index_type": "int" if type_name(body.types[counted.counter]) == "int" else "long long",
        "input": pointers[0], "output": pointers[1], "sum_type": reading.sum_type(summation),
        "exclusive": str(store.start_byte < summation.node.start_byte).lower(),
    }  # fmt: skip


def recognize_sparse_rows(reading: KernelReading) -> Values | None:
    if (found := _only_sum(reading)) is None or reading.output is None:
        return None
    (row, summation, counted), body, indexing = found, reading.body, reading.indexing
    loop, inside = summation.loops[0], statements_of(children(summation.loops[0])[-1])
    ends = {indexing.value(each.node): each for each in reading.accesses}
    first, last = ends.get(counted.first), ends.get(counted.end)
    if not (first and last and first.buffer == last.buffer and first.index + ONE == last.index):
        return None
    is_last = inside[-1] == summation.node.parent and body.field(summation.node, "operator") == "+="
    is_plain = is_last and reading.only_sums(summation) and not any(descendants(loop, "continue_statement"))
    epilogue = reading.epilogue(summation, (), indexing)
    if not (is_plain and epilogue) or first.index != IndexPolynomial.of(row) or loop.parent != body.block:
        return None
    declarations = [
        each
        for each in body.statements[: body.statements.index(loop)]
        if each.type == "declaration" and root_name(body, children(each)[-1]) not in (row, body.of(summation.target))
    ]
    edits = [replacing(summation.node, f"return {body.of(children(summation.node)[-1])}")]
    term = without_unused_variables("\n".join(excerpt(body, each, edits) for each in (*declarations, *inside)))
    changed = carried_variables(body, body.statements) | carried_variables(body, [children(loop)[-1]])
    given = {row, counted.counter, *declared_in(body, (*declarations, *inside))}
    written = {name for name in given - {counted.counter} if re.search(rf"(?m)^\s*{name} \S?= ", body.text)}
    stored = reading.output
    if indexing.is_local(term, given) or any(mentions(term, name) for name in (*changed, *written, stored.buffer)):
        return None
    *before, result = epilogue.finish.rpartition("return ")
    return {
        "rows": reading.bounds[row].written(), "offsets": first.buffer, "term": term, "row": row,
        "entry": counted.counter, "sum": epilogue.sum, "sum_type": epilogue.sum_type,
        "finish": f"{before[0]}{spelled(stored)} = {result}",
    }  # fmt: skip
