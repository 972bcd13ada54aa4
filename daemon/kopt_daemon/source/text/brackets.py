"""Brackets, lists and names in C++ whose comments and strings are already blank.

This works on offsets, so that an edit can keep the text as written. `tokens` is for code after macros are expanded.
"""

import re
from typing import NamedTuple

from kopt_daemon.core.source import Span

_BRACKET = re.compile(r"[()\[\]{}]")
_LIST_MARK = re.compile(r"[(\[{,<]")
_IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_ANGLE_MARK = re.compile(r"[(\[{]|[)\]};]|&&|\|\||->|<<|[<>]")
_TYPE = r"(?:const\s+|unsigned\s+|signed\s+|struct\s+|long\s+)*[\w:]+(?:<[^()]*>)?[\s*]*(?:const\s*)?"
_C_CAST = re.compile(rf"\(\s*({_TYPE})\)\s*(?=[\w(])")
_NAMED_CAST = re.compile(r"(?:static|reinterpret|const)_cast\s*<([^()]*)>\s*(?=\()")
_FUNCTION_CAST = re.compile(r"(int|unsigned|long|float|double|size_t|u?int\d+_t|uint)\s*(?=\()")
_CALL_OPENING = re.compile(r"\s*\(")
_OPERAND_START = re.compile(r"\s*(\w)")
_SIMPLE_OPERAND = re.compile(r"[\w.:]+")


class Fragment(NamedTuple):
    span: Span
    text: str


def fragment(code: str, start: int, end: int) -> Fragment:
    text = code[start:end]
    start += len(text) - len(text.lstrip())
    return Fragment(Span(start=start, end=start + len(text.strip())), text.strip())


def closing(code: str, opening: int) -> int:
    """Where the bracket at `opening` closes; the text's end if it never does."""
    depth = 0
    for bracket in _BRACKET.finditer(code, opening):
        depth += 1 if bracket[0] in "([{" else -1
        if depth == 0:
            return bracket.start()
    return len(code)


def _closing_angle(code: str, opening: int) -> int | None:
    """Where the `<` at `opening` closes, if it can be a template's bracket."""
    depth, position = 0, opening
    while mark := _ANGLE_MARK.search(code, position):
        position = mark.end()
        if mark[0] in "([{":
            position = closing(code, mark.start()) + 1
        elif mark[0] in ("<", ">"):
            depth += 1 if mark[0] == "<" else -1
            if depth == 0:
                return mark.start()
        elif mark[0] not in ("->", "<<"):
            break
    return None


def split_fragments(code: str, start: int, end: int) -> tuple[Fragment, ...]:
    """The items of a comma-separated list."""
    items, position = [], start
    while mark := _LIST_MARK.search(code, position, end):
        position = mark.end()
        if mark[0] == ",":
            items.append(fragment(code, start, mark.start()))
            start = position
        elif mark[0] != "<":
            position = closing(code, mark.start()) + 1
        elif re.match(r"\w<[^<=]", code[mark.start() - 1 : position + 1]):
            angle = _closing_angle(code, mark.start())
            if angle is not None and angle < end and not _are_comparisons(code, mark.start(), angle):
                position = angle
    last = fragment(code, start, end)
    return (*items, last) if items or last.text else ()


def _are_comparisons(code: str, less: int, greater: int) -> bool:
    """As in `a<b, c>0` and `a<b?1:2, c>d`. A declaration, such as `Pair<A, B> x`, has neither a number nor a `?`."""
    operand = _OPERAND_START.match(code, greater + 1)
    return bool(operand and (operand[1].isdigit() or "?" in code[less:greater]))


def split_list(text: str) -> list[str]:
    return [item.text for item in split_fragments(text, 0, len(text))]


def call_arguments(code: str, opening: int) -> list[str]:
    """The items inside the bracket at `opening`."""
    return split_list(code[opening + 1 : closing(code, opening)])


def read_call(code: str, name_end: int) -> tuple[list[str], list[str] | None]:
    """The template arguments after a name, and the items in parentheses if those follow."""
    angle = _closing_angle(code, name_end) if code[name_end] == "<" else None
    opening = _CALL_OPENING.match(code, angle + 1 if angle else name_end)
    template = split_list(code[name_end + 1 : angle]) if angle else []
    return template, call_arguments(code, opening.end() - 1) if opening else None


def template_arguments(instance: str) -> list[str]:
    """Those of a name such as `ops::scale<float, 4>`."""
    return split_list(instance.partition("<")[2][:-1])


def variables_in(text: str) -> list[str]:
    """The names in a text, without members."""
    return _IDENTIFIER.findall(text)


def replace_names(text: str, replacements: dict[str, str]) -> str:
    return _IDENTIFIER.sub(lambda name: replacements.get(name[0], name[0]), text)


def is_wrapped(text: str) -> bool:
    return text.startswith("(") and closing(text, 0) == len(text) - 1


def wrapped(text: str) -> str:
    return text if is_wrapped(text) or _SIMPLE_OPERAND.fullmatch(text) else f"({text})"


def strip_casts(text: str) -> tuple[str, str | None]:
    """An expression without the casts and parentheses around the whole of it, and the outermost cast's type."""
    text, outermost = text.strip(), None
    while True:
        if is_wrapped(text):
            text = text[1:-1].strip()
            continue
        cast = _NAMED_CAST.match(text) or _FUNCTION_CAST.match(text) or _C_CAST.match(text)
        if not cast:
            return text, outermost
        rest = text[cast.end() :]
        if "*" not in cast[1] and not is_wrapped(rest) and not _SIMPLE_OPERAND.fullmatch(rest):
            return text, outermost
        text, outermost = rest, outermost or cast[1].strip()


def without_casts(text: str) -> str:
    """Drops casts to built-in number types, which the expression language lacks and its integers do not need."""
    integer = r"\s*(?:(?:unsigned|int|long|size_t|std::size_t|uint|u?int(?:32|64)_t)\s*)+"
    return re.sub(rf"(?<!sizeof)\({integer}\)|static_cast\s*<{integer}>|\bkopt::", "", text)


def conjuncts(condition: str) -> list[str]:
    """The parts that must all hold: `a && b` gives both, and so does `!(!a || !b)`."""
    text = condition.strip()
    while is_wrapped(text):
        text = text[1:-1].strip()
    negated = text.startswith("!") and is_wrapped(text[1:])
    inner = text[2:-1] if negated else text
    operators = re.finditer(r"&&|\|\||\?", inner)
    marks = [mark for mark in operators if inner.count("(", 0, mark.start()) == inner.count(")", 0, mark.start())]
    if not marks or any(mark[0] != ("||" if negated else "&&") for mark in marks):
        return [inner.replace("!=", "==") if negated and re.fullmatch(r"[^!=<>&|?]+!=[^!=<>&|?]+", inner) else text]
    bounds = zip([0, *(mark.end() for mark in marks)], [*(mark.start() for mark in marks), len(inner)], strict=True)
    parts = (inner[start:end].strip() for start, end in bounds)
    return [each for part in parts for each in conjuncts(f"!({part})" if negated else part)]
