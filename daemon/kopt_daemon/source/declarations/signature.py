"""What a kernel takes: its parameters, their struct fields, and the variables that it shares with other code."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from kopt_daemon.core.element import Element
from kopt_daemon.core.source import Kernel
from kopt_daemon.source.declarations.accessors import is_accessor
from kopt_daemon.source.declarations.declarators import QUALIFIERS, DeclarationKind
from kopt_daemon.source.declarations.statements import Declared, read_declaration
from kopt_daemon.source.declarations.symbols import VECTOR, declarations_of, members_of
from kopt_daemon.source.launches.launcher import types_entry
from kopt_daemon.source.launches.routes import parameter_names
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.text.brackets import template_arguments
from kopt_daemon.source.text.tokens import identifiers, tokens

Sort: TypeAlias = Literal["pointer", "integer", "real", "bool", "enum", "struct"]
_SORTS: dict[str, Sort] = {"i": "integer", "u": "integer", "f": "real", "b": "real", "t": "bool", "e": "enum"}
_INTEGER = re.compile(r"(?:(?:unsigned|signed|int|long|short|char|size_t|uint|u?int\d+_t) ?)+")
_WRITABLE = re.compile(r"\b__(?:device|managed)__\b")
_HANDLE = re.compile(r"\b(?:cuda(Texture|Surface)Object_t|CU(tex|surf)Object)\s*&?$")
_WRAPPED_POINTER = re.compile(r"(?:(?::: )?thrust :: )?device_ptr < .+ >")
"""It holds the address and nothing else."""
POINTER_BYTES = 8
_WORDS = 7
_MAX_NESTING = 4
_ONE_WORD = frozenset({Element.F32, Element.I32, Element.U32})
_MAX_MIXED_LANES = 64


@dataclass(frozen=True)
class Field:
    """A parameter, a field of one, or a variable. The compiler fills in all that follows `fields`."""

    name: str
    written: str
    type: str
    """C++ that names the type from outside the kernel."""
    sort: Sort | None
    offset_of: str = "0"
    member: str = ""
    """What follows the struct and a dot in C++, such as `size.x` or `steps[1]`."""
    fields: tuple["Field", ...] = ()
    """Of the struct that this is, or points to."""
    element: Element | None = None
    """Of the value or of what it points to; None unless that consists of one kind of number."""
    lanes: int = 1
    depth: int = 0
    """The number of stars in its type."""
    size: int = 0
    alignment: int = 1
    offset: int = 0
    integer_lanes: tuple[int, ...] = ()
    """In a struct of `float` and `int` that is pointed to, and held as floats: the lanes that are integers."""
    levels: int = 0
    """The pointers that lead from it, or from each of its items if it is an array, to `item`."""
    item: Element | None = None
    """The type of number at the end of those, unless a struct is there."""

    @property
    def handle(self) -> Literal["texture", "surface", ""]:
        """To the compiler such an object is an integer. To kopt it is a pointer, since it stands for memory."""
        found = _HANDLE.search(self.written)
        return "" if not found else "texture" if "tex" in found[0].lower() else "surface"

    @property
    def own_size(self) -> int:
        """`size` is that of what it points to."""
        return POINTER_BYTES if self.sort == "pointer" else self.size

    def flattened(self) -> Iterator["Field"]:
        yield self
        for field in self.fields:
            yield from field.flattened()


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Field, ...]
    symbols: tuple[Field, ...]
    body: str = ""
    """The kernel's code."""

    @property
    def passed(self) -> list[Field]:
        """The values that a launch passes: a struct counts as its fields."""
        return [field for each in self.parameters for field in (each.fields if each.sort == "struct" else [each])]

    @property
    def is_sorted(self) -> bool:
        """Whether the text alone shows which parameters are pointers, integers and reals."""
        return all(field.sort for field in self.passed)

    def probe(self) -> str:
        fields = (each for top in self.parameters + self.symbols for each in top.flattened())
        return types_entry([(each.type, each.offset_of) for each in fields])

    def resolved(self, words: Sequence[int]) -> "Signature":
        """With what the compiled probe stored."""
        rows = (words[index : index + _WORDS] for index in range(0, len(words), _WORDS))
        parameters = tuple(_resolved(field, rows) for field in self.parameters)
        return Signature(parameters, tuple(_resolved(each, rows, is_symbol=True) for each in self.symbols), self.body)


def read_signature(unit: Unit, kernel: Kernel, instance: str, symbols: Sequence[str]) -> Signature:
    given = template_arguments(instance)
    types = {parameter.name: value for parameter, value in zip(kernel.template_parameters, given, strict=False)}
    parameters = []
    for index, (name, parameter) in enumerate(zip(parameter_names(kernel), kernel.parameters, strict=True)):
        written = " ".join(types.get(word, word) for word in tokens(parameter.type) if word not in QUALIFIERS)
        type = f"kopt::ParameterType<{index}, decltype(&{instance})>"
        if _WRAPPED_POINTER.fullmatch(written):
            parameters.append(Field(name, parameter.type, f"decltype(kopt::made<{type}>().get())", "pointer"))
            continue
        members = tuple(_leaves(unit, name, f"kopt::PointeeType<{type}>", written, by_value="*" not in written))
        members = members or (_accessor_fields(name, type) if is_accessor(unit, written) else ())
        sort = "struct" if members and "*" not in written else _sort(written)
        parameters.append(Field(name, parameter.type, type, sort, fields=members))
    definitions = declarations_of(unit, kernel.name, DeclarationKind.KERNEL)
    body = " ".join(file.code[each.body : each.end] for file, each in definitions if each.body)
    return Signature(tuple(parameters), tuple(_symbol(unit, name) for name in symbols), body)


def _accessor_fields(name: str, type: str) -> tuple[Field, ...]:
    """Each `member` names the tensor's method that gives it."""
    indices = f"kopt::AccessorIndices<{type}>"
    return (
        Field(f"{name}.data", "*", f"decltype(kopt::made<{type}>().data())", None, member="data_ptr()"),
        Field(f"{name}_size", "int*", indices, None, "sizeof(void*)", "size"),
        Field(f"{name}_stride", "int*", indices, None, f"sizeof(void*) + sizeof({indices})", "stride"),
    )


def _symbol(unit: Unit, name: str) -> Field:
    short = name.rpartition("::")[2]
    declared = device_variable(unit, short) or _constant_with_pointers(unit, short)
    written = declared.type.removesuffix("*") if declared else ""
    item = f"kopt::PointeeType<decltype(&{name}[0])>" if declared and "*" in declared.type else f"decltype({name})"
    members = () if VECTOR.fullmatch(written) else tuple(_leaves(unit, name, item, written, by_value=False))
    return Field(name, name, f"decltype({name})", None, fields=members)


def _constant_with_pointers(unit: Unit, name: str) -> Declared | None:
    texts = (file.code[each.start : each.end] for file, each in declarations_of(unit, name))
    plain = (re.sub(r"\b__(?:constant|device)__\b", "", text).strip("; \r\n") for text in texts)
    found = (each for text in plain for each in read_declaration(text) if each.name == name)
    return next((each for each in found if any("*" in member.type for member in members_of(unit, each.type))), None)


def filled_symbols(unit: Unit, sliced: str, annotated: Collection[str]) -> list[str]:
    """The variables in a slice that are annotated, or inputs by their declaration. The PTX shows the other outputs."""
    symbols = []
    for name in sorted(identifiers(" ".join(re.findall(r"__(?:constant|device|managed)__[^;(){}]*", sliced)))):
        for file, declaration in declarations_of(unit, name, DeclarationKind.VARIABLE):
            if name in annotated or _is_filled(unit, name, file.code[declaration.start : declaration.end]):
                symbols.append("::".join((*declaration.scope, name)))
    return list(dict.fromkeys(symbols))


def device_variable(unit: Unit, name: str) -> Declared | None:
    """The declaration of a `__device__` or `__managed__` variable."""
    texts = (file.code[each.start : each.end] for file, each in declarations_of(unit, name))
    plain = (_WRITABLE.sub("", text).strip("; \r\n") for text in texts if "__constant__" not in text)
    return next((each for text in plain for each in read_declaration(text) if each.name == name), None)


def _is_filled(unit: Unit, name: str, text: str) -> bool:
    """Other files may name a `__device__` variable, so one of numbers is as good as a buffer."""
    if "__constant__" in text:
        return not re.search(r"[={]", text)
    declared = device_variable(unit, name) if _WRITABLE.search(text) and "*" not in text.partition("[")[0] else None
    if declared is None or declared.constant:
        return False
    type = declared.type.removesuffix("*")
    return bool(_sort(type) or VECTOR.fullmatch(type))


def _sort(written: str) -> Sort | None:
    if "*" in written or _HANDLE.search(written):
        return "pointer"
    plain: dict[str, Sort] = {"float": "real", "double": "real", "bool": "bool"}
    return "integer" if _INTEGER.fullmatch(written) else plain.get(written)


def _leaves(unit: Unit, parameter: str, struct: str, written: str, by_value: bool, path: str = "") -> Iterator[Field]:
    """The members of a struct, with those of each struct inside it in that one's place."""
    for member in members_of(unit, written):
        name = path + member.name
        is_vector = VECTOR.fullmatch(member.type) and not by_value
        is_whole = "*" in member.type or path.count(".") >= _MAX_NESTING or is_vector
        if inner := [] if is_whole else list(_leaves(unit, parameter, struct, member.type, by_value, f"{name}.")):
            yield from inner
            continue
        sort = None if "*" in member.type else _sort(member.type)
        type = f"decltype((({struct}*)0)->{name})" if path else f"decltype({struct}::{name})"
        yield Field(f"{parameter}.{name}", member.type, type, sort, f"(size_t)&(({struct}*)0)->{name}", name)


def _resolved(field: Field, rows: Iterator[Sequence[int]], is_symbol: bool = False) -> Field:
    depth, kind, lanes, size, alignment, offset, innermost = next(rows)
    if field.handle:
        return replace(field, sort="pointer", offset=offset)
    levels, item_kind, item_size = innermost.to_bytes(3, "big")
    is_vector = depth and lanes and any(map(VECTOR.fullmatch, tokens(field.written)))
    item = _element(chr(kind), size // lanes) if is_vector else _element(chr(item_kind), item_size)
    field = replace(field, levels=levels, item=item)
    fields = tuple(_resolved(each, rows) for each in field.fields)
    if not depth and not is_symbol:
        fields = tuple(item for each in fields for item in _items(each))
    element = _element(chr(kind), size // lanes) if depth < 2 and lanes else None
    if fields:
        elements = {None if each.sort == "pointer" else each.element for each in fields}
        element = elements.pop() if len(elements) == 1 and depth < 2 else None
        is_buffer = depth == 1 or (is_symbol and depth == 0 and size == sum(each.size for each in fields))
        if is_buffer and Element.F32 in elements and elements <= _ONE_WORD and size <= 4 * _MAX_MIXED_LANES:
            element = Element.F32
            whole = (each for each in fields if each.element is not Element.F32)
            field = replace(
                field, integer_lanes=tuple(each.offset // 4 + lane for each in whole for lane in range(each.lanes))
            )
        lanes = size // element.size if element else 1
    sort = "pointer" if depth else "struct" if fields or lanes > 1 else _SORTS.get(chr(kind), "struct")
    field = replace(field, sort=sort, fields=fields, element=element, lanes=lanes, depth=depth)
    return replace(field, size=size, alignment=alignment, offset=offset)


def _items(field: Field) -> Iterator[Field]:
    """An array of numbers in a struct argument counts as a field for each."""
    if field.depth or field.element is None or "*" not in field.written or field.lanes > _MAX_MIXED_LANES:
        yield field
        return
    size = field.element.size
    sort: Sort = "real" if field.element.is_float else "bool" if field.element is Element.BOOL else "integer"
    item = replace(field, written=field.written.removesuffix("*"), sort=sort, lanes=1, size=size, alignment=size)
    for at in range(field.lanes):
        yield replace(item, name=f"{field.name}_{at}", member=f"{field.member}[{at}]", offset=field.offset + at * size)


def _element(kind: str, size: int) -> Element | None:
    name = "bool" if kind == "t" else {"b": "bf", "e": "i"}.get(kind, kind) + str(8 * size)
    return Element(name) if name in tuple(Element) else None


def integer_parameters(kernel: Kernel) -> list[str]:
    return [
        each.name for each in kernel.parameters if each.name and _sort(each.type.removeprefix("const ")) == "integer"
    ]
