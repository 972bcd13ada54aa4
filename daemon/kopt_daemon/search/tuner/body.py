"""One kernel's text as a syntax tree, with the few questions and edits that the transformations share."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

import jinja2
from tree_sitter import Node

from kopt_daemon.core.lexicon import only_code
from kopt_daemon.source.text.brackets import is_wrapped
from kopt_daemon.source.text.lines import Replacement, apply_replacements
from kopt_daemon.source.text.syntax import descendants, parse_code

LOOPS = ("for_statement", "while_statement", "do_statement", "for_range_loop")
COOPERATION = re.compile(r"__sync\w+|__shared__|__shfl\w*|__ballot\w*|__any\w*|__all\w*|\bwmma\b|\bcg::|\.sync\(")
BUILTIN = re.compile(r"\b(threadIdx|blockIdx|blockDim|gridDim)\.([xyz])\b")
INTEGERS = ("int", "unsigned", "long long", "size_t")
"""In the order of the usual arithmetic conversions."""

_SYNONYMS = {
    **dict.fromkeys(("int32_t", "signed", "signed int"), "int"),
    **dict.fromkeys(("unsigned int", "uint", "uint32_t"), "unsigned"),
    **dict.fromkeys(("long", "long int", "long long int", "int64_t", "ptrdiff_t"), "long long"),
    **dict.fromkeys(("unsigned long", "unsigned long long", "uint64_t"), "size_t"),
}
_LITERALS = {r"\d{1,9}": "int", r"\d{1,9}[uU]": "unsigned", r"\d*\.\d*f": "float", r"\d*\.\d*": "double"}


class KernelBody:
    def __init__(self, text: str, helpers: str = "") -> None:
        self.text, self.helpers = text, helpers
        root = parse_code(text)
        self.block = next(descendants(root, "compound_statement"), root)
        understood = self.block.type == "compound_statement" and not self.block.has_error
        self.statements = children(self.block) if understood else []
        """Empty where the parser lost its way, so that no transformation applies."""
        starts = (self._margin(node) for node in self.statements)
        self.indent = next((margin for margin in starts if margin and margin.isspace()), "    ")
        self._found: dict[tuple[str, ...], list[Node]] = {}

    def of(self, node: Node | None) -> str:
        return self.text[node.start_byte : node.end_byte] if node else ""

    def field(self, node: Node, name: str) -> str:
        return self.of(node.child_by_field_name(name))

    def find(self, *types: str) -> list[Node]:
        if types not in self._found:
            self._found[types] = [node for node in self._nodes if not types or node.type in types]
        return list(self._found[types])

    @cached_property
    def _nodes(self) -> list[Node]:
        return [node for statement in self.statements for node in descendants(statement)]

    @cached_property
    def generics(self) -> set[str]:
        """The names that follow `typename` or `class`."""
        return set(re.findall(r"\b(?:typename|class)\s+(\w+)", self.text))

    @cached_property
    def has_jumps(self) -> bool:
        return bool(re.search(r"\b(goto|case)\b", self.text))

    @cached_property
    def guards(self) -> list[Node]:
        """The top-level statements of the form `if (...) return;`."""
        return [node for node in self.statements if self.is_exit(node, "return")]

    def is_exit(self, node: Node, keyword: str) -> bool:
        """Whether the statement is a plain `if` that does nothing but `return` or `continue`."""
        if node.type != "if_statement" or node.child_by_field_name("alternative") or not condition_of(node):
            return False
        return re.sub(r"[\s{}]", "", only_code(self.field(node, "consequence"))) == f"{keyword};"

    @cached_property
    def loops(self) -> list[Node]:
        """The top-level `for` loops."""
        return [node for node in self.statements if node.type == "for_statement"]

    @cached_property
    def declarators(self) -> list[Node]:
        """Those of the top-level declarations."""
        return [each for node in self.statements for each in node.children_by_field_name("declarator")]

    @cached_property
    def named_declarators(self) -> dict[str, Node]:
        """By their text without the initializer."""
        return {self.field(each, "declarator"): each for each in self.declarators}

    @cached_property
    def types(self) -> dict[str, str]:
        """The type of each parameter and variable, with `*` for an array too. Empty if a name has several."""
        kinds, function = ("declaration", "parameter_declaration"), self.block.parent
        if not (function and self.statements):
            return declared_types(descendants(function or self.block, *kinds))
        outside = (each for part in function.children if part != self.block for each in descendants(part, *kinds))
        return declared_types([*outside, *self.find(*kinds)])

    def type_of(self, node: Node | None) -> str:
        """The type of a variable, an element or integer arithmetic. Empty where it is not known."""
        if node is None:
            return ""
        text, parts = self.of(node), children(node)
        match node.type:
            case "identifier" if text in self.types:
                return self.types[text]
            case "identifier":
                return (
                    "int"
                    if re.search(rf"define\s+{text}\s+\d+\s|\bconst(expr)?\s+int\s+{text}\s*=", self.helpers + "\n")
                    else ""
                )
            case "number_literal":
                return next((kind for pattern, kind in _LITERALS.items() if re.fullmatch(pattern, text)), "")
            case "field_expression" if BUILTIN.fullmatch(text):
                return "unsigned"
            case "parenthesized_expression":
                return self.type_of(parts[0])
            case "cast_expression":
                return type_name(self.of(parts[0]))
            case "subscript_expression" if (array := self.type_of(parts[0])).endswith("*"):
                return array[:-1]
            case "binary_expression" if self.field(node, "operator") in "+-*/%":
                kinds = set(map(self.type_of, parts))
                return max(kinds, key=INTEGERS.index) if kinds <= set(INTEGERS) else ""
        return ""

    def pointee(self, parameter: str) -> str | None:
        """The type that a writable pointer parameter points to."""
        pattern = rf"[(,]\s*([\w:<> ]+?)\s*\*\s*(?:(?:const|__restrict__|__restrict)\s+)*{re.escape(parameter)}\s*[,)]"
        declared = re.search(pattern, only_code(self.text[: self.block.start_byte]))
        return declared[1] if declared else None

    def starts_line(self, node: Node) -> bool:
        return not self._margin(node).strip()

    def margin(self, node: Node) -> str:
        line = self._margin(node)
        return line[: len(line) - len(line.lstrip())]

    def excerpt(self, start: int, end: int, edits: Iterable[Replacement] = ()) -> str:
        """Top-level statements with their comments, edited and moved to the left margin."""
        inside = [(low - start, high - start, text) for low, high, text in edits if start <= low and high <= end]
        return apply_replacements(self.text[start:end], inside).strip().replace("\n" + self.indent, "\n")

    def inside(self, statement: Node, margin: str) -> str:
        """A statement, or what its braces hold, to be put at `margin`."""
        brace = statement.type == "compound_statement"
        text = self.text[statement.start_byte + brace : statement.end_byte - brace].strip()
        first = next(iter(statements_of(statement)), statement)
        return text.replace("\n" + self.margin(first), "\n" + margin)

    def above(self, loop: Node, text: str) -> Replacement:
        """The edit that puts statements ahead of a loop, and of its pragma."""
        pragma = loop.prev_named_sibling
        top = pragma.start_byte if pragma and pragma.type == "preproc_call" else loop.start_byte
        return top, top, f"{text}\n{self.margin(loop)}"

    def removing(self, statement: Node) -> Replacement:
        """The edit that takes a statement out, with the space that follows it."""
        return statement.start_byte, len(self.text) - len(self.text[statement.end_byte :].lstrip()), ""

    def renaming(self, old: str, new: str, start: int) -> list[Replacement]:
        uses = (each for each in self.find("identifier") if self.of(each) == old and each.start_byte >= start)
        return [replacing(each, new) for each in uses]

    @property
    def line_end(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    @property
    def end(self) -> int:
        """Where the last statement, and any comment after it, ends."""
        return len(self.text[: self.block.end_byte - 1].rstrip())

    def render(self, template: str, **values: object) -> str:
        """C++ for the kernel's top level. Templates indent with tabs, which become the kernel's own unit."""
        lines = _templates().get_template(f"{template}.cu.j2").render(values).strip().split("\n")
        indented = ["\t" + line if line.strip() else "" for line in lines]
        return re.sub(r"(?m)^\t+", lambda tabs: self.indent * len(tabs[0]), "\n".join(indented)).lstrip()

    def helper(self, template: str, **values: object) -> str:
        """C++ for the file's top level."""
        return self.render(template, **values).replace("\n" + self.indent, "\n")

    def _margin(self, node: Node) -> str:
        return self.text[self.text.rfind("\n", 0, node.start_byte) + 1 : node.start_byte]


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True)


def declared_types(declarations: Iterable[Node]) -> dict[str, str]:
    """The type of each name that they declare, with `*` for an array too. Empty if a name has several."""
    types: dict[str, str] = {}
    for node in declarations:
        for each in node.children_by_field_name("declarator"):
            declarator = (each.child_by_field_name("declarator") if each.type == "init_declarator" else None) or each
            stars = "*" * len(list(descendants(declarator, "pointer_declarator", "array_declarator")))
            name = text_of(next(descendants(each, "identifier", "field_identifier"), None))
            kind = type_name(field_of(node, "type")) + stars
            types[name] = kind if types.get(name, kind) == kind else ""
    return types


def text_of(node: Node | None) -> str:
    """For a node of any tree. Characters beyond ASCII are lost, so `KernelBody.of` is for text that is written back."""
    return node.text.decode() if node and node.text else ""


def field_of(node: Node, name: str) -> str:
    return text_of(node.child_by_field_name(name))


def children(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def statements_of(node: Node) -> list[Node]:
    """What a loop or a branch runs, with or without braces."""
    return children(node) if node.type == "compound_statement" else [node]


def condition_of(node: Node) -> Node | None:
    """That of a plain `if`: not a `constexpr` one, nor one that declares a variable."""
    parts = children(children(node)[0])
    return parts[0] if len(parts) == 1 and parts[0].type != "declaration" and node.children[1].is_named else None


def type_name(written: str) -> str:
    """A type without qualifiers, and an integer type by its name in `INTEGERS`."""
    name = " ".join(re.sub(r"\b(const|constexpr|static|inline|__\w+__)\b|\bstd::", "", written).split())
    return _SYNONYMS.get(name, name)


def bare(text: str) -> str:
    return bare(text[1:-1].strip()) if is_wrapped(text) else text


def ancestors(node: Node) -> Iterator[Node]:
    parent = node.parent
    while parent:
        yield parent
        parent = parent.parent


def replacing(node: Node, text: str) -> Replacement:
    return node.start_byte, node.end_byte, text


def mentions(text: str, name: str) -> int:
    return len(re.findall(rf"(?<![\w.]){re.escape(name)}\b", text))


def unused_name(name: str, text: str) -> str:
    candidates = (name if number == 1 else f"{name}{number}" for number in range(1, len(text) + 2))
    return next(candidate for candidate in candidates if not mentions(text, candidate))


def summands(expression: str) -> list[str]:
    """A sum of products in one spelling: sorted, and free of casts, parentheses and spaces."""
    plain = re.sub(r"static_cast<[\w :]+>|\(\s*[\w :]+\s*\)|[\s()]", "", expression)
    return sorted("*".join(sorted(term.split("*"))) for term in plain.split("+"))


def is_thread_index(expression: str, axis: str, threads: str | None = None) -> bool:
    return summands(expression) == summands(f"{threads or f'blockDim.{axis}'} * blockIdx.{axis} + threadIdx.{axis}")


def thread_index(body: KernelBody, axis: str, threads: str | None = None) -> tuple[Node, Node] | None:
    """The top-level statement and declarator that hold a thread's index in the grid, if nothing else uses the axis."""
    for statement in body.statements:
        for declarator in statement.children_by_field_name("declarator"):
            value = body.field(declarator, "value")
            if is_thread_index(value, axis, threads):
                uses = [match for match in BUILTIN.finditer(body.text) if match[2] == axis]
                return (statement, declarator) if len(uses) == len(BUILTIN.findall(value)) else None
    return None


def returns_as_continues(body: KernelBody) -> list[Replacement] | None:
    """The edits that let the statements move into a loop, or None if one returns from inside a loop of its own."""
    returns = body.find("return_statement")
    if any(
        parent.type in LOOPS or parent.type == "lambda_expression" for node in returns for parent in ancestors(node)
    ):
        return None
    return [replacing(node, "continue;") for node in returns]
