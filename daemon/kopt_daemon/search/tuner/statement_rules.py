"""The normal form's rules for statements: declarations, blocks and guards. Each keeps the kernel's meaning."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from tree_sitter import Node

from kopt_daemon.search.tuner.body import (
    BUILTIN,
    COOPERATION,
    INTEGERS,
    LOOPS,
    KernelBody,
    ancestors,
    bare,
    children,
    condition_of,
    is_thread_index,
    mentions,
    replacing,
    statements_of,
)
from kopt_daemon.search.tuner.effects import declared_in, is_pure, names_in, thread_dependents
from kopt_daemon.source.edits.geometry_locals import may_change
from kopt_daemon.source.edits.launch_names import AXES
from kopt_daemon.source.text.brackets import replace_names, wrapped
from kopt_daemon.source.text.lines import Replacement, apply_replacements
from kopt_daemon.source.text.syntax import descendants

Edits = Sequence[Replacement]

_OPPOSITES = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "==", "&&": "||", "||": "&&"}
_FLOATING = re.compile(r"\b(float|double|\w*half)\b|\b\d+[.eE]|\.\d|\w\s*\(")
_WORD = re.compile(r"(?<![\w.])\w+")
_RETURN = re.compile(r"\{?\s*return\s*;\s*\}?")


def own_line(body: KernelBody, node: Node) -> Edits:
    """A top-level statement or a loop starts its line, so that it can be moved, or given a pragma."""
    block = node.parent
    if body.starts_line(node) or not block or block.type != "compound_statement":
        return ()
    if block != body.block and node.type != "for_statement":
        return ()
    start = len(body.text[: node.start_byte].rstrip())
    return [(start, node.start_byte, f"\n{body.margin(block)}{body.indent}")]


def split_declarators(body: KernelBody, node: Node) -> Edits:
    """`int x = 0, y = 1;` becomes two declarations."""
    declarators = node.children_by_field_name("declarator")
    specifiers = body.text[node.start_byte : declarators[0].start_byte].strip() if declarators else ""
    if len(declarators) < 2 or not node.parent or node.parent.type != "compound_statement" or "{" in specifiers:
        return ()
    return [replacing(node, f"\n{body.margin(node)}".join(f"{specifiers} {body.of(each)};" for each in declarators))]


def split_comma(body: KernelBody, node: Node) -> Edits:
    """`x = 0, y = 1;` becomes two statements."""
    pair = next((each for each in children(node) if each.type == "comma_expression"), None)
    if pair is None or not node.parent or node.parent.type != "compound_statement":
        return ()
    return [replacing(pair, f";\n{body.margin(node)}".join(map(body.of, children(pair))))]


def deduce_auto(body: KernelBody, node: Node) -> Edits:
    kind, (*others, declarator) = node.child_by_field_name("type"), node.children_by_field_name("declarator") or [node]
    if not kind or body.of(kind) != "auto" or others or not body.field(declarator, "declarator").isidentifier():
        return ()
    deduced = body.type_of(declarator.child_by_field_name("value"))
    return [replacing(kind, deduced)] if deduced not in ("", "auto") and "*" not in deduced else ()


def join_initializer(body: KernelBody, node: Node) -> Edits:
    """`int i; i = 0;` becomes `int i = 0;`, and so does a counter that only `for` loops use."""
    declared = re.fullmatch(r"([\w:<> ]+[ *]+)(\w+)\s*;", body.of(node))
    if not node.parent or node.parent.type != "compound_statement":
        return ()
    if not declared or re.search(r"\b(static|extern|__\w+__)\b", declared[1]):
        return ()
    above = node.prev_named_sibling
    if body.has_jumps or (above and above.type == "preproc_call"):
        return ()
    prefix, name = declared.groups()
    users = [each for each in _users(body, node.parent).get(name, ()) if each.start_byte >= node.end_byte]

    def assignment(write: Node | None) -> list[Node]:
        is_plain = write and (body.field(write, "left"), body.field(write, "operator")) == (name, "=")
        return [write] if write and is_plain and mentions(body.of(write), name) == 1 else []

    if users and users[0].type == "expression_statement":
        writes = assignment(children(users[0])[0])
    else:
        loops = [loop for each in users for loop in descendants(each, "for_statement")]
        loops = [loop for loop in loops if assignment(loop.child_by_field_name("initializer"))]
        if sum(mentions(body.of(each), name) for each in loops) != sum(mentions(body.of(each), name) for each in users):
            return ()
        writes = [write for loop in loops for write in assignment(loop.child_by_field_name("initializer"))]
    return [body.removing(node), *((each.start_byte, each.start_byte, prefix) for each in writes)] if writes else ()


def propagate_copies(body: KernelBody, node: Node) -> Edits:
    """Parts of a thread's index that have names, and no other use, go into the index. So does a pointer parameter
    that is known only by a second name."""
    declarators = body.named_declarators
    for declarator in node.children_by_field_name("declarator"):
        if declarators.get(name := body.field(declarator, "declarator")) != declarator:
            continue
        value, pointer = body.field(declarator, "value"), re.fullmatch(r"\*.*?(\w+)", name)
        if pointer and body.pointee(value) and body.types[pointer[1]] == body.types.get(value):
            rest = body.text[node.end_byte :]
            if mentions(body.of(body.block), value) == 1 and not may_change(rest, pointer[1]):
                return [body.removing(node), *body.renaming(pointer[1], value, node.end_byte)]
        parts = {each: declarators[each] for each in names_in(value) if each in declarators and _is_copy(body, each)}
        values = {each: f"({body.types[each]})({body.field(part, 'value')})" for each, part in parts.items()}
        whole = replace_names(value, values)
        is_index = parts and any(is_thread_index(whole, axis) for axis in AXES)
        if is_index and all(BUILTIN.search(each) and "+" not in each for each in values.values()):
            removed = (body.removing(each.parent) for each in parts.values() if each.parent)
            return [*removed, replacing(declarator, f"{name} = {whole}")]
    return ()


def _is_copy(body: KernelBody, name: str) -> bool:
    return body.types[name] in INTEGERS and _word_counts(body)[name] == 2


@lru_cache(maxsize=8)
def _word_counts(body: KernelBody) -> Counter[str]:
    return Counter(_WORD.findall(body.text))


@lru_cache(maxsize=64)
def _users(body: KernelBody, block: Node) -> dict[str, list[Node]]:
    """For each word, the block's statements that mention it."""
    users = defaultdict(list)
    for statement in children(block):
        for word in set(_WORD.findall(body.of(statement))):
            users[word].append(statement)
    return users


def flatten_block(body: KernelBody, node: Node) -> Edits:
    """Braces that belong to no statement go, if they end their block or declare nothing."""
    outer = node.parent
    if not outer or outer.type != "compound_statement" or not _can_flatten(body, node):
        return ()
    is_last = children(outer)[-1] == node
    return [replacing(node, body.inside(node, body.margin(node)))] if is_last or not declared_in(body, [node]) else ()


def _can_flatten(body: KernelBody, block: Node) -> bool:
    own = declared_in(body, (each for each in statements_of(block) if each.type == "declaration"))
    outer = (each for scope in ancestors(block) for each in scope.children if each.type == "declaration")
    header = body.text[: body.block.start_byte]
    return own.isdisjoint(declared_in(body, outer) | names_in(header))


def drop_last_return(body: KernelBody, node: Node) -> Edits:
    return [body.removing(node)] if node == body.statements[-1] and not children(node) else ()


def guard_by_early_return(body: KernelBody, node: Node) -> Edits:
    """`if (i < n) { work }` at the kernel's end becomes `if (i >= n) return; work`, and so does any test around a
    loop. Where threads cooperate, a guard past the last barrier and loop is turned the other way."""
    if node.parent != body.block or (test := condition_of(node)) is None:
        return ()
    work, other = node.child_by_field_name("consequence"), node.child_by_field_name("alternative")
    is_last = node == body.statements[-1]
    if work and other and is_last and _RETURN.fullmatch(body.of(children(other)[0])):
        return [(work.end_byte, node.end_byte, "")]
    if work and other and _RETURN.fullmatch(body.of(work)):
        return [(work.end_byte, children(other)[0].start_byte, f"\n{body.indent}")]
    if COOPERATION.search(body.text + body.helpers):
        ends_simply = not COOPERATION.search(body.text, node.end_byte) and all(
            each.end_byte <= node.start_byte for each in body.find(*LOOPS)
        )
        return [_nested(body, node)] if ends_simply and node in body.guards[-1:] else ()
    if not work or other or not is_last or node in body.guards or not _can_flatten(body, work):
        return ()
    is_first = all(each.type == "declaration" or each in body.guards for each in body.statements[:-1])
    if not (is_first and _bounded_index(body, operands(body, test, "&&")[0], "<")) and not any(
        descendants(work, *LOOPS)
    ):
        return ()
    return [replacing(node, f"if ({negated(body, test)}) return;\n{body.indent}{body.inside(work, body.indent)}")]


def one_bounds_guard(body: KernelBody, node: Node) -> Edits:
    """The bounds of a thread's indices are tested in one guard, below the indices, and nothing else is."""
    if node not in body.guards or (test := condition_of(node)) is None:
        return ()
    tests = operands(body, test, "||")
    if 0 < (count := _leading_bounds(body, tests)) < len(tests):
        return [replacing(node, f"{_guard(body, tests[:count])}\n{body.indent}{_guard(body, tests[count:])}")]
    rest = body.statements[body.statements.index(node) + 1 :]
    indices = [each for each in rest[:1] if each.type == "declaration" and _is_index_declaration(body, each)]
    following = next(iter(rest[len(indices) :]), None)
    if following in body.guards and following and (second := condition_of(following)):
        tests += operands(body, second, "||")
        if _leading_bounds(body, tests) == len(tests):
            lines = f"\n{body.indent}".join([*map(body.of, indices), _guard(body, tests)])
            return [replacing(node, lines), *map(body.removing, (*indices, following))]
    return ()


def nest_guards(body: KernelBody, *, in_loops: bool = False) -> str:
    """The kernel with `if (i < n) { work }` for each early return, and `in_loops` for each early `continue` too."""
    blocks = (each.child_by_field_name("body") for each in body.find(*LOOPS)) if in_loops else ()
    skips = [each for block in blocks if block for each in children(block) if body.is_exit(each, "continue")]
    if not (guards := body.guards + skips):
        return body.text
    nested = apply_replacements(body.text, [_nested(body, guards[-1])])
    return nest_guards(KernelBody(nested, body.helpers), in_loops=in_loops)


def negated(body: KernelBody, node: Node) -> str:
    """NaN fails both a comparison and its opposite, so only comparisons of integers are turned round."""
    operator, parts = body.field(node, "operator"), children(node)
    if node.type == "parenthesized_expression":
        return f"({negated(body, parts[0])})"
    if operator == "!":
        return body.of(parts[0])
    if operator in ("&&", "||"):
        sides = [negated(body, each) for each in operands(body, node, operator)]
        return f" {_OPPOSITES[operator]} ".join(f"({each})" if "||" in each else each for each in sides)
    kinds = {body.types.get(name, "int").rstrip("*") for name in names_in(body.of(node))}
    if operator in _OPPOSITES and kinds <= {*INTEGERS, "short", "char"} and not _FLOATING.search(body.of(node)):
        return f"{body.of(parts[0])} {_OPPOSITES[operator]} {body.of(parts[1])}"
    return f"!{wrapped(body.of(node))}"


def _nested(body: KernelBody, guard: Node) -> Replacement:
    condition = bare(negated(body, children(children(guard)[0])[-1]))
    end, margin = len(body.text[: (guard.parent or guard).end_byte - 1].rstrip()), body.margin(guard)
    work = re.sub(r"\n(?=.)", f"\n{body.indent}", f"\n{margin}{body.text[guard.end_byte : end].strip()}")
    return guard.start_byte, end, f"if ({condition}) {{{work}\n{margin}}}"


def operands(body: KernelBody, node: Node, operator: str) -> list[Node]:
    if body.field(node, "operator") != operator:
        return [node]
    return [each for part in children(node) for each in operands(body, part, operator)]


def _bounded_index(body: KernelBody, test: Node, operator: str) -> str | None:
    index, varying = body.field(test, "left"), thread_dependents(body)
    is_bound = body.field(test, "operator") == operator and body.types.get(index) in INTEGERS and is_pure(test)
    return index if is_bound and index in varying and not names_in(body.field(test, "right")) & varying else None


def _leading_bounds(body: KernelBody, tests: list[Node]) -> int:
    """How many of the first tests bound one index each."""
    indices = [_bounded_index(body, each, ">=") for each in tests]
    return next((at for at, index in enumerate(indices) if not index or index in indices[:at]), len(tests))


def _is_index_declaration(body: KernelBody, node: Node) -> bool:
    return any(is_thread_index(body.field(children(node)[-1], "value"), axis) for axis in AXES)


def _guard(body: KernelBody, tests: list[Node]) -> str:
    return f"if ({' || '.join(map(body.of, tests))}) return;"
