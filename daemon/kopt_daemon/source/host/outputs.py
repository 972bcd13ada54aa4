"""Which of its arguments a host function may set, and whether the recorder could tell to what."""

import re

from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.symbols import declarations_of, parameters_of
from kopt_daemon.source.host.names import Names
from kopt_daemon.source.host.values import NUMBER_TYPE
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.text.brackets import split_list
from kopt_daemon.source.text.tokens import identifiers, joined, split_commas

CALL = re.compile(r"(\w+)\s*\(")


def has_body(unit: Unit, name: str) -> bool:
    return any(each.declarator.has_body for _, each in declarations_of(unit, name, DeclarationKind.FUNCTION))


def may_need_run(unit: Unit, code: str) -> bool:
    """A quick test: whether the code calls a function that could give a variable `needs_run`."""
    for name in set(CALL.findall(code)):
        for _, function in declarations_of(unit, name, DeclarationKind.FUNCTION):
            words = function.declarator.parameters
            if function.body and ("&" in words or re.search(rf"\b{name}\s*\((?:[^;]*,)?\s*&", code)):
                return True
    return False


def is_reference_to_number(function: Declaration, place: int) -> bool:
    words = split_commas(function.declarator.parameters)[place]
    return "&" in words and bool(NUMBER_TYPE.fullmatch(joined(words[: words.index("&")])))


def may_set(function: Declaration, place: int, body: str | None) -> bool:
    parameter = parameters_of(function)[place]
    return body is None or (parameter is not None and _assigns(body, parameter.name))


def _assigns(code: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.>]){re.escape(name)}\s*(?:\.\s*[xyz]\s*)?(?:[-+*/%|]|<<|>>)?=(?!=)", code))


def computes_from_numbers(call: str, outputs: list[str], names: Names) -> bool:
    """Whether a call's results follow from other numbers of the function, rather than from the user or a file."""
    given = (names.locals.get(name) for name in identifiers(call) - {*outputs})
    return not re.search(r"\barg[cv]\b", call) and any(each and NUMBER_TYPE.fullmatch(each.type) for each in given)


def is_made_from_pointers(argument: str, code: str) -> bool:
    """Whether `code` constructs that local from an array or an address, as an accessor is from its sizes."""
    made = argument.isidentifier() and re.search(rf"[\w>]\s+{argument}\s*[({{]([^;]*)[)}}]\s*;", code)
    for each in split_list(made[1]) if made else ():
        array = re.match(r"[A-Za-z_]\w*(?=\s*(?:\+|$))", each)
        if each.startswith("&") or (array and re.search(rf"\w\s+{array[0]}\s*\[", code)):
            return True
    return False
