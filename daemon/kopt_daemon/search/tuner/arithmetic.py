"""Cheaper arithmetic that is off by a rounding or two at most: products for powers and quotients, and no stray doubles.

These rewrite single expressions, so they work on a function as its author wrote it, and on its helpers too.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, lru_cache

from tree_sitter import Node

from kopt_daemon.core.base import closure
from kopt_daemon.search.tuner.body import (
    LOOPS,
    KernelBody,
    ancestors,
    children,
    field_of,
    replacing,
    text_of,
    type_name,
)
from kopt_daemon.search.tuner.draft import KernelDraft
from kopt_daemon.search.tuner.effects import (
    WRITES,
    names_in,
    root_name,
    target_of,
    thread_dependents,
    varying_in,
)
from kopt_daemon.search.tuner.number_types import (
    ARITHMETIC,
    MATH,
    ROUNDING,
    SELECTING,
    TO_FLOAT,
    NumberTypes,
    Precision,
    arguments_of,
    unwrapped,
)
from kopt_daemon.source.text.lines import Replacement
from kopt_daemon.source.text.syntax import descendants

_POWERS = {
    2.0: "{x} * {x}",
    3.0: "{x} * {x} * {x}",
    -1.0: "1 / {x}",
    -2.0: "1 / ({x} * {x})",
    1.5: "{x} * sqrt({x})",
    -1.5: "rsqrt({x}) * rsqrt({x}) * rsqrt({x})",
}
_POWER_HELPERS = {2.0: "square", 3.0: "cube", -1.0: "inverse", -2.0: "inverse_square"}
_POWER_HELPERS |= {1.5: "sqrt_cubed", -1.5: "rsqrt_cubed"}
_INTEGER_POWERS = range(3, 15)
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}
_EXPONENTIALS = {2.0: "exp2", 10.0: "exp10"}
_POSTFIX = ("identifier", "number_literal", "subscript_expression", "field_expression", "parenthesized_expression")
_NORMAL_FLOATS = (1.2e-38, 3.4e38)
_TO_INTEGER = re.compile(r"__(float|double)(2u?(int|ll)|_as_)|\bl{1,2}(rint|round)f?$")
_SHUFFLE = re.compile(r"__shfl\w*")


def _value(node: Node) -> float | None:
    try:
        return float(re.sub(r"\s|[fF]$", "", text_of(unwrapped(node))))
    except ValueError:
        return None


def _math(types: NumberTypes, node: Node) -> re.Match[str] | None:
    name = field_of(node, "function") if node.type == "call_expression" else ""
    return None if types.is_own(name) else MATH.fullmatch(name)


def _converted(draft: KernelDraft, node: Node, kind: str) -> str:
    text = draft.body.of(unwrapped(node))
    if draft.types.of(node) == kind:
        return text
    return f"({kind}){text}" if _is_postfix(unwrapped(node)) else f"({kind})({text})"


def _is_postfix(node: Node) -> bool:
    return node.type in _POSTFIX


def multiply_powers(draft: KernelDraft, _choice: str) -> KernelDraft | None:
    """`pow` takes dozens of instructions whatever its exponent. Powers inside a power's arguments go first."""
    start = draft
    while found := _innermost_powers(draft):
        draft = found
    return None if draft is start else draft


def _innermost_powers(draft: KernelDraft) -> KernelDraft | None:
    declared = draft

    @cache
    def declare(wanted: str, template: str, **values: str) -> str:
        nonlocal declared
        declared, helper = declared.with_declaration(
            wanted, lambda name: draft.body.helper(template, name=name, type=draft.generic, **values)
        )
        return helper

    edits: list[Replacement] = []
    for call in reversed(draft.body.find("call_expression")):
        if not (edits and edits[-1][0] < call.end_byte) and (text := _power(draft, call, declare)):
            edits.append(replacing(call, text))
    return declared.edited(*edits) if edits else None


def _power(draft: KernelDraft, call: Node, declare: Callable[..., str]) -> str | None:
    """What replaces the call. `declare` gives the name of a helper, which it adds."""
    types, arguments = draft.types, arguments_of(call)
    math = _math(types, call)
    if not math or math[1] != "pow" or len(arguments) != 2 or not (kind := types.of(call)):
        return None
    base, exponent = arguments
    if _value(base) is not None and _value(exponent) is not None:
        return None  # The compiler folds it.
    if types.precision(base) is Precision.FLOAT and _ends_in_float(draft, _whole_double(types, call)):
        kind = types.of(base)
    suffix = "f" if kind == "float" else ""
    if function := _EXPONENTIALS.get(_value(base) or 0):
        if function == "exp2" and types.precision(exponent) is Precision.INTEGER and kind in ("float", "double"):
            return f"ldexp{suffix}(1.0{suffix}, {draft.body.of(exponent)})"
        # These may be a rounding off where pow is exact, as it is for an integer.
        if not (types.is_real(exponent) and _stays_real(draft, call)):
            return None
        return f"{function}{suffix}({_converted(draft, exponent, kind)})"
    power, operand = _value(exponent) or 0, _converted(draft, base, kind)
    if power not in (2, 3, 4, 0.5) and not _stays_real(draft, call):
        return None
    if function := _ROOTS.get(power):
        return f"{function}{suffix}({operand})"
    if power not in _POWERS:
        if abs(power) not in _INTEGER_POWERS:
            return None
        helper = declare("power", "integer_power")
        product = f"{helper}<{abs(power):.0f}>({operand})"
        return product if power > 0 else f"(1 / {product})"
    if power in (2, 3) and operand.isidentifier() and not types.is_own(operand):
        product = _POWERS[power].format(x=operand)
        is_operand = call.parent and call.parent.type.endswith("_expression") and call.parent.type not in WRITES
        is_term = call.parent and call.parent.type == "binary_expression" and field_of(call.parent, "operator") in "+-"
        return f"({product})" if is_operand and not is_term else product
    formula = _POWERS[power].format(x="x")
    helper = declare(_POWER_HELPERS[power], "power", formula=formula)
    return f"{helper}({operand})"


def narrow_literals(draft: KernelDraft, _choice: str) -> KernelDraft | None:
    """In `y = 0.5 * exp(-2.0 * x)`, the literals alone make the products and the `exp` double."""
    types, edits = draft.types, []
    doubles = (each for each in draft.body.find(*_CONTINUING, "number_literal", "identifier"))
    for whole in doubles:
        if types.precision(whole) is not Precision.DOUBLE or _whole_double(types, whole) != whole:
            continue
        constants, kind = _double_constants(types, whole), _ends_in_float(draft, whole)
        is_update = whole.parent and field_of(whole.parent, "operator") in ("*=", "/=", "+=", "-=")
        variables = (each for each in descendants(whole, "identifier") if not types.is_constant(each))
        if constants and kind and (is_update or any(map(types.of, variables))):
            edits += [replacing(each, _narrowed(text_of(each), kind)) for each in constants]
    return draft.edited(*edits) if edits else None


_CONTINUING = (
    "parenthesized_expression",
    "unary_expression",
    "binary_expression",
    "conditional_expression",
    "call_expression",
)


def _operands(types: NumberTypes, node: Node) -> list[Node]:
    """Those whose types decide the expression's."""
    match node.type:
        case "parenthesized_expression":
            return children(node)
        case "unary_expression" | "binary_expression" if field_of(node, "operator") in ARITHMETIC:
            return children(node)
        case "conditional_expression":
            return children(node)[1:]
        case "call_expression":
            math, name = _math(types, node), field_of(node, "function")
            is_generic = (math and not math[2]) or (SELECTING.fullmatch(name) and not types.is_own(name))
            return arguments_of(node) if is_generic else []
    return []


def _user(node: Node) -> Node:
    """The expression or statement that takes the node's value."""
    return next(each for each in ancestors(node) if each.type != "argument_list")


def _whole_double(types: NumberTypes, node: Node) -> Node:
    return _whole_double(types, _user(node)) if node in _operands(types, _user(node)) else node


def _double_constants(types: NumberTypes, node: Node) -> list[Node] | None:
    """The constants that make the expression double. None if anything else does."""
    if (precision := types.precision(node)) is not Precision.DOUBLE:
        return [] if precision else None
    if types.is_constant(node):
        value = abs(_value(node) or 1)
        return [node] if _NORMAL_FLOATS[0] < value < _NORMAL_FLOATS[1] else None
    operands = _operands(types, node)
    found = [_double_constants(types, each) for each in operands]
    if not operands or None in found:
        return None
    # An integer argument makes a call of the math library double too.
    promoted = [each for each in operands if node.type == "call_expression" and re.fullmatch(r"-?\d+", text_of(each))]
    return [*(each for part in found for each in part or ()), *promoted]


def _narrowed(constant: str, kind: str) -> str:
    if kind != "float":
        return f"{kind}({constant})"
    if constant.isidentifier():
        return f"(float){constant}"
    return f"{constant}.0f" if re.fullmatch(r"-?\d+", constant) else f"{constant}f"


def _converted_to(draft: KernelDraft, node: Node) -> str:
    """The type that the node's value is assigned, cast, passed or returned as."""
    types, user = draft.types, _user(node)
    match user.type:
        case "init_declarator":
            name = field_of(user, "declarator")
            return draft.body.types.get(name, "") if name.isidentifier() else ""
        case "assignment_expression":
            return types.of(target_of(user)) if node != target_of(user) else ""
        case "cast_expression":
            return types.of(user)
        case "return_statement":
            function = next(each for each in ancestors(user) if each.type.startswith(("function_def", "lambda")))
            return type_name(field_of(function, "type"))
        case "call_expression" if node in arguments_of(user):
            math = _math(types, user)
            if (math and math[2]) or re.match(r"make_float\d|__\w+f$", field_of(user, "function")):
                return "float"
            return types.cast_by(user) or types.parameter(user, arguments_of(user).index(node))
    return ""


def _ends_in_float(draft: KernelDraft, whole: Node) -> str:
    """The type of no more than single precision, in some instance at least, that the value is rounded to."""
    kind = _converted_to(draft, whole)
    is_narrow = draft.types.precision_of(kind) in (Precision.FLOAT, Precision.EITHER)
    return kind if is_narrow and _stays_real(draft, whole) else ""


def _stays_real(draft: KernelDraft, value: Node | str) -> bool:
    """Whether the value is never made an integer or tested for equality, where one rounding could be a whole step."""
    known = _known_real(draft.types)
    sources: dict[Node | str, list[Node | str]] = defaultdict(list)
    pending, rounded = [value], []
    while pending:
        if (each := pending.pop()) in known:
            rounded += [] if known[each] else [each]
            continue
        onward = _onward(draft, each) if isinstance(each, Node) else _reads(draft.body).get(each, [])
        known[each] = onward is not None
        rounded += [each] if onward is None else []
        for user in onward or ():
            sources[user].append(each)
            pending.append(user)
    known |= dict.fromkeys(closure(rounded, sources.__getitem__), False)
    return known[value]


@lru_cache(maxsize=8)
def _known_real(_types: NumberTypes) -> dict[Node | str, bool]:
    """What `_stays_real` has found for one draft, so that each value is followed once."""
    return {}


@lru_cache(maxsize=8)
def _reads(body: KernelBody) -> dict[str, list[Node]]:
    """By the place that is read."""
    reads = defaultdict(list)
    for use in body.find("identifier", "field_expression", "subscript_expression"):
        outer = _user(use)
        is_part = outer.type in ("field_expression", "subscript_expression", "pointer_expression")
        is_declared = outer.type.endswith(("declaration", "declarator")) and outer.child_by_field_name("value") != use
        is_target = outer.type in WRITES and target_of(outer) == use
        if not (is_part or is_declared or is_target):
            reads[_place(use)].append(use)
    return reads


def _place(node: Node) -> str:
    """A variable, an array or a member, whichever element it is."""
    return re.sub(r"\[.*\]|[\s*]", "", text_of(node))


def _onward(draft: KernelDraft, node: Node) -> list[Node | str] | None:
    """The expressions and variables that a real value goes into. None if it may become an integer."""
    types, user = draft.types, _user(node)
    operator, name = field_of(user, "operator"), field_of(user, "function")
    if node in _operands(types, user) or _math(types, user) or TO_FLOAT.fullmatch(name) or _SHUFFLE.fullmatch(name):
        return [user]
    if user.type == "call_expression" and types.keeps_type(user):
        return [user]
    if operator in ("<", "<=", ">", ">=") or user.type == "expression_statement":
        return []
    if operator in ("==", "!="):
        return [] if 0 in map(_value, children(user)) else None
    is_rounded = ROUNDING.fullmatch(name) or _TO_INTEGER.search(name) or user.type == "subscript_argument_list"
    if is_rounded or types.precision_of(_converted_to(draft, node)) is Precision.INTEGER:
        return None
    if user.type == "init_declarator":
        return [field_of(user, "declarator")]
    if user.type == "assignment_expression":
        return [user, _place(target_of(user))]
    if user.type == "call_expression" and not types.cast_by(user):
        return None if types.precision(user) is Precision.INTEGER else [user] if types.is_real(user) else []
    return [user] if user.type.endswith("_expression") else []


RECIPROCALS = ("in loops", "throughout")


def multiply_by_reciprocals(draft: KernelDraft, choice: str) -> KernelDraft | None:
    """`x / d` becomes `x * (1 / d)` where the compiler can then divide once for many uses, and `x / sqrt(d)` becomes
    `x * rsqrt(d)`. A quotient takes about ten instructions, and a square root as many again."""
    body, types = draft.body, draft.types
    found = body.find("binary_expression", "assignment_expression")
    quotients = [each for each in found if field_of(each, "operator") in ("/", "/=")]
    counts = Counter(text_of(unwrapped(children(each)[-1])) for each in quotients)
    edits: list[Replacement] = []
    for quotient in quotients:
        dividend, divisor = children(quotient)
        kind = max(types.of(dividend), types.of(divisor), key=types.precision_of)
        is_known = types.precision(dividend) and types.precision(divisor)
        is_real = types.precision_of(kind) >= Precision.FLOAT
        is_wanted = choice != "in loops" or any(each.type in LOOPS for each in ancestors(quotient))
        if not (is_known and is_real and is_wanted and _stays_real(draft, quotient)):
            continue
        if quotient.type == "assignment_expression" and not (
            types.is_real(dividend) and _stays_real(draft, _place(dividend))
        ):
            continue
        sign = next(each for each in quotient.children if each.type in ("/", "/="))
        times, inner = replacing(sign, sign.type.replace("/", "*")), unwrapped(divisor)
        is_one = _value(dividend) == 1 and sign.type == "/"
        if (root := _math(types, inner)) and root[1] == "sqrt" and types.precision(inner) >= types.precision(dividend):
            if types.is_real(arguments_of(inner)[0]) or root[2]:
                edits.append((dividend.start_byte, divisor.start_byte, "") if is_one else times)
                edits.append(replacing(children(inner)[0], f"rsqrt{root[2]}"))
        elif not is_one and _has_reciprocal(types, inner) and _is_reused(draft, quotient, counts[text_of(inner)]):
            one = {"float": "1.0f", "double": "1.0"}.get(kind) or ("1" if types.of(divisor) == kind else f"{kind}(1)")
            opening, end = f"({one} / ", ")"
            if sign.type == "/=":
                opening, end = (f"{one} / ", "") if _is_postfix(divisor) else (f"{one} / (", ")")
            low, high = divisor.byte_range
            edits += [times, (low, low, opening), (high, high, end)]
    return draft.edited(*edits) if edits else None


def _has_reciprocal(types: NumberTypes, divisor: Node) -> bool:
    """A real variable may be subnormal, as a sum of tiny weights is. Its reciprocal then overflows."""
    value = abs(_value(divisor) or 0)
    return types.precision(divisor) is Precision.INTEGER or _NORMAL_FLOATS[0] < value < 1 / _NORMAL_FLOATS[0]


@lru_cache(maxsize=32)
def _varying(body: KernelBody, loop: Node | None) -> set[str]:
    if loop:
        return varying_in(body, loop) | {root_name(body, target_of(each)) for each in descendants(loop, *WRITES)}
    if "__global__" in body.text[: body.block.start_byte]:
        return {*thread_dependents(body), *(root_name(body, target_of(each)) for each in body.find(*WRITES))}
    return set(body.types)


def _is_reused(draft: KernelDraft, quotient: Node, count: int) -> bool:
    """Whether one reciprocal would serve several quotients: of a loop's turns, of a thread's items, or in the text."""
    body, (dividend, divisor) = draft.body, children(quotient)
    if (value := _value(divisor)) is not None and (not value or abs(value).hex().startswith("0x1.0000000000000p")):
        return False  # The compiler multiplies by a power of two's reciprocal itself.
    calls = descendants(divisor, "call_expression", *WRITES)
    if not all(_math(draft.types, each) or draft.types.cast_by(each) for each in calls):
        return False
    varying = _varying(body, next((each for each in ancestors(quotient) if each.type in LOOPS), None))
    is_varying = bool(names_in(text_of(dividend)) & varying)
    return (count > 1 and bool(names_in(text_of(divisor)) & varying)) or (
        is_varying and not names_in(text_of(divisor)) & varying
    )
