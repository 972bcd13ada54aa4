"""The normal form's rules for expressions. Each gives a node's new text, with the same meaning, or None."""

import re
from functools import lru_cache

from tree_sitter import Node

from kopt_daemon.search.tuner.body import BUILTIN, INTEGERS, KernelBody, ancestors, children, mentions, type_name
from kopt_daemon.search.tuner.effects import WRITES, is_pure, names_in, root_name, target_of, thread_dependents
from kopt_daemon.search.tuner.statement_rules import negated
from kopt_daemon.source.text.brackets import replace_names, split_list

_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}
_PRECEDENCE = {
    **dict.fromkeys(("*", "/", "%"), 3),
    **dict.fromkeys(("+", "-"), 2),
    **dict.fromkeys(_MIRRORED, 1),
    **dict.fromkeys(("&&", "||"), 0),
}
"""Only what every reader knows: parentheses around the other operators, and between `&&` and `||`, stay."""
_WHOLE = ("init_declarator", "condition_clause", "subscript_argument_list", "assignment_expression", "for_statement")
_POSTFIX = ("field_expression", "subscript_expression", "call_expression", "parenthesized_expression", "number_literal")
_SPACED = ("binary_expression", "assignment_expression", "conditional_expression", "init_declarator")
_ARITHMETIC = re.compile(r"(?:[\w\s.*/%()]|\+(?!\+)|-(?![->])|_cast<[\w: ]+>)+")
_LONGEST_JOINED = 100


def spacing(body: KernelBody, node: Node) -> str | None:
    """One space around an operator, none inside brackets, and no comment or line break unless the text is long."""
    if node.type == "init_declarator" and node.child_count == 2:
        return None
    parts = [body.of(each) for each in node.children if each.type != "comment"]
    text = (" " if node.type in _SPACED else "").join(", " if each == "," else each for each in parts)
    merges = node.type not in _SPACED and re.search(r"\+\+\+|---|^(\+\+|--|&&)", text) and node.type not in WRITES
    return None if merges or len(text) > _LONGEST_JOINED or "constexpr" in parts or ";" in text[:-1] else text


def drop_parentheses(body: KernelBody, node: Node) -> str | None:
    inner, outer = children(node)[0], node.parent
    if outer is None or outer.type in ("sizeof_expression", "do_statement", "decltype"):
        return None
    if inner.type in _POSTFIX or body.of(inner) in body.types:
        return body.of(inner)
    if inner.type in ("comma_expression", "compound_statement", *WRITES):
        return None
    own, around = body.field(inner, "operator"), body.field(outer, "operator")
    if outer.type in _WHOLE and outer.child_by_field_name("left") != node:
        return body.of(inner)
    if outer.type in _SPACED and inner.type in ("cast_expression", "unary_expression", "pointer_expression"):
        return body.of(inner)
    if inner.type != "binary_expression" or own not in _PRECEDENCE or outer.type not in _SPACED:
        return None
    gap = _PRECEDENCE[own] - (-1 if outer.type == "conditional_expression" else _PRECEDENCE.get(around, 9))
    if own in _MIRRORED and around in _MIRRORED:
        return None
    is_left = children(outer)[0] == node
    return body.of(inner) if gap > 0 or (gap == 0 and (own == around if around in ("&&", "||") else is_left)) else None


def c_style_cast(body: KernelBody, node: Node) -> str | None:
    """`static_cast<int>(x)` and `int(x)` become `(int)(x)`."""
    function, arguments = body.field(node, "function"), children(node)[-1]
    kind = named[1] if (named := re.fullmatch(r"static_cast\s*<(.+)>", function)) else function
    is_operand = node.parent and node.parent.type in _POSTFIX[:3]
    is_cast = type_name(kind) in INTEGERS and len(children(arguments)) == 1
    return f"({kind}){body.of(arguments)}" if is_cast and not is_operand else None


def drop_cast(body: KernelBody, node: Node) -> str | None:
    """Drops an integer cast that changes nothing, or that the language would make anyway."""
    written, value, outer = body.field(node, "type"), children(node)[-1], node.parent
    if written in body.types:  # The parser took `(i) * n` for a cast.
        return f"{written} {body.of(value)}"
    kind, own = type_name(written), body.type_of(value)
    if kind not in INTEGERS or outer is None:
        return None
    # Of `(size_t)a * (size_t)b`, the first cast must stay for the second to go.
    others = (each for each in children(outer) if each.end_byte <= node.start_byte or each.type != "cast_expression")
    sides = [body.type_of(each) for each in others]
    widens = own in INTEGERS and INTEGERS.index(own) <= INTEGERS.index(kind)
    whole = next(
        each for each in ancestors(node) if each.type != "binary_expression" or each.children[1].type not in "+-*"
    )
    target = body.types.get(body.field(whole, "declarator")) if whole.type == "init_declarator" else None
    # Sums and products that end in 32 bits are the same whether their terms are signed or not.
    wraps_alike = {target, body.type_of(children(whole)[-1])} <= set(INTEGERS[:2]) and (kind, own) == INTEGERS[:2]
    is_implicit = (
        (outer == whole and target == kind)
        or (widens and outer.type == "subscript_argument_list" and kind in INTEGERS[2:])
        or (widens and _PRECEDENCE.get(body.field(outer, "operator"), 0) > 0 and sides == [kind])
    )
    return body.of(value) if own == kind or wraps_alike or is_implicit else None


def subscript(body: KernelBody, node: Node) -> str | None:
    """`*(p + i)` becomes `p[i]`."""
    inner = children(node)[0]
    if body.field(node, "operator") != "*" or inner.type != "parenthesized_expression":
        return None
    terms = children(inner)
    while body.field(terms[0], "operator") == "+":
        terms[:1] = children(terms[0])
    pointers = [each for each in terms if each.type == "identifier" and body.type_of(each).endswith("*")]
    offsets = [each for each in terms if each not in pointers]
    # Offsets of mixed types would be converted to one before they are added.
    kinds = {body.type_of(each) for each in offsets}
    if len(pointers) != 1 or not offsets or (len(offsets) > 1 and len(kinds) > 1 and not kinds & set(INTEGERS[2:])):
        return None
    return f"{body.of(pointers[0])}[{' + '.join(map(body.of, offsets))}]"


def compound_assignment(body: KernelBody, node: Node) -> str | None:
    """`s = s + x` and `s = x + s` become `s += x`. A struct may have the one operator and not the other."""
    target, value = children(node)[0], children(node)[-1]
    operator, sides = body.field(value, "operator"), [body.of(each) for each in children(value)]
    if body.field(node, "operator") != "=" or value.type != "binary_expression" or not _is_number(body, target):
        return None
    if operator in ("+", "*") and sides[1] == body.of(target):
        sides.reverse()
    is_update = operator in ("+", "-", "*", "/", "<<", ">>") and sides[0] == body.of(target)
    return f"{sides[0]} {operator}= {sides[1]}" if is_update and not re.search(r"\+\+|--", sides[1]) else None


def increment(body: KernelBody, node: Node) -> str | None:
    """Where its value is unused, a step of one is `++i` in a loop's header and `i += 1` in a statement."""
    outer, operator, target = node.parent, body.field(node, "operator"), target_of(node)
    by_one = operator in ("++", "--") or (operator in ("+=", "-=") and body.field(node, "right") == "1")
    if not by_one or outer is None or not _is_number(body, target):
        return None
    if outer.child_by_field_name("update") == node:
        return f"{operator[0] * 2}{body.of(target)}"
    return f"{body.of(target)} {operator[0]}= 1" if outer.type == "expression_statement" else None


def _is_number(body: KernelBody, target: Node) -> bool:
    kind = body.type_of(target)
    return is_pure(target) and (kind in body.generics or kind in (*INTEGERS, "float", "double", "half", "__half"))


def orient_comparison(body: KernelBody, node: Node) -> str | None:
    """`n > i` becomes `i < n`: the left side has the loop's counter, or else what differs between threads."""
    operator, outer = body.field(node, "operator"), node.parent
    if operator not in _MIRRORED or outer is None or not is_pure(node):
        return None
    left, right = map(body.of, children(node))
    update = outer.child_by_field_name("update")
    varying = {root_name(body, update)} if update else thread_dependents(body)
    is_reversed = names_in(right) & varying and not names_in(left) & varying
    is_chain = any(body.field(each, "operator") in _MIRRORED for each in children(node))
    return f"{right} {_MIRRORED[operator]} {left}" if is_reversed and not is_chain else None


def push_negation(body: KernelBody, node: Node) -> str | None:
    """`!(i < n)` becomes `i >= n`."""
    inner = children(node)[0]
    if body.field(node, "operator") != "!" or inner.type != "parenthesized_expression":
        return None
    is_test = _PRECEDENCE.get(body.field(children(inner)[0], "operator")) in (0, 1)
    return text if is_test and "!" not in (text := negated(body, inner)).replace("!=", "") else None


def inline_helper(body: KernelBody, node: Node) -> str | None:
    """Inlines a function or macro that only computes an index."""
    is_call = node.type == "call_expression"
    found = find_helper(body.helpers, body.field(node, "function") if is_call else body.of(node))
    if found is None or (found["parameters"] is not None) != is_call or not _ARITHMETIC.fullmatch(found["value"]):
        return None
    arguments = children(children(node)[-1]) if is_call else []
    parameters = [each.rpartition(" ") for each in split_list(found["parameters"] or "") if each != "void"]
    if len(arguments) != len(parameters):
        return None
    pairs = list(zip(parameters, map(body.of, arguments), strict=True))
    if (result := found.groupdict().get("result")) is None:
        is_index = BUILTIN.search(found["value"]) or any(
            each.type == "subscript_argument_list" for each in ancestors(node)
        )
        values = {name: argument for (_, _, name), argument in pairs}
        return (
            replace_names(found["value"].strip(), values) if is_index and (is_call or "." in found["value"]) else None
        )
    kinds = {type_name(each) for each in (result, *(kind for kind, _, _ in parameters))}
    values = {name: f"(({type_name(kind)})({argument}))" for (kind, _, name), argument in pairs}
    is_hidden = (names_in(found["value"]) - values.keys()) & body.types.keys()
    if is_hidden or not kinds <= set(INTEGERS) or not all(is_pure(each) for each in arguments):
        return None
    return f"(({type_name(result)})({replace_names(found['value'], values)}))"


@lru_cache(maxsize=1024)
def find_helper(helpers: str, name: str) -> re.Match[str] | None:
    """The definition of a one-line macro, or of a function that is one `return`, if the name has no other."""
    if not name.isidentifier() or not re.search(rf"define\s+{name}\b|\s{name}\s*\(", helpers):
        return None
    macro = rf"(?m)#\s*define\s+{name}(?:\((?P<parameters>[^()]*)\)|[ \t])(?P<value>.+)$"
    signature = rf"(?<![\w: ])(?P<result>[\w: ]+)\s{name}\s*\((?P<parameters>[^()]*)\)"
    function = rf"{signature}\s*\{{\s*return\b\s*(?P<value>[^;]+);\s*\}}"
    found = re.search(macro, helpers) or re.search(function, helpers)
    definitions = re.findall(rf"define\s+{name}\b|\w\s+{name}\s*\([^;{{}}]*\)\s*\{{", helpers)
    return found if found and len(definitions) == 1 and not mentions(found["value"], name) else None
