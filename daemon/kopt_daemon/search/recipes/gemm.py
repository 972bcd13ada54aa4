"""Recognizes a matrix product in any layout: with a thread for each output, or already tiled."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tree_sitter import Node

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.indexing import Access, Indexing, iteration
from kopt_daemon.search.recipes.polynomial import ONE, IndexPolynomial
from kopt_daemon.search.recipes.reading import Epilogue, KernelReading, Summation, excerpt, inlined, operands, spelled
from kopt_daemon.search.tuner.body import COOPERATION, children, condition_of, replacing
from kopt_daemon.search.tuner.effects import WRITES, local_arrays, names_in, root_name
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.source.text.syntax import descendants

_ZEROS = re.compile(r"[{(]*(0[.0fF]*)?[})]*")
_TESTS = ("if_statement", "conditional_expression", "switch_statement")


@dataclass(frozen=True)
class _Product:
    """Each access's index is in the coordinates that `sizes` names, and in `depth`, which counts the sum's terms."""

    operands: tuple[Access, ...]
    output: Access
    sizes: Mapping[str, str]
    depth: str
    terms: IndexPolynomial
    epilogue: Epilogue


def recognize_gemm(reading: KernelReading) -> Values | None:
    products = [each for each in reading.summations if len(each.factors) > 1]
    if len(products) != 1 or reading.output is None or not reading.is_plain:
        return None
    found = (_tiled if COOPERATION.search(reading.body.text) else _naive)(reading, products[0])
    return _bound(reading.indexing, found) if found else None


def _naive(reading: KernelReading, summation: Summation) -> _Product | None:
    assert reading.output
    body, loop, sizes = (
        reading.body,
        summation.loops[0],
        {name: each.written() for name, each in reading.bounds.items()},
    )
    indexing = reading.indexing
    for name in (root_name(body, each) for each in body.declarators):
        if name not in sizes and (axis := reading.block_index(name)):
            indexing, sizes[name] = indexing.keeping(name), reading.grid[axis]
    counted = indexing.loop(loop)
    inputs = [each for each in indexing.accesses(loop) if each.node in summation.factors]
    scale = [inlined(indexing, each) for each in summation.factors if each not in (one.node for one in inputs)]
    is_plain = len(summation.loops) == 1 and reading.only_sums(summation) and not any(descendants(loop, *_TESTS))
    if not (counted and counted.step == ONE and is_plain and len(reading.bounds) > 1):
        return None
    epilogue = reading.epilogue(summation, scale, indexing)
    output = indexing.accesses(reading.output.node)[0]
    terms = counted.end - counted.first
    return _Product(tuple(inputs), output, sizes, iteration(loop), terms, epilogue) if epilogue else None


def _tiled(reading: KernelReading, summation: Summation) -> _Product | None:
    """Strides are the sizes that multiply a block's index or the outer loop's, whatever tile sizes come with them."""
    indexing, loop = Indexing(reading.body), summation.loops[0]
    counted = indexing.loop(loop)
    if reading.layout is None or reading.output is None or counted is None:
        return None
    names = {f"blockIdx.{axis}": reading.fresh(name) for axis, name in zip(AXES, ("j", "i", "batch"), strict=True)}
    extents = [" * ".join(each.extent) for each in reading.layout.axes]
    sizes = {name: extent for name, extent in zip(names.values(), extents, strict=True) if extent}
    depth = iteration(loop)

    def per_element(access: Access) -> Access:
        index = IndexPolynomial()
        for atom, name in (*names.items(), (depth, depth)):
            index += access.index.coefficient(atom).factors_where(indexing.is_size) * IndexPolynomial.of(name)
        return Access(access.node, access.buffer, index)

    inputs = {each.buffer: per_element(each) for each in indexing.accesses(loop)}
    lengths = [name for name in names_in((counted.end - counted.first).written()) if indexing.is_size(name)]
    epilogue = _stored_value(reading, summation, per_element, names)
    if len(lengths) != 1 or not epilogue or not all(map(indexing.is_size, names_in(" ".join(extents)))):
        return None
    if not _only_moves_tiles(reading, summation) or not _only_tests_edges(indexing, {*sizes.values(), *lengths}):
        return None
    output = per_element(indexing.accesses(reading.output.node)[0])
    return _Product(tuple(inputs.values()), output, sizes, depth, IndexPolynomial.of(lengths[0]), epilogue)


def _only_moves_tiles(reading: KernelReading, summation: Summation) -> bool:
    """Whether the operands reach the product unchanged and from no offset, and the sums start at 0 and only grow."""
    body, indexing, sums = reading.body, Indexing(reading.body), root_name(reading.body, summation.target)
    tiles, loads = local_arrays(body) - {sums}, indexing.accesses(summation.loops[0])

    def is_copy(node: Node) -> bool:
        if node.type == "conditional_expression":
            return all(map(is_copy, children(node)[1:]))
        is_element = node.type == "subscript_expression" and root_name(body, node) in tiles
        return is_element or node in (each.node for each in loads) or bool(_ZEROS.fullmatch(body.of(node)))

    setters = [each for each in body.find("init_declarator", *WRITES) if each != summation.node]
    return (
        len(summation.factors) == 2
        and all(root_name(body, each) in tiles and is_copy(each) for each in summation.factors)
        and all(
            body.field(each, "operator") in ("", "=") and is_copy(children(each)[-1])
            for each in setters
            if root_name(body, each) in (*tiles, sums)
        )
        and not any(indexing.is_uniform(IndexPolynomial((term,))) for each in loads for term in each.index.terms)
        and not body.find("break_statement", "continue_statement")
    )


def _only_tests_edges(indexing: Indexing, sizes: set[str]) -> bool:
    body = indexing.body
    conditions = (condition_of(each) or children(each)[0] for each in body.find(*_TESTS))
    tests = (one for each in conditions for part in operands(body, each, "||") for one in operands(body, part, "&&"))
    return all(body.field(each, "operator") in ("<", ">=") and body.of(children(each)[1]) in sizes for each in tests)


def _stored_value(
    reading: KernelReading, summation: Summation, per_element: Callable[[Access], Access], names: Mapping[str, str]
) -> Epilogue | None:
    assert reading.output
    body, indexing, store = reading.body, Indexing(reading.body), reading.output.node.parent
    if store is None or body.field(store, "operator") != "=":
        return None
    value, total, sums = children(store)[-1], reading.fresh("sum"), root_name(body, summation.target)
    edits = [replacing(each.node, spelled(per_element(each))) for each in indexing.accesses(value)]
    uses = descendants(value, "subscript_expression", "identifier")
    edits += [replacing(each, total) for each in uses if re.match(rf"{sums}\b", body.of(each))]
    code = excerpt(body, value, edits)
    if total not in names_in(code) or indexing.is_local(code, names.values()):
        return None
    return Epilogue(total, reading.sum_type(summation), f"return {code};")


def _bound(indexing: Indexing, product: _Product) -> Values | None:
    c, depth, sizes = product.output, product.depth, product.sizes
    if len(product.operands) != 2:
        return None
    col = next((name for name in sizes if c.index.coefficient(name) == ONE), "")
    a, b = sorted(product.operands, key=lambda each: col in each.index.atoms)
    others = sorted((name for name in sizes if name != col), key=lambda name: name in b.index.atoms)
    if not col or col in a.index.atoms or len(others) not in (1, 2):
        return None
    if len(others) == 2 and others[1] not in b.index.atoms:  # Both follow only A, so the batch has the larger stride.
        others.sort(key=lambda name: len(c.index.coefficient(name).atoms))
    row, batch = others[0], "".join(others[1:])
    places = {"a_row": (a, row), "a_k": (a, depth), "b_k": (b, depth), "b_col": (b, col), "c_row": (c, row)}
    strides = {name: access.index.coefficient(atom) for name, (access, atom) in places.items()}
    pairs = (strides["a_row"], strides["a_k"]), (strides["b_k"], strides["b_col"])
    if row in b.index.atoms or not all(strides.values()) or any(pair.count(ONE) != 1 for pair in pairs):
        return None
    pointers = {"a": a, "b": b, "c": c}
    strides |= {f"{name}_batch": each.index.coefficient(batch) for name, each in pointers.items()}
    offsets = (each.index.without(row, col, batch, depth) for each in pointers.values())
    if not indexing.is_uniform(*strides.values(), *offsets, product.terms):
        return None
    return {
        **{name: each.pointer(row, col, batch, depth) for name, each in pointers.items()},
        **{name: each.written(wide=True) for name, each in strides.items()},
        "m": sizes[row],
        "n": sizes[col],
        "k": product.terms.written(),
        "row": row,
        "col": col,
        **({"batch": batch, "batches": sizes[batch]} if batch else {}),
        **vars(product.epilogue),
    }
