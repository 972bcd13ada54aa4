"""Recognizes softmax attention with a thread for each query."""

import re

from tree_sitter import Node

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.indexing import Access, Indexing, iteration, loops_around
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, Summation, inlined
from kopt_daemon.search.tuner.body import children, condition_of, statements_of

_HEAD = re.compile(r"blockIdx\.[yz]")


def recognize_attention(reading: KernelReading) -> Values | None:
    body, indexing = reading.body, reading.indexing
    if len(reading.bounds) != 1 or not re.search(r"\b(__)?expf?\(", body.text):
        return None
    ((query, queries),) = reading.bounds.items()
    dots = (each for each in reading.summations if len(each.loops) == 2 and len(indexing.accesses(*each.factors)) == 2)
    if (dot := next(dots, None)) is None:
        return None
    keys, across = map(indexing.loop, dot.loops)
    k, q = sorted(indexing.accesses(*dot.factors), key=lambda each: query in each.index.atoms)
    rest = [each for each in reading.accesses if each.buffer not in (q.buffer, k.buffer) and _runs_along_head(each)]
    stores, loads = ([each for each in rest if each.is_store == is_store] for is_store in (True, False))
    loads = [each for each in loads if query not in each.index.atoms]
    if not (keys and across and stores and loads) or keys.first or across.first:
        return None
    values: dict[str, str] = {}
    for name, access in {"q": q, "k": k, "v": loads[0], "output": stores[-1]}.items():
        inner, *outer = map(iteration, loops_around(access.node))
        row = query if name in ("q", "output") else "".join(outer[:1])
        stride, pointer = access.index.coefficient(row), access.pointer(row, inner)
        if not (_runs_along_head(access) and stride and indexing.is_uniform(stride)) or _is_local(indexing, pointer):
            return None
        values |= {name: pointer, f"{name}_row": stride.written(wide=True)}
    is_causal = keys.end == IndexPolynomial.of(query) + ONE
    length = queries if is_causal else keys.end
    visible = _visible(indexing.keeping(keys.counter), dot.loops[0])
    scale = _scale(indexing, dot)
    if not indexing.is_uniform(length, across.end) or _is_local(indexing, f"{visible} {scale}", query, keys.counter):
        return None
    return {
        **values,
        "queries": queries.written(),
        "keys": length.written(),
        "head_dim": across.end.written(),
        "scale": scale,
        "visible": visible,
        "causal": str(is_causal).lower(),
        "query": query,
        "key": keys.counter,
        "grid_y": reading.grid["y"],
        "grid_z": reading.grid["z"],
    }


def _is_local(indexing: Indexing, code: str, *given: str) -> bool:
    return "@" in code or indexing.is_local(_HEAD.sub("", code), given)


def _runs_along_head(access: Access) -> bool:
    loop = next(loops_around(access.node), None)
    return loop is not None and access.index.coefficient(iteration(loop)) == ONE and not _holds_a_loop(loop)


def _holds_a_loop(loop: Node) -> bool:
    return any(each.type == "for_statement" for each in statements_of(children(loop)[-1]))


def _visible(indexing: Indexing, loop: Node) -> str:
    """From the tests that skip a key."""
    skips = (
        condition_of(each) for each in statements_of(children(loop)[-1]) if indexing.body.is_exit(each, "continue")
    )
    tests = (
        inlined(indexing, children(each)[0])
        if indexing.body.field(each, "operator") == "!"
        else f"!({inlined(indexing, each)})"
        for each in skips
        if each
    )
    return " && ".join(tests)


def _scale(indexing: Indexing, dot: Summation) -> str:
    """What the dot product is first multiplied or divided by."""
    body = indexing.body
    for node in body.find("assignment_expression", "binary_expression"):
        operator, sides = body.field(node, "operator").rstrip("="), children(node)
        others = [each for each in sides if body.of(each) != body.of(dot.target)]
        if operator in ("*", "/") and len(others) == 1 and node.start_byte > dot.node.end_byte:
            factor = inlined(indexing, others[0])
            return (
                factor
                if operator == "*"
                else f"1.0f / ({factor})"
                if others[0].type.endswith(("binary_expression", "identifier"))
                else f"1.0f / {factor}"
            )
    return "1.0f"
