"""Converts between Python numbers and the bytes of kernel arguments and elements."""

import struct
from collections.abc import Callable, Mapping, Set

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Argument, Pointer, Struct, TensorMap, Value

_CODES = dict(zip(Element, "BbBhHiIqQeHfd", strict=True))


def array_type(element: Element) -> str:
    """NumPy's name for it. bfloat16 has none, and reads as its bits."""
    return "?" if element is Element.BOOL else "<" + _CODES[element]


def encode(element: Element, value: float) -> bytes:
    if element is Element.BF16:
        return struct.pack("<f", value)[2:]
    if element.is_float:
        return struct.pack("<" + _CODES[element], value)
    return (int(value) % (1 << 8 * element.size)).to_bytes(element.size, "little")


def decode(element: Element, data: bytes) -> float:
    if element is Element.BF16:
        element, data = Element.F32, bytes(2) + data
    value: float = struct.unpack("<" + _CODES[element], data)[0]
    return value


def laid_out(argument: Struct, widened: Set[Element] = frozenset()) -> Struct:
    """As C lays out its fields in a flat struct, with the `widened` types as doubles."""
    fields, end, alignment = [], 0, 1
    for _, field in argument.fields:
        size = field.element.size if isinstance(field, Value) and field.element not in widened else Element.F64.size
        fields.append((end := end + -end % size, field))
        end, alignment = end + size, max(alignment, size)
    return Struct(size=end + -end % alignment, fields=tuple(fields))


def pack_argument(
    argument: Argument,
    addresses: Mapping[str, int],
    widened: Set[Element] = frozenset(),
    encode_map: Callable[[TensorMap, int], bytes] | None = None,
) -> bytes:
    if isinstance(argument, TensorMap):
        assert encode_map, "only a candidate's steps hold tensor maps"
        return encode_map(argument, addresses[argument.base.buffer or ""] + argument.base.offset)
    if isinstance(argument, Pointer):
        return encode(Element.U64, addresses[argument.buffer] + argument.offset if argument.buffer else 0)
    if isinstance(argument, Struct):
        is_moved = any(isinstance(field, Value) and field.element in widened for _, field in argument.fields)
        argument = laid_out(argument, widened) if is_moved else argument
        packed = bytearray(argument.size)
        for offset, field in argument.fields:
            data = pack_argument(field, addresses, widened, encode_map)
            packed[offset : offset + len(data)] = data
        return bytes(packed)
    data = encode(argument.element, argument.value)
    return encode(Element.F64, decode(argument.element, data)) if argument.element in widened else data
