"""What a loop carries from turn to turn, where that is only sums and extremes, which may be taken in parts."""

import re
from typing import NamedTuple

from tree_sitter import Node

from kopt_daemon.search.tuner.body import (
    LOOPS,
    KernelBody,
    ancestors,
    children,
    condition_of,
    field_of,
    mentions,
    statements_of,
    text_of,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import WRITES, carried_variables, is_pure, root_name, target_of
from kopt_daemon.search.tuner.number_types import Precision, arguments_of, unwrapped
from kopt_daemon.source.text.syntax import descendants

_UPDATES = {"+=": "+=", "-=": "+=", "|=": "|=", "&=": "&=", "^=": "^="}
_EXTREMES = re.compile(r"(?:std::)?f?(?:max|min)f?")
_MIRRORED = {"<": ">", ">": "<"}


class Reduction(NamedTuple):
    name: str
    """A variable, or a member of one."""
    operation: str
    """An assignment such as `+=`, a function such as `fmaxf`, or the comparison that a better value passes."""
    position: str = ""
    """The variable that holds the counter's value at the extreme."""


def find_reductions(draft: KernelDraft, loop: Node, counter: str) -> list[Reduction] | None:
    """None if turns depend on each other in any other way through the thread's variables."""
    body, inside = draft.body, loop.child_by_field_name("body") or loop
    carried = {name for name in carried_variables(body, [inside]) if not _is_temporary(body, loop, name)}
    found: dict[str, Reduction] = {}
    rest, explained = text_of(inside), set[Node]()
    for write in descendants(inside, *WRITES):
        if root_name(body, target_of(write)) not in carried or not explained.isdisjoint(ancestors(write)):
            continue
        if (match := _reduction(draft, write, counter)) is None:
            return None
        reduction, whole, values = match
        if found.setdefault(reduction.name, reduction) != reduction:
            return None
        explained.add(whole)
        rest = rest.replace(text_of(whole), " ".join(map(text_of, values)), 1)
    positions = [each.position for each in found.values() if each.position]
    is_read = any(mentions(rest, name) for name in carried)
    is_shared = len({*positions, *found}) != len(positions) + len(found)
    return None if is_read or is_shared or counter in carried else list(found.values())


def _reduction(draft: KernelDraft, write: Node, counter: str) -> tuple[Reduction, Node, list[Node]] | None:
    """With the code that makes it up, and the values in that code."""
    types, statement = draft.types, write.parent
    if write.type != "assignment_expression" or not statement or statement.type != "expression_statement":
        return None
    (target, value), operator = children(write), field_of(write, "operator")
    name, value = text_of(target), unwrapped(value)
    if not re.fullmatch(r"[\w.]+", name) or not types.precision(target) or types.of(target) == "bool":
        return None
    if operator in _UPDATES:
        # An integer would round a real addend in each turn.
        is_exact = types.is_real(target) or types.precision(value) is Precision.INTEGER
        return (Reduction(name, _UPDATES[operator]), write, [value]) if is_exact else None
    if operator != "=":
        return None
    if value.type == "call_expression" and _EXTREMES.fullmatch(function := field_of(value, "function")):
        others = [each for each in arguments_of(value) if text_of(each) != name]
        return (Reduction(name, function), write, others) if len(others) == len(arguments_of(value)) - 1 == 1 else None
    if value.type == "conditional_expression":
        test, chosen, kept = map(unwrapped, children(value))
        order = _order(draft, test, chosen, target) if text_of(kept) == name else None
        return (Reduction(name, order), write, [chosen]) if order else None
    return _tested_extreme(draft, statement, counter)


def _tested_extreme(draft: KernelDraft, statement: Node, counter: str) -> tuple[Reduction, Node, list[Node]] | None:
    """`if (v > best) { best = v; at = counter; }`, with or without the position."""
    branch = next(each for each in ancestors(statement) if each.type != "compound_statement")
    if branch.type != "if_statement" or branch.child_by_field_name("alternative") or not (test := condition_of(branch)):
        return None
    writes = [part for each in statements_of(children(branch)[-1]) for part in children(each)]
    if not all(each.type == "assignment_expression" and field_of(each, "operator") == "=" for each in writes):
        return None
    positions = [target_of(each) for each in writes if field_of(each, "right") == counter]
    extremes = [children(each) for each in writes if field_of(each, "right") != counter]
    if len(extremes) != 1 or len(positions) > 1 or not (order := _order(draft, test, *extremes[0][::-1])):
        return None
    (best, value), types = extremes[0], draft.types
    names = [text_of(each) for each in (best, *positions)]
    if not all(map(str.isidentifier, names)) or any(types.precision(at) is not Precision.INTEGER for at in positions):
        return None
    return Reduction(names[0], order, *names[1:]), branch, [value]


def _order(draft: KernelDraft, test: Node, value: Node, best: Node) -> str | None:
    """`>` for the test `value > best`, if `best` holds the value exactly."""
    operator, sides = field_of(test, "operator"), [text_of(unwrapped(each)) for each in children(test)]
    if operator not in _MIRRORED or not is_pure(value) or not draft.types.of(value) == draft.types.of(best) != "":
        return None
    wanted = [text_of(value), text_of(best)]
    return operator if sides == wanted else _MIRRORED[operator] if sides == wanted[::-1] else None


def _is_temporary(body: KernelBody, loop: Node, name: str) -> bool:
    """Whether a variable from above is set anew in each turn, and its last value is never read."""
    later = (each for each in body.statements if each.start_byte >= loop.end_byte and mentions(text_of(each), name))
    return _sets_first(loop, name) and all(_sets_first(each, name) for each in later)


def _sets_first(node: Node, name: str) -> bool:
    """Whether the statement's uses of the name all follow its own assignment of it."""
    if node.type == "expression_statement":
        return bool(re.match(rf"{name} = ", text_of(node))) and mentions(text_of(node), name) == 1
    if node.type == "for_statement" and re.match(rf"{name} = ", start := field_of(node, "initializer")):
        return mentions(start, name) == 1
    users = [each for each in children(node) if mentions(text_of(each), name)]
    if node.type == "compound_statement":
        is_set = users[0].type == "expression_statement"
        return all(_sets_first(each, name) for each in users[: 1 if is_set else None])
    is_nest = node.type in (*LOOPS, "if_statement", "else_clause")
    return is_nest and all(_sets_first(each, name) for each in users)
