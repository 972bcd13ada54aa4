"""PyTorch's packed accessors: a pointer, then a size and a stride for each axis, all private."""

import re

from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.text.tokens import identifiers

_NAME = re.compile(r"\b(?:Generic)?PackedTensorAccessor(?:32|64)?\b")
_MADE = re.compile(r" ?\. ?(?:template )?(?:generic_)?packed_accessor\w*\b.*", re.DOTALL)


def is_accessor(unit: Unit, written: str) -> bool:
    """Whether a parameter's type is one, or an alias of one."""
    types = (each for name in identifiers(written) for each in declarations_of(unit, name, DeclarationKind.TYPE))
    aliases = (file.code[each.start : each.end] for file, each in types if each.body is None)
    return "*" not in written and any(map(_NAME.search, (written, *aliases)))


def tensor_of(expression: str) -> str | None:
    """The `x` of `x.packed_accessor32<float, 2>()`."""
    return _MADE.sub("", expression) if _MADE.search(expression) else None


def reads_size(kernel_code: str, accessor: str, axis: int) -> bool:
    """False only if each use is a subscript or a plain call, and none can give that size."""
    plain = re.sub(rf"\b{accessor}\s*\.\s*(?:size\s*\(\s*(?!{axis}\b)\d+\s*\)|stride\b|data\b)", "", kernel_code)
    return bool(re.search(rf"(?<![.\w]){accessor}\b(?!\s*\[)", plain) or re.search(r"\]\s*\.\s*size\b", plain))
