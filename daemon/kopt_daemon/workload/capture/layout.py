"""Lays the memory that a captured launch reaches out in buffers. What overlaps in the program shares one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kopt_daemon.core.element import Element
from kopt_daemon.workload.capture.image import AddressSpan, Segment

_CONGRUENCE = 32
"""An address keeps its remainder by this, and so its alignment for every access."""
_GAP = 256


@dataclass(frozen=True)
class Area:
    """What the kernel may reach through one argument, or through the pointers stored in one place."""

    name: str
    element: Element | None
    """None for items of mixed or unknown types."""
    alignment: int
    spans: tuple[AddressSpan, ...]
    pointer: int | None
    """The argument's value. None for stored pointers."""
    is_read: bool = True
    is_written: bool = True
    steers: bool = True
    holds_pointers: bool = False
    touched: int = 0
    """The address up to which the kernel is seen to go."""
    is_traced: bool = False
    """The kernel is known to stay within `spans`."""
    is_end: bool = False
    """It only marks where another pointer's range ends."""


@dataclass(frozen=True)
class SharedBuffer:
    """The areas that one buffer holds, an argument first if there is one."""

    areas: tuple[Area, ...]

    @property
    def name(self) -> str:
        return self.areas[0].name

    @property
    def element(self) -> Element | None:
        elements = {each.element for each in self.areas}
        return elements.pop() if len(elements) == 1 else None

    @cached_property
    def segments(self) -> list[Segment]:
        """Spans that touch are joined, and the others follow each other with a gap."""
        joined: list[AddressSpan] = []
        for span in sorted(span for area in self.areas for span in area.spans):
            if joined and span.start <= joined[-1].end:
                joined[-1] = AddressSpan(joined[-1].start, max(joined[-1].end, span.end))
            else:
                joined.append(span)
        if [area.pointer for area in self.areas] == [joined[0].start]:
            return [Segment(joined[0], 0)]
        segments, free = [], 0
        for span in joined:
            segments.append(Segment(span, offset := free + (span.start - free) % _CONGRUENCE))
            free = offset + span.size + _GAP
        return segments

    @property
    def size(self) -> int:
        return self.segments[-1].offset + self.segments[-1].span.size

    def offset_of(self, address: int) -> int:
        span, offset = next(each for each in reversed(self.segments) if each.span.start <= address)
        return offset + address - span.start


def share(areas: Sequence[Area], must_share: Callable[[Area, Area], bool]) -> list[SharedBuffer]:
    """Areas that meet go into one buffer, if `must_share` says so. It gets first the one that starts lower."""
    groups = {area.name: [area] for area in areas}
    reaching: list[tuple[AddressSpan, Area]] = []
    placed = [(span, area) for area in areas for span in area.spans]
    for span, area in sorted(placed, key=lambda each: each[0]):
        reaching = [each for each in reaching if each[0].end >= span.start]
        for earlier, other in reaching:
            meets = earlier.end > span.start or area.is_end
            if meets and groups[other.name] is not groups[area.name] and must_share(other, area):
                joined = groups[other.name] + groups[area.name]
                groups |= {each.name: joined for each in joined}
        reaching.append((span, area))
    ordered = (sorted(group, key=lambda each: each.pointer or 2**64) for group in groups.values())
    return [SharedBuffer(each) for each in dict.fromkeys(map(tuple, ordered))]
