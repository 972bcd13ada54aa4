"""Recognizes a thread for each element that ends in one `atomicAdd`: to a total, or of 1 to a bin."""

import re

from tree_sitter import Node

from kopt_daemon.search.recipes.catalogue import Values
from kopt_daemon.search.recipes.helpers import can_move
from kopt_daemon.search.recipes.indexing import loops_around
from kopt_daemon.search.recipes.polynomial import IndexPolynomial
from kopt_daemon.search.recipes.reading import KernelReading, excerpt, without_unused_variables
from kopt_daemon.search.tuner.body import BUILTIN, COOPERATION, ancestors, children, mentions, replacing
from kopt_daemon.search.tuner.effects import carried_variables, root_name

_MOST_BINS = 12288


def recognize_reduce(reading: KernelReading) -> Values | None:
    if (call := _only_atomic(reading)) is None:
        return None
    address, addend = children(children(call)[-1])
    total, found = reading.body.of(address), _for_each(reading, call, addend, "0")
    is_one_place = not reading.indexing.is_local(total) and root_name(reading.body, address) in reading.indexing.buffers
    return {**found[0], "total": total, "term": found[1]} if found and is_one_place else None


def recognize_histogram(reading: KernelReading) -> Values | None:
    if (call := _only_atomic(reading)) is None:
        return None
    body, (address, addend) = reading.body, children(children(call)[-1])
    name, place = root_name(body, address), children(address)[-1] if children(address) else address
    if body.of(address).startswith(f"&{name}["):
        place = children(children(place)[-1])[0]
    elif body.of(address) != f"{name} + {body.of(place)}":
        return None
    count, size = reading.bins.get(name, ("", 0))
    if not re.fullmatch(r"1(\.0*)?[uUlLf]*", body.of(addend)) or not 1 < size <= _MOST_BINS:
        return None
    found = _for_each(reading, call, place, "-1")
    return {**found[0], "bins": name, "bin_count": count, "bin": found[1]} if found else None


def _only_atomic(reading: KernelReading) -> Node | None:
    """One that runs at most once, after all else, and whose result is unused."""
    body = reading.body
    calls = [each for each in body.find("call_expression") if body.field(each, "function") == "atomicAdd"]
    if len(calls) != 1 or len(reading.bounds) != 1 or len(reading.stores(body.block)) != 1:
        return None
    (call,), rest = calls, body.of(body.block).replace("atomicAdd", "")
    statement, is_whole = call.parent, len(body.find("return_statement")) == len(body.guards)
    if not statement or statement.type != "expression_statement" or any(loops_around(call)) or not is_whole:
        return None
    is_last = not re.sub(r"//\d+|/\*\d+\*/|[\s}]", "", body.text[statement.end_byte :])
    is_plain = reading.shows_its_accesses and can_move(rest, body.helpers) and not COOPERATION.search(rest)
    return call if is_last and is_plain and len(children(children(call)[-1])) == 2 else None


def _for_each(reading: KernelReading, call: Node, result: Node, otherwise: str) -> tuple[Values, str] | None:
    """The parameters of the loop over the elements, and the statements that return `result` for one."""
    body, ((index, count),) = reading.body, reading.bounds.items()
    loads = [each for each in reading.accesses if each.index == IndexPolynomial.of(index)]
    conditional = ("if_statement", "conditional_expression", "for_statement", "while_statement")
    if len({each.buffer for each in loads}) != 1 or mentions(body.text, root_name(body, children(call)[-1])) != 2:
        return None
    branch = next((each for each in ancestors(loads[0].node) if each.type in conditional), None)
    if branch and not body.field(branch, "condition").lstrip("(").startswith(body.of(loads[0].node)):
        return None
    value, statement = reading.fresh("value"), call.parent or call
    edits = [replacing(each.node, value) for each in loads]
    edits.append(replacing(statement, f"return {excerpt(body, result, edits)};"))
    lines = [excerpt(body, each, edits) for each in reading.statements]
    code = without_unused_variables("\n".join(lines + [f"return {otherwise};"] * (statement.parent != body.block)))
    if BUILTIN.search(code) or carried_variables(body, body.statements):
        return None
    return {"input": loads[0].buffer, "n": count.written(), "value": value}, code
