"""What a buffer holds before a launch: generated values, special values over them, or the bytes of a file."""

import math
from enum import StrEnum
from pathlib import Path
from typing import TypeAlias

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Allocation
from kopt_daemon.devices.values import decode, encode


class Contents(StrEnum):
    """The distribution that a buffer's elements are drawn from. kernels/elements.cuh draws them."""

    SIGNED = "signed"
    POSITIVE = "positive"
    TINY = "tiny"
    HUGE = "huge"
    SHIFTED_UP = "shifted up"
    SHIFTED_DOWN = "shifted down"
    HUGE_POSITIVE = "huge positive"
    HUGE_NEGATIVE = "huge negative"
    OVERFLOWING = "so large that products overflow"
    NEAR_LIMIT = "near the largest half"
    VAST = "so large that squares overflow"
    MINUTE = "so small that squares underflow"
    FULL_RANGE = "over its type's full range"
    CONSTANT = "constant"
    COARSE = "coarse"
    RISING = "rising"
    FALLING = "falling"
    NONFINITE = "non-finite"
    PADDED = "padded"
    """Every eighth index is the first number of its range, a sentinel such as -1; the others are valid."""
    SKEWED = "skewed"
    SPARSE = "sparse"
    EMPTY_MASK = "empty-mask"
    ZERO = "zero"
    POISON = "poison"


class OverlayPattern(StrEnum):
    """Which elements an overlay covers. kernels/elements.cuh draws them."""

    SCATTERED = "in a third of its elements"
    """One of each three neighbours. The three phases cover every element between them."""
    RARE = "in a few elements"
    ROWS = "in leading parts, trailing parts and the whole of its rows"
    ENDS = "at the ends of its rows"
    EVERYWHERE = "throughout"
    PERIODIC = "in a leading part and at regular intervals"
    """The first of each row, and the whole of the first `phase` rows."""
    LISTED = "where the original never reads it"
    ITEMS = "in"
    """The `listed` groups, as for `LISTED`."""


class Overlay(Frozen):
    pattern: OverlayPattern
    bits: int
    either_sign: bool = False
    length: int = 1
    """The elements in a row, or in each of the `listed` groups."""
    phase: int = 0
    listed: tuple[int, ...] = ()

    def describe(self, element: Element) -> str:
        value = decode(element, self.bits.to_bytes(element.size, "little"))
        text = f"{'±' * (self.either_sign and not math.isnan(value))}{value:g} {self.pattern}"
        if self.pattern is OverlayPattern.ITEMS:
            text += " " + " and ".join(f"[{at * self.length}:{(at + 1) * self.length}]" for at in self.listed)
        return text

    def bitmap(self) -> tuple[int, ...]:
        """`listed`, in words of 64 bits."""
        flags = sum(1 << group for group in self.listed)
        return tuple(flags >> shift & 2**64 - 1 for shift in range(0, flags.bit_length(), 64))


def bits_of(element: Element, value: float) -> int:
    return int.from_bytes(encode(element, value), "little")


def overlay(pattern: OverlayPattern, element: Element, value: float, **fields: object) -> Overlay:
    return Overlay(pattern=pattern, bits=bits_of(element, value)).model_copy(update=fields)


class Required(StrEnum):
    """Which of the original's float results a candidate must reproduce. kernels/required.cu applies it."""

    ALL = "all"
    NUMBERS = "numbers"
    """All but NaN: there the original does not work."""
    UNBOUNDED = "unbounded"
    """As `NUMBERS`, and an infinity may become NaN or change its sign, since reordered arithmetic can do that."""
    FINITE = "finite"
    NAN = "NaN"
    """Only NaN, and no integers."""


Piece: TypeAlias = tuple[str, int]
"""A file, and how many of its first bytes."""


def piece_of(buffer: Allocation, as_captured: bool) -> Piece | None:
    """None if its contents are generated."""
    given = (as_captured and buffer.captured) or buffer.given
    return (given.path, min(buffer.size, given.known or buffer.size)) if given and buffer.size else None


def read_piece(piece: Piece) -> bytes:
    path, size = piece
    try:
        with Path(path).open("rb") as file:
            data = file.read(size)
    except OSError:
        data = b""
    if len(data) < size:
        raise InputError(f"The captured contents in {path} are missing or cut short. Capture again, on this machine.")
    return data
