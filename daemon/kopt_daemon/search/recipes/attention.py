"""Recognizes softmax attention with a thread for each query."""

import re

from tree_sitter import Node

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.indexing import Access, Indexing, iteration, loops_around
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, Summation, inlined
from kopt_daemon.search.tuner.body import ancestors, children, condition_of, statements_of
from kopt_daemon.search.tuner.effects import names_in, root_name

_HEAD = re.compile(r"blockIdx\.[yz]")
_HEADS = (32, 64, 128)
_CALLS = re.compile(r"(__)?expf?|__(half|bfloat16)2float|__float2(half|bfloat16)(_rn)?|fmaf?|float|static_cast<.*>")
_PLAIN_NUMBER = re.compile(r"[01]\.0*f?|-?\d(\.\d*)?e\+?[23]\df?")
_BRANCH = re.compile(r"if \((\S+) > (\w+)\) \{? ?\2 = \1; ?\}?|(\w+) (>|!=) 0[.0f]* \? [^?]*/ \3 : 0[.0f]*")
"""A running maximum, or zeros for a query that sees no key."""


def recognize_attention(reading: KernelReading) -> Values | None:
    body, indexing = reading.body, reading.indexing
    if len(reading.bounds) != 1 or not reading.is_plain or not re.search(r"\b(__)?expf?\(", body.text):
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
    head_dim = across.end.written()
    is_constant = not any(map(indexing.is_size, names_in(head_dim))) and reading.constant(head_dim) in (*_HEADS, None)
    tensors = {each.buffer for each in (q, k, loads[0], stores[-1])}
    if not is_constant or not _is_only_softmax(reading, dot.loops[0], tensors, scale):
        return None
    return {
        **values,
        "queries": queries.written(),
        "keys": length.written(),
        "head_dim": head_dim,
        "scale": scale,
        "visible": visible,
        "causal": str(is_causal).lower(),
        "query": query,
        "key": keys.counter,
        "grid_y": reading.grid["y"],
        "grid_z": reading.grid["z"],
    }


def _is_only_softmax(reading: KernelReading, keys: Node, tensors: set[str], scale: str) -> bool:
    """The recipe keeps only the mask and the scale. A bias, a cap on the scores or an epsilon would be lost."""
    body = reading.body
    skips = [each for each in statements_of(children(keys)[-1]) if body.is_exit(each, "continue")]

    def outside_tests(*types: str) -> list[Node]:
        return [each for each in body.find(*types) if set(ancestors(each)).isdisjoint((*skips, *body.guards))]

    def is_known(call: Node) -> bool:
        function, arguments = body.field(call, "function"), children(children(call)[-1])
        if re.fullmatch(r"f?maxf?", function):
            return all(each.type in ("identifier", "subscript_expression") for each in arguments) and all(
                root_name(body, each) in reading.indexing.locals for each in arguments
            )
        return bool(_CALLS.fullmatch(function)) or function in scale

    numbers = (body.of(each) for each in outside_tests("number_literal"))
    branches = (each for each in outside_tests("if_statement", "conditional_expression") if each not in skips)
    floats = {name for name, kind in body.types.items() if kind in ("float", "double")} - reading.indexing.locals
    return (
        all(map(is_known, outside_tests("call_expression")))
        and all(not re.search(r"[.e]", each) or _PLAIN_NUMBER.fullmatch(each) or each in scale for each in numbers)
        and all(_BRANCH.fullmatch(" ".join(body.of(each).split())) for each in branches if each not in body.guards)
        and all(each.buffer in tensors for each in reading.accesses if set(ancestors(each.node)).isdisjoint(skips))
        and names_in(body.of(body.block)) & floats <= names_in(scale)
        and not body.find("break_statement")
    )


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
