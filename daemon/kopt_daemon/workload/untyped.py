"""What lies behind a `void*`, a `char*` or a pointer to mixed records, read from what the PTX does with the bytes.

Random bytes would make a NaN of one scale in 32, and a sum over quantized blocks would then hide any mistake.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from kopt_daemon.core.build import Binary
from kopt_daemon.core.element import Element
from kopt_daemon.ptx.dependence import Dependence, reach
from kopt_daemon.ptx.sites import AccessSite, inputs_of
from kopt_daemon.ptx.sliced import slice_kernel
from kopt_daemon.ptx.values import size_of, type_names
from kopt_daemon.source.declarations.signature import Field, Signature

_FLOATS = {"f16": Element.F16, "bf16": Element.BF16, "f32": Element.F32, "f64": Element.F64}
_MOVES = frozenset({"mov", "selp", "shfl", "ld", "ldu", "st"})
_WIDEST_ALIGNMENT = 16


def with_elements(signature: Signature, binary: Binary, annotated: Collection[str]) -> Signature:
    """An annotation of a `char*` counts in bytes, so that pointer keeps its type."""

    def is_untyped(field: Field) -> bool:
        if field.depth != 1 or any(each.depth for each in field.fields):
            return False
        is_bytes = field.element in (Element.I8, Element.U8) and field.lanes == 1
        return field.element is None or (is_bytes and field.name not in annotated)

    kernel = slice_kernel(binary.ptx, binary.entry) if any(map(is_untyped, signature.passed)) else None
    if kernel is None:
        return signature
    pairs = list(zip(signature.parameters, kernel.graph.kernel.parameters, strict=False))
    uses = _Uses(kernel.graph, {symbol.name: each.element for each, symbol in pairs if each.depth and each.element})
    parameters = []
    for parameter, symbol in pairs:
        if parameter.sort == "struct":
            fields = (uses.typed(each, symbol.name) if is_untyped(each) else each for each in parameter.fields)
            parameters.append(replace(parameter, fields=tuple(fields)))
        else:
            parameters.append(uses.typed(parameter, symbol.name) if is_untyped(parameter) else parameter)
    return replace(signature, parameters=tuple(parameters))


def _float(type_name: str) -> Element | None:
    return _FLOATS.get(type_name.removesuffix("x2"))


class _Uses:
    def __init__(self, graph: Dependence, typed: Mapping[str, Element]) -> None:
        """`typed` holds the elements of the other pointers, to which a kernel may only copy."""
        self._graph, self._instructions = graph, graph.kernel.instructions
        self._read_as: dict[int, set[Element]] = defaultdict(set)
        for element in _FLOATS.values():
            users = (at for at in range(len(self._instructions)) if self._types(at)[-1:] == [element])
            used = [each for at in users if not self._moves(at) for each in graph.data_inputs(at)]
            stores = (
                site for site in graph.observed if site.kind == "store" and element in map(typed.get, graph.roots(site))
            )
            for origin in self._origins((*used, *(each for site in stores for each in graph.value_inputs(site)))):
                self._read_as[origin].add(element)

    def _types(self, index: int) -> list[Element | None]:
        """That of its result first, and that of its operands last."""
        return [_float(each) for each in type_names(self._instructions[index].modifiers)]

    def _moves(self, index: int) -> bool:
        """Whether it hands on bits as they are."""
        opcode, sites = self._instructions[index].opcode, self._graph.sites.get(index, ())
        if any(site.space not in ("shared", "local") for site in sites):
            return False
        return opcode in _MOVES or (opcode == "cvt" and not any(self._types(index)))

    def _origins(self, indices: Iterable[int]) -> list[int]:
        met = reach(indices, lambda index: self._graph.data_inputs(index) if self._moves(index) else ())
        return [index for index in met if not self._moves(index)]

    def _loaded(self, site: AccessSite) -> set[Element]:
        size = size_of("".join(type_names(site.instruction.modifiers)[-1:]))
        found = {*self._read_as[site.index], *filter(None, self._types(site.index))}
        # A bfloat16 is the upper half of a float.
        found = {Element.BF16 if (each, size) == (Element.F32, 2) else each for each in found}
        return {each for each in found if each.size <= size}

    def _stored(self, site: AccessSite) -> set[Element | None]:
        """None for integers. A constant says nothing."""
        if any(types := self._types(site.index)):
            return set(types)
        return {next(iter(self._types(each)), None) for each in self._origins(self._graph.value_inputs(site))}

    def _is_tested(self, parameter: str) -> bool:
        """Whether a branch may depend on the pointer's alignment, so that its widest access promises nothing."""
        masks = (at for at, each in enumerate(self._instructions) if each.opcode in ("and", "rem"))
        read = reach(masks, lambda at: () if at in self._graph.sites else self._graph.data_inputs(at))
        return any(parameter in inputs_of(self._instructions[index]) for index in read)

    def typed(self, field: Field, parameter: str) -> Field:
        """Integers with float scales are filled as floats. If they are written, they are compared as bytes."""
        sites = [each for each in self._graph.observed if each.space in ("global", "")]
        sites = [each for each in sites if parameter in self._graph.roots(each)]
        loaded = {element for site in sites if site.kind != "store" for element in self._loaded(site)}
        stored = {element for site in sites if site.kind != "load" for element in self._stored(site)}
        if not stored:
            element = min(loaded, key=lambda each: (each.size, each.value), default=None)
        elif len(stored | loaded) == 1:
            element = stored.pop()
        elif loaded:
            return field  # No one type gives both valid inputs and an exact comparison.
        else:
            element = None
        if element is None and field.element:
            return field
        if element is None or (field.element is None and field.size % element.size):
            element = Element.U8
        widest = (
            1 if self._is_tested(parameter) else min(max((each.width for each in sites), default=1), _WIDEST_ALIGNMENT)
        )
        size = field.size if field.element is None and field.size else element.size
        alignment = max(field.alignment, element.size, widest)
        return replace(field, element=element, lanes=size // element.size, size=size, alignment=alignment)
