"""Reads reductions: how a loop accumulates a variable, and whether code among threads only combines such values."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tree_sitter import Node

from kopt_daemon.search.recipes.helpers import definitions_of
from kopt_daemon.search.tuner.body import INTEGERS, KernelBody, children, condition_of, mentions, statements_of
from kopt_daemon.search.tuner.effects import WRITES, names_in, root_name, target_of
from kopt_daemon.source.text.syntax import descendants

SUM, MAX, MIN = "sum", "max", "min"
BARRIER = re.compile(r"(__syncthreads|__syncwarp|[\w:]+[.:]sync)\([\w ]*\);")
_EXTREME = re.compile(r"(?:std::|::)?(?:f|__h)?(max|min)f?", re.IGNORECASE)
_FMA = re.compile(r"fmaf?|__fmaf?_rn")
_SHUFFLE = re.compile(r"(__|\w+\.)shfl\w*")
_LIBRARY = re.compile(r".*[.:](Reduce|Sum|reduce)")
_FUNCTORS = {SUM: "sum|plus", MAX: "max|greater", MIN: "min|less"}
_ZERO = re.compile(r"[\w:<> ()]*?(?<![\w.])0[.0fF]*\)*")
_INFINITE = re.compile(r"INF|_MAX\b|INT_MIN|lowest\(|max\(\)|infinity|\de\+?[23]\d")
_OF_VECTORS = re.compile(r"[^(]*\(\s*(const )?\w+[234]\b")
_DEEPEST = 4


@dataclass(frozen=True)
class Reduction:
    kind: str
    combined: str
    """C++ for two threads' values `a` and `b` combined."""
    position: str = ""
    """The variable that holds where the extreme first occurs."""


def reduction_of(body: KernelBody, inside: Node, name: str, counter: str) -> Reduction | None:
    """None unless every use of the variable in the loop's body adds to it, or takes an extreme in one way."""
    found, uses = set[Reduction | None](), 0
    for write in (each for each in descendants(inside, *WRITES) if body.of(target_of(each)) == name):
        reduction, own = _update(body, write, name, counter)
        is_statement = write.parent and write.parent.type == "expression_statement"
        found.add(reduction if is_statement else None)
        uses += own
    return found.pop() if len(found) == 1 and uses == mentions(body.of(inside), name) else None


def _update(body: KernelBody, write: Node, name: str, counter: str) -> tuple[Reduction | None, int]:
    """With how often such an update names the variable."""
    operator, value = body.field(write, "operator"), children(write)[-1]
    if operator != "=":
        return Reduction(SUM, "a + b") if operator in ("+=", "-=", "++", "--") else None, 1
    if value.type == "call_expression":
        function, arguments = body.field(value, "function"), list(map(body.of, children(children(value)[-1])))
        if _FMA.fullmatch(function) and arguments[-1] == name:
            return Reduction(SUM, "a + b"), 2
        if (extreme := _EXTREME.fullmatch(function)) and len(arguments) == 2 and name in arguments:
            return Reduction(extreme[1].lower(), f"{function}(a, b)"), 2
    if value.type == "conditional_expression":
        test, taken, other = children(value)
        operator = _comparing(body, test, body.of(taken), body.of(other))
        if operator and name in (body.of(taken), body.of(other)):
            first, second = "ab" if body.of(taken) == name else "ba"
            return Reduction(_kind(operator), f"{first} {operator} {second} ? {first} : {second}"), 3
    return _under_a_test(body, write, name, counter), 2


def _under_a_test(body: KernelBody, write: Node, name: str, counter: str) -> Reduction | None:
    """`if (x > best) best = x;`, perhaps with `at = i;`."""
    branch = write.parent.parent if write.parent else None
    branch = branch.parent if branch and branch.type == "compound_statement" else branch
    test = condition_of(branch) if branch and branch.type == "if_statement" and len(children(branch)) == 2 else None
    if not (branch and test and (operator := _comparing(body, test, body.of(children(write)[-1]), name))):
        return None
    others = [body.of(each) for each in statements_of(children(branch)[1]) if each != write.parent]
    position = re.fullmatch(rf"(\w+) = {counter};", " ".join(others))
    if others and not (position and len(operator) == 1 and body.types.get(position[1]) in INTEGERS):
        return None
    return Reduction(_kind(operator), f"b {operator} a ? b : a", position[1] if position else "")


def _comparing(body: KernelBody, test: Node, left: str, right: str) -> str:
    """The operator of a test that compares these two, as it reads with `left` first."""
    operator, sides = body.field(test, "operator"), list(map(body.of, children(test)))
    if operator not in ("<", "<=", ">", ">=") or sorted(sides) != sorted((left, right)):
        return ""
    return operator if sides[0] == left else operator.translate(str.maketrans("<>", "><"))


def _kind(operator: str) -> str:
    return MAX if operator.startswith(">") else MIN


class Combining:
    """Checks that code does nothing to some values but move them between threads and combine them, so that a recipe's
    own reduction may replace it. A clamp or a test for NaN, which the gate's inputs might not reach, fails this."""

    def __init__(self, body: KernelBody, values: Iterable[str], kinds: Collection[str], depth: int = 0) -> None:
        self._body, self._values, self._kinds, self._depth = body, set(values), kinds, depth

    def statement(self, node: Node) -> bool:
        body = self._body
        flows = [(each, root_name(body, each)) for each in descendants(node, "init_declarator", *WRITES)]
        while more := {name for each, name in flows if self._has_value(children(each)[-1])} - self._values:
            self._values |= more
        operators = ("", "=", "+=") if SUM in self._kinds else ("", "=")
        loops = descendants(node, "if_statement", "for_statement", "while_statement")
        results = [children(each)[0] for each in descendants(node, "return_statement") if children(each)]
        calls = (each for each in descendants(node, "expression_statement") if not BARRIER.fullmatch(body.of(each)))
        results += [part for each in calls for part in children(each) if part.type not in WRITES]
        return (
            all(
                body.field(each, "operator") in operators and self.expression(children(each)[-1])
                for each, name in flows
                if name in self._values
            )
            and all(self._is_harmless(each.child_by_field_name("condition")) for each in loops)
            and all(map(self.expression, results))
        )

    def expression(self, node: Node) -> bool:
        body, parts = self._body, children(node)
        if not self._has_value(node):
            return bool(_ZERO.fullmatch(body.of(node)) if SUM in self._kinds else _INFINITE.search(body.of(node)))
        match node.type:
            case "identifier" | "subscript_expression":
                return not any(map(self._has_value, parts[1:]))
            case "parenthesized_expression" | "cast_expression":
                return self.expression(parts[-1])
            case "binary_expression":
                return body.field(node, "operator") == "+" and SUM in self._kinds and all(map(self.expression, parts))
            case "conditional_expression":
                return self._is_harmless(parts[0]) and all(map(self.expression, parts[1:]))
            case "call_expression":
                return self._call(re.sub(r"<[^()]*>$", "", body.field(node, "function")), children(parts[-1]))
        return False

    def _call(self, function: str, arguments: list[Node]) -> bool:
        body, given = self._body, [each for each in arguments if self._has_value(each)]
        if not all(map(self.expression, given)):
            return False
        if _SHUFFLE.fullmatch(function):
            return len(given) == 1
        if extreme := _EXTREME.fullmatch(function):
            return extreme[1].lower() in self._kinds and given == arguments
        if _LIBRARY.fullmatch(function):
            named = " ".join((function.rpartition(".")[2], *(body.of(each) for each in arguments if each not in given)))
            return any(re.search(_FUNCTORS[kind], named, re.IGNORECASE) for kind in self._kinds)
        if function in ("__hadd", "__hadd2"):
            return SUM in self._kinds
        places = [at for at, each in enumerate(arguments) if each in given]
        overloads = (KernelBody(f"auto {each}", body.helpers) for each in definitions_of(body.helpers, function))
        scalar = (each for each in overloads if not _OF_VECTORS.match(each.text))
        called = [(each, names) for each in scalar if len(names := _parameters(each)) == len(arguments)]
        return (
            bool(called)
            and self._depth < _DEEPEST
            and all(
                each.statements
                and Combining(each, (names[at] for at in places), self._kinds, self._depth + 1).statement(each.block)
                for each, names in called
            )
        )

    def _is_harmless(self, test: Node | None) -> bool:
        """Whether it looks at no value, or compares two for an extreme."""
        while test and test.type in ("condition_clause", "parenthesized_expression"):
            test = children(test)[-1]
        if test is None or not self._has_value(test):
            return True
        operator, sides = self._body.field(test, "operator"), children(test)
        if operator == "&&":
            return all(map(self._is_harmless, sides))
        is_order = operator in ("<", "<=", ">", ">=") and set(self._kinds) != {SUM}
        return is_order and all(self._has_value(each) and self.expression(each) for each in sides)

    def _has_value(self, node: Node) -> bool:
        return not self._values.isdisjoint(names_in(self._body.of(node)))


def _parameters(function: KernelBody) -> list[str]:
    listed = next(descendants(function.block.parent or function.block, "parameter_list"), None)
    return [root_name(function, each) for each in children(listed)] if listed else []
