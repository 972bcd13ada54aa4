"""The one spelling of a kernel that transformations see, and the way back to its author's.

In the normal form, comments are numbers, a struct parameter is its fields and a loop's macro is expanded. `_RULES`
does the rest: to support another spelling, add a rule there, and no transformation needs to know it.
"""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache

from tree_sitter import Node

from kopt_daemon.core.lexicon import COMMENT, LITERAL
from kopt_daemon.search.tuner import expression_rules as expressions
from kopt_daemon.search.tuner import statement_rules as statements
from kopt_daemon.search.tuner.body import KernelBody, mentions, replacing, unused_name
from kopt_daemon.search.tuner.effects import names_in
from kopt_daemon.search.tuner.loop_macros import LoopMacros
from kopt_daemon.source.text.brackets import is_wrapped, replace_names, split_list
from kopt_daemon.source.text.lines import Replacement, apply_replacements

_Rule = Callable[[KernelBody, Node], str | statements.Edits | None]

_RULES: dict[str, tuple[_Rule, ...]] = {
    "parenthesized_expression": (expressions.drop_parentheses, expressions.spacing),
    "identifier": (expressions.inline_helper,),
    "call_expression": (expressions.c_style_cast, expressions.inline_helper, expressions.spacing),
    "cast_expression": (expressions.drop_cast,),
    "pointer_expression": (expressions.subscript,),
    "unary_expression": (expressions.push_negation,),
    "binary_expression": (expressions.orient_comparison, expressions.spacing),
    "assignment_expression": (expressions.compound_assignment, expressions.increment, expressions.spacing),
    "update_expression": (expressions.increment,),
    **dict.fromkeys(
        ("subscript_expression", "subscript_argument_list", "argument_list", "field_expression", "condition_clause"),
        (expressions.spacing,),
    ),
    **dict.fromkeys(("init_declarator", "conditional_expression"), (expressions.spacing,)),
    "expression_statement": (statements.own_line, statements.split_comma, expressions.spacing),
    "for_statement": (statements.own_line,),
    "declaration": (
        statements.own_line,
        statements.split_declarators,
        statements.join_initializer,
        statements.deduce_auto,
        statements.propagate_copies,
    ),
    "compound_statement": (statements.flatten_block,),
    "return_statement": (statements.drop_last_return,),
    "if_statement": (statements.own_line, statements.guard_by_early_return, statements.one_bounds_guard),
}
"""The rules for each type of syntax node."""

_MOST_PASSES = 40
_MOST_CHECKS = 24
_MOST_CHECKED_CHARACTERS = 120_000
"""Each check of a restored spelling normalizes the whole kernel again, so a long kernel gets fewer."""
_PLACEHOLDER = re.compile(rf"//(\d+)|/\*(\d+)\*/|{LITERAL}")
_TYPE_WORDS = {"const", "auto", "int", "unsigned", "long", "size_t", "float", "double", "static_cast"}


class NormalForm:
    def __init__(self, written: str, helpers: str) -> None:
        """`helpers` is the functions, types, macros and constants that the kernel uses, without comments."""
        self.all_helpers = helpers
        self._comments: list[str] = []
        self._parameters: dict[str, str] = {}
        self.fields: dict[str, str] = {}
        """The name in the normal form of each field of a parameter, such as `p.n`."""
        self._loops = LoopMacros(re.sub(f"(?P<comment>{COMMENT})|{LITERAL}", self._numbered, written), helpers)
        helpers = self._loops.helpers
        self._written = self._with_fields(self._loops.text)
        self.kernel = _normalize(self._written, helpers)
        self.helpers = _without_inlined(helpers, self._written, self.kernel)

    def restore(self, transformed: str) -> str:
        """A transformed kernel, spelt as its author did wherever the transformations left it alone."""
        new, normal, written = (
            KernelBody(each, self.all_helpers) for each in (transformed, self.kernel, self._written)
        )
        if new.of(new.block) == normal.of(normal.block):
            text = apply_replacements(transformed, [replacing(new.block, written.of(written.block))])
        elif (patched := _patched(self._written, self.kernel, transformed)) and self._code(patched) == self._code(
            transformed
        ):
            text = patched
        elif written.guards:
            text = self._respelt(transformed, self.kernel)
        else:
            nested = statements.nest_guards(
                new, in_loops=bool(normal.guards) and not written.find("continue_statement")
            )
            text = self._respelt(nested, statements.nest_guards(normal))
        for fields, parameter in self._parameters.items():
            text = text.replace(fields, parameter, 1)
        text = replace_names(text, {name: field for field, name in self.fields.items()})
        text = self._loops.restore(text)
        return _PLACEHOLDER.sub(lambda at: self._comments[int(at[1] or at[2])] if at[1] or at[2] else at[0], text)

    def _code(self, kernel: str) -> list[str]:
        """Equal for two spellings of one kernel. Pragmas go, since the parser refuses one after a bare `if`."""
        return _normalize(re.sub(r"#pragma unroll \d+\s+(?=for\b)", "", kernel), self.all_helpers).split()

    def _numbered(self, match: re.Match[str]) -> str:
        if not match["comment"]:
            return match[0]
        self._comments.append(match[0])
        return ("//{}" if match[0].startswith("//") else "/*{}*/").format(len(self._comments) - 1)

    def _with_fields(self, text: str) -> str:
        """Scalar replacement of each struct parameter that is used only field by field."""
        header, brace, code = text.partition("{")
        for parameter in re.finditer(
            r"(?<=[(,\s])(?:(?:const|struct|__grid_constant__)\s+)*(\w+)\s+(\w+)(?=\s*[,)/])", header
        ):
            struct, name = parameter.groups()
            members, uses = _members(self.all_helpers, struct), re.findall(rf"(?<![\w.>]){name}\.(\w+)", code)
            if uses and len(uses) == mentions(code, name) and members.keys() >= set(uses):
                names = {each: unused_name(f"{name}_{each}", text + self.all_helpers) for each in dict.fromkeys(uses)}
                fields = ", ".join(f"{members[each]} {new}" for each, new in names.items())
                self._parameters[fields] = parameter[0]
                header = re.sub(rf"\b{re.escape(parameter[0])}\b", fields, header, count=1)
                for each, new in names.items():
                    self.fields[f"{name}.{each}"] = new
                    code = re.sub(rf"(?<![\w.>]){name}\.{each}\b", new, code)
        return header + brace + code

    def _respelt(self, transformed: str, normal: str) -> str:
        """Puts the author's lines back. A spelling may rest on a line that has changed, as `i = 0;` does on `int i;`,
        so lines go back only where the result has the same normal form."""
        wanted = self._code(transformed)
        kept: list[Replacement] = []
        pending = [list(_written_lines(self._written, normal, transformed))]
        checks = min(_MOST_CHECKS, 1 + _MOST_CHECKED_CHARACTERS // len(transformed))
        for edits in itertools.islice(pending, checks):
            if not edits or self._code(apply_replacements(transformed, kept + edits)) == wanted:
                kept += edits
            elif half := len(edits) // 2:
                pending += [edits[:half], edits[half:]]
        return apply_replacements(transformed, kept)


@lru_cache(maxsize=16)
def _normalize(text: str, helpers: str) -> str:
    """Applies the rules until none changes anything. A kernel that the parser cannot read stays as it is."""
    # What a macro is given, and what surrounds one such as `#define N a + b`, means something only once expanded.
    macros = re.findall(r"#\s*define\s+(\w+)(\(?)(.*)", helpers + "\n" + text)
    fragile = {
        name
        for name, call, value in macros
        if call or not (is_wrapped(value.strip()) or re.fullmatch(r"\s*[\w.]*\s*", value))
    }
    body = KernelBody(text, helpers)
    for _ in range(_MOST_PASSES):
        edits: list[Replacement] = []
        for node in body.find(*_RULES):
            start = edits[-1][1] if edits else 0
            if node.start_byte >= start and (found := _first_edits(body, node, fragile)) and found[0][0] >= start:
                edits += found
        edited = KernelBody(apply_replacements(body.text, edits), helpers)
        if not edits or not edited.statements:
            break
        body = edited
    return body.text


def _first_edits(body: KernelBody, node: Node, fragile: set[str]) -> list[Replacement]:
    rules = _RULES[node.type]
    if fragile and not fragile.isdisjoint(names_in(body.of(_full_expression(node)))):
        rules = tuple(each for each in rules if each in (expressions.inline_helper, statements.own_line))
    for rule in rules:
        result = rule(body, node)
        if result and result != body.of(node):
            return [replacing(node, result)] if isinstance(result, str) else sorted(result)
    return []


def _full_expression(node: Node) -> Node:
    """The expression that the node is part of. Of an `if`, its condition; of other statements, no code."""
    if node.type.endswith(("statement", "declaration")):
        return node.child_by_field_name("condition") or node.children[-1]
    while node.parent and not node.parent.type.endswith(("statement", "declaration")):
        node = node.parent
    return node


def _members(helpers: str, struct: str) -> dict[str, str]:
    """The type of each field of a struct that is a number or a pointer."""
    found = re.search(rf"struct\s+{struct}\s*\{{([^{{}}]*)\}}|struct\s*\w*\s*\{{([^{{}}]*)\}}\s*{struct}\s*;", helpers)
    members = {}
    for declaration in (found[1] or found[2] or "").split(";") if found else ():
        if declared := re.fullmatch(r"\s*([\w: ]+?)(\s*\*[\w\s*,]+|\s+\w+\s*(?:,[\w\s*,]+)?)", declaration):
            for declarator in split_list(declared[2]):
                name = re.findall(r"\w+", declarator)[-1]
                members[name] = f"{declared[1]} {declarator.removesuffix(name)}".strip()
    return members


def _without_inlined(helpers: str, written: str, normal: str) -> str:
    for name in sorted(names_in(written + helpers) - names_in(normal)):
        if mentions(helpers, name) == 1 and (found := expressions.find_helper(helpers, name)):
            return _without_inlined(helpers.replace(found[0], ""), written, normal)
    return helpers


def _patched(written: str, normal: str, transformed: str) -> str | None:
    """The author's text with the lines that were changed or inserted. None if code moved into another block."""
    before, after = normal.split("\n"), transformed.split("\n")
    if {each.strip() for each in set(before) - set(after)} & set(map(str.strip, after)) - {"", "}"}:
        return None
    became: list[list[str]] = [[each] for each in before]
    for tag, start, end, low, high in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if tag == "insert" and start < len(before):
            became[start][:0] = after[low:high]
        elif not set(map(_margin, after[low:high])) <= set(map(_margin, before[start:end])):
            return None
        elif tag != "equal":
            became[start:end] = [after[low:high], *([] for _ in range(end - start - 1))]
    lines, changes = [], iter(became)
    for old, new in _paired_lines(written.split("\n"), before):
        now = [line for each in itertools.islice(changes, len(new)) for line in each]
        is_whole = now[-len(new) :] == new
        fresh = now[: -len(new)] if is_whole else now
        lines += [each.replace(_margin(new[0]), _margin(old[0]), 1) for each in fresh]
        lines += old if is_whole else [each for each in old[len(new) :] if each.strip() in ("", "{", "}")]
    return "\n".join(lines)


def _written_lines(written: str, normal: str, transformed: str) -> Iterator[Replacement]:
    """For each run of the normal form's lines that is still whole, the edit that gives it its author's spelling."""
    spellings: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for old, new in _paired_lines(written.split("\n"), normal.split("\n")):
        spellings[tuple(map(str.strip, new))].append(old)
    in_turn = {run: itertools.cycle(each) for run, each in sorted(spellings.items(), key=lambda each: -len(each[0]))}
    lines = transformed.split("\n")
    stripped, at, offset = tuple(map(str.strip, lines)), 0, 0
    while at < len(lines):
        run = next((each for each in in_turn if stripped[at : at + len(each)] == each), None)
        length = len("\n".join(lines[at : at + len(run or "1")]))
        if run:
            old = next(in_turn[run])
            if tuple(map(str.strip, old)) != run:
                moved = (
                    _margin(lines[at]) + each.removeprefix(_margin(old[0])) if each.strip() else "" for each in old
                )
                yield offset, offset + length, "\n".join(moved)
        at, offset = at + len(run or "1"), offset + length + 1


def _paired_lines(written: list[str], normal: list[str]) -> list[tuple[list[str], list[str]]]:
    """Lines are matched by the names in them, which most rules keep. One with no match goes with the line above."""

    def names(lines: list[str]) -> list[frozenset[str]]:
        return [frozenset(re.findall(r"[A-Za-z_]\w*|\{|\}", line)) - _TYPE_WORDS for line in lines]

    pairs: list[tuple[list[str], list[str]]] = []
    for _, start, end, low, high in difflib.SequenceMatcher(
        None, names(written), names(normal), autojunk=False
    ).get_opcodes():
        old, new = written[start:end], normal[low:high]
        if len(old) == len(new):
            pairs += [([one], [other]) for one, other in zip(old, new, strict=True)]
        elif (old and new) or not pairs:
            pairs.append((old, new))
        else:
            pairs[-1] = pairs[-1][0] + old, pairs[-1][1] + new
    return [(old, new) for old, new in pairs if new]


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
