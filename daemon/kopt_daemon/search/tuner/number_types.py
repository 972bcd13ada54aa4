"""The types of a function's arithmetic, as far as its text and its helpers show them."""

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from tree_sitter import Node

from kopt_daemon.core.expression import try_evaluate
from kopt_daemon.search.tuner.body import (
    BUILTIN,
    INTEGERS,
    KernelBody,
    children,
    declared_types,
    field_of,
    text_of,
    type_name,
)
from kopt_daemon.source.text.brackets import is_wrapped, replace_names, split_list, without_casts
from kopt_daemon.source.text.syntax import descendants, parse_code

MATH = re.compile(
    r"(?:std)?(?:::)?(r?sqrt|r?cbrt|exp(?:2|10|m1)?|log(?:2|10|1p)?|a?(?:sin|cos|tan)h?|atan2|(?:sin|cos)pi|pow|hypot"
    r"|erfc?|[lt]gamma|fabs|fmax|fmin|fma|copysign)(f?)"
)
ROUNDING = re.compile(r"(?:std)?(?:::)?(floor|ceil|round|trunc|rint|nearbyint|fmod|remainder)(f?)")
SELECTING = re.compile(r"(?:std)?(?:::)?(min|max|abs)")
TO_FLOAT = re.compile(r"__(exp(10)?|log(2|10)?|sin|cos|tan|pow|saturate|fdivide)f|__(half|bfloat16)2float")
ARITHMETIC = ("+", "-", "*", "/")

_NARROW = re.compile(r"bool|(un)?signed (char|short)( int)?|u?(char|short)|short int|u?int(8|16)_t|ulong|intptr_t")
_VECTOR = re.compile(r"(float|double|u?(?:char|short|int|long))[1-4]")
_LIBRARY_DOUBLES = re.compile(r"M_(PI(_[24])?|[12]_PI|E|LN2|LN10|LOG2E|LOG10E|SQRT2|SQRT1_2|2_SQRTPI)")
_MOST_EXPANSIONS = 6
_LONGEST_EXPANSION = 2000


class Precision(IntEnum):
    """In the order of the usual arithmetic conversions."""

    UNKNOWN = 0
    INTEGER = 1
    FLOAT = 2
    EITHER = 3
    """A template's type that is `float` in some instances and `double` in others."""
    DOUBLE = 4


class _Declarations(NamedTuple):
    variables: dict[str, str]
    members: dict[str, dict[str, str]]
    """By their struct's name."""
    functions: dict[str, list[Node]]
    aliases: dict[str, str]
    macros: dict[str, tuple[str | None, str]]
    """The parameters, if it has any, and the value."""

    def with_inner(self, inner: "_Declarations") -> "_Declarations":
        return _Declarations(
            self.variables,
            self.members | inner.members,
            inner.functions | self.functions,
            self.aliases | inner.aliases,
            self.macros | inner.macros,
        )


def arguments_of(call: Node) -> list[Node]:
    return children(children(call)[-1])


def _callee(call: Node) -> str:
    """Its name, without template arguments that are numbers."""
    return re.sub(r"<[\d, ]+>$", "", field_of(call, "function"))


def unwrapped(node: Node) -> Node:
    return unwrapped(children(node)[0]) if node.type == "parenthesized_expression" else node


@lru_cache(maxsize=1024)
def expression(text: str) -> Node | None:
    root = parse_code(f"int v = {text};")
    declarator = None if root.has_error else next(descendants(root, "init_declarator"), None)
    return declarator and declarator.child_by_field_name("value")


@lru_cache(maxsize=16)
def _declarations(code: str) -> _Declarations:
    root = parse_code(code)
    outside = (each for each in descendants(root, "declaration") if each.parent and "statement" not in each.parent.type)
    functions: dict[str, list[Node]] = {}
    for function in descendants(root, "function_definition"):
        if named := next(descendants(function, "function_declarator"), None):
            functions.setdefault(field_of(named, "declarator"), []).append(function)
    aliases = [(name, kind) for kind, name in re.findall(r"\btypedef\s+([\w: ]+?)\s+(\w+)\s*;", code)]
    aliases += re.findall(r"\busing\s+(\w+)\s*=\s*([\w: ]+?)\s*;", code)
    macros = re.finditer(r"#\s*define\s+(\w+)(?:\(([^()]*)\))?(.*)", code.replace("\\\n", " "))
    return _Declarations(
        declared_types(outside),
        {
            name: declared_types(each for each in children(fields) if each.type == "field_declaration")
            for struct in descendants(root, "struct_specifier", "class_specifier")
            if (fields := struct.child_by_field_name("body"))
            for name in (field_of(struct, "name"), field_of(struct.parent or struct, "declarator"))
            if name
        },
        functions,
        {name: kind if dict(aliases)[name] == dict(aliases[::-1])[name] else "" for name, kind in aliases},
        {each[1]: (each[2], each[3].strip()) for each in macros},
    )


class NumberTypes:
    def __init__(self, body: KernelBody, instances: Mapping[str, frozenset[str]], added: str = "") -> None:
        """`instances` has the types that each of the function's template parameters stands for. `added` is more
        helpers."""
        self._body, self._instances = body, instances
        self._known = _declarations(body.helpers).with_inner(_declarations(f"{added}\n{body.text}"))
        self._types: dict[tuple[Node, int], str] = {}
        self._precisions: dict[str, Precision] = {}

    def precision(self, node: Node | None) -> Precision:
        return self.precision_of(self.of(node))

    def is_real(self, node: Node | None) -> bool:
        return self.precision(node) >= Precision.FLOAT

    def precision_of(self, kind: str) -> Precision:
        if kind not in self._precisions:
            self._precisions[kind] = self._precision_in_instances(kind)
        return self._precisions[kind]

    def _precision_in_instances(self, kind: str) -> Precision:
        found = {self._precision(self._resolved(each)) for each in self._instances.get(self._resolved(kind), [kind])}
        if len(found) == 1:
            return found.pop()
        return Precision.EITHER if found == {Precision.FLOAT, Precision.DOUBLE} else Precision.UNKNOWN

    def is_number(self, kind: str) -> bool:
        """Whether it is an integer, a float or a double in every instance."""
        return all(map(self.precision_of, self._instances.get(self._resolved(kind), [kind])))

    def built_in(self, kind: str) -> str:
        """The type behind an alias, or behind a template's parameter that has the same in all instances."""
        found = {self._resolved(each) for each in self._instances.get(self._resolved(kind), [kind])}
        return found.pop() if len(found) == 1 else ""

    def of(self, node: Node | None, depth: int = 0) -> str:
        """An alias keeps its name, since another build may give it another type. Empty where it is not known."""
        if node is None or depth > _MOST_EXPANSIONS:
            return ""
        if (node, depth) not in self._types:
            self._types[node, depth] = self._of_node(node, depth)
        return self._types[node, depth]

    def _of_node(self, node: Node, depth: int) -> str:
        text, parts, operator = text_of(node), children(node), field_of(node, "operator")
        match node.type:
            case "identifier":
                return self._of_name(text, depth)
            case "number_literal" if re.fullmatch(r"[-+]?(0[xX][\da-fA-F]+|\d+)[uUlL]*", text):
                return "int"
            case "number_literal":
                return "float" if text[-1] in "fF" else "" if text[-1] in "lL" else "double"
            case "field_expression":
                struct = self.built_in(self.of(parts[0], depth).rstrip("*")).removeprefix("struct ")
                vector = _VECTOR.fullmatch(struct)
                member = self._known.members.get(struct, {}).get(text_of(parts[-1]), "")
                return "unsigned" if BUILTIN.fullmatch(text) else vector[1] if vector else member
            case "parenthesized_expression":
                return self.of(parts[0], depth)
            case "cast_expression":
                return self._cast(text_of(parts[0]))
            case "pointer_expression" if operator == "&":
                return kind + "*" if (kind := self.of(parts[0], depth)) else ""
            case "subscript_expression" | "pointer_expression":
                return kind[:-1] if (kind := self.of(parts[0], depth)).endswith("*") else ""
            case "conditional_expression":
                return self._common(parts[1:], depth)
            case "binary_expression" if operator in "+-" and (kind := self.of(parts[0], depth)).endswith("*"):
                return kind if self.precision(parts[1]) is Precision.INTEGER else ""
            case "unary_expression" | "binary_expression":
                if operator in ARITHMETIC:
                    return self._common(parts, depth)
                return "int" if self._common(parts, depth) else ""
            case "call_expression":
                return self._of_call(node, depth)
        return ""

    def cast_by(self, call: Node) -> str:
        """The type of `static_cast<float>(x)` or `float(x)`. Empty for any other call."""
        name = field_of(call, "function")
        named = re.fullmatch(r"\w+_cast\s*<(.+)>", name)
        return self._cast(named[1]) if named else name if self.precision_of(name) else ""

    def parameter(self, call: Node, index: int) -> str:
        """The type of a helper's parameter."""
        found = self._known.functions.get(_callee(call), [])
        listed = children(next(descendants(found[0], "parameter_list"))) if len(found) == 1 else []
        return next(iter(declared_types(listed[index : index + 1]).values()), "")

    def keeps_type(self, call: Node) -> bool:
        """Whether it calls a template such as `T square(T x)`."""
        found = self._known.functions.get(_callee(call), [])
        if len(found) != 1 or not found[0].parent or len(arguments_of(call)) != 1:
            return False
        kind = type_name(field_of(found[0], "type"))
        is_open = re.search(rf"\b(typename|class) {re.escape(kind)}\b", field_of(found[0].parent, "parameters"))
        return bool(is_open) and self.parameter(call, 0) == kind

    def result(self, name: str) -> str:
        """The type that a helper returns."""
        found = self._known.functions.get(name, [])
        kinds = {type_name(field_of(each, "type")) for each in found}
        is_plain = all(
            field_of(each, "declarator")[0] not in "*&" and each.parent and each.parent.type != "template_declaration"
            for each in found
        )
        return kinds.pop() if len(kinds) == 1 and is_plain else ""

    def value(self, text: str) -> int | None:
        """That of an integer constant, the largest if it differs between instances."""
        constants = re.findall(r"\bconst(?:expr)?\s[\w ]*?(\w+)\s*=([^;,{]+)[;,]", self._body.helpers + self._body.text)
        values = {name: f"({value})" for name, value in constants}
        values |= {name: value for name, (parameters, value) in self._known.macros.items() if parameters is None}
        values |= {name: max(each, key=lambda at: (len(at), at)) for name, each in self._instances.items()}
        for _ in range(_MOST_EXPANSIONS):
            text = replace_names(text, values)[:_LONGEST_EXPANSION]
        number = try_evaluate(without_casts(text))
        return int(number) if number is not None and number == int(number) else None

    def is_own(self, name: str) -> bool:
        """Whether the project defines a function or macro of this name, which hides the library's."""
        return name in self._known.functions or name in self._known.macros

    def is_constant(self, node: Node) -> bool:
        """Whether it is a number, or a macro for one."""
        return node.type == "number_literal" or (
            node.type == "identifier"
            and bool(_LIBRARY_DOUBLES.fullmatch(text_of(node)) or self._is_number_macro(text_of(node)))
        )

    def _is_number_macro(self, name: str) -> bool:
        value = expression(self._known.macros.get(name, (None, ""))[1])
        return value is not None and not any(descendants(value, "identifier"))

    def _cast(self, written: str) -> str:
        return type_name(written.replace("*", " ")) + "*" * written.count("*")

    def _resolved(self, kind: str) -> str:
        for _ in range(_MOST_EXPANSIONS):
            kind = type_name(self._known.aliases.get(kind) or self._known.macros.get(kind, (None, kind))[1])
        return kind

    def _precision(self, kind: str) -> Precision:
        if kind in INTEGERS or _NARROW.fullmatch(kind):
            return Precision.INTEGER
        return {"float": Precision.FLOAT, "double": Precision.DOUBLE}.get(kind, Precision.UNKNOWN)

    def _common(self, operands: list[Node], depth: int) -> str:
        kinds = [self.of(each, depth) for each in operands]
        if not kinds or not all(map(self.precision_of, kinds)):
            return ""
        return max(kinds, key=lambda kind: (self.precision_of(kind), kind != "float"))

    def _of_name(self, name: str, depth: int) -> str:
        if (kind := self._body.types.get(name)) == "auto":
            values = [each for each in self._body.find("init_declarator") if field_of(each, "declarator") == name]
            return self.of(values[0].child_by_field_name("value"), depth + 1) if len(values) == 1 else ""
        if kind is not None:
            return kind
        if name in self._known.macros:
            return self._of_expansion(self._known.macros[name][1], depth)
        if self._instances.get(name) and all(map(str.isdecimal, self._instances[name])):
            return "int"
        return "double" if _LIBRARY_DOUBLES.fullmatch(name) else self._known.variables.get(name, "")

    def _of_expansion(self, value: str, depth: int) -> str:
        """A macro such as `a + b` has no type of its own, since it binds with what surrounds it."""
        parsed = expression(value)
        is_loose = parsed and parsed.type in ("binary_expression", "conditional_expression") and not is_wrapped(value)
        return "" if is_loose else self.of(parsed, depth + 1)

    def _of_call(self, call: Node, depth: int) -> str:
        name, arguments = field_of(call, "function"), arguments_of(call)
        if cast := self.cast_by(call):
            return cast
        if name in self._known.macros:
            parameters, value = self._known.macros[name]
            given = dict(zip(split_list(parameters or ""), map(text_of, arguments), strict=False))
            expanded = replace_names(value, given) if parameters else f"{value}{field_of(call, 'arguments')}"
            return self._of_expansion(expanded, depth)
        if _callee(call) in self._known.functions:
            return self.of(arguments[0], depth) if self.keeps_type(call) else self.result(name)
        if math := MATH.fullmatch(name) or ROUNDING.fullmatch(name):
            if math[2]:
                return "float"
            common = self._common(arguments, depth)
            has_integer = any(self.precision_of(self.of(each, depth)) is Precision.INTEGER for each in arguments)
            return "double" if common and has_integer else common
        if SELECTING.fullmatch(name):
            return self._common(arguments, depth)
        if name == "__ldg" and arguments:
            return self.of(arguments[0], depth).removesuffix("*")
        return "float" if TO_FLOAT.fullmatch(name) else ""
