"""Follows the pointers that a captured launch's buffers and variables hold, and finds what types they lead to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from kopt_daemon.core.element import Element
from kopt_daemon.source.declarations.signature import POINTER_BYTES, Field
from kopt_daemon.workload.capture.image import AddressSpan, MemoryImage

UNTYPED = "memory behind pointers"


@dataclass
class Pointees:
    """What the pointers in one place of a table or struct lead to."""

    name: str
    pointer: Field | None
    """Their type, if it is known."""
    bounds: dict[AddressSpan, tuple[int, int]] = field(default_factory=dict)
    """The lowest and the highest of them, by allocation."""
    holds_pointers: bool = False

    @property
    def element(self) -> Element | None:
        return self.pointer.item if self.pointer and self.pointer.levels == 1 else None


def member_at(struct: Field, offset: int) -> Field | None:
    """The pointer, or array of pointers, at that offset."""
    return next((each for each in struct.fields if each.levels and 0 <= offset - each.offset < each.own_size), None)


class StoredPointers:
    def __init__(self, image: MemoryImage) -> None:
        self._image = image
        self._starts, self._ends = np.array(image.allocations, np.uint64).reshape(-1, 2).T
        self._pointees: dict[str, Pointees] = {}
        self._waiting: list[tuple[Pointees, AddressSpan]] = []

    def scan(self, name: str, pointer: Field | None, contents: NDArray[np.uint8]) -> bool:
        """Whether the memory that `pointer` points to holds any. It starts with `contents`."""
        words = contents[: len(contents) // POINTER_BYTES * POINTER_BYTES].view(np.uint64)
        if not len(self._starts):
            return False
        places = np.flatnonzero((words >= self._starts[0]) & (words <= self._ends.max()))
        homes = np.searchsorted(self._starts, words[places], "right") - 1
        is_inside = words[places] < self._ends[homes]
        has_ends = bool((words[places] == self._ends[homes]).any())
        places, homes = places[is_inside], homes[is_inside]
        for pointees, chosen in self._by_type(name, pointer, places):
            self._add(pointees, words[places[chosen]], homes[chosen])
        return bool(len(places)) or has_ends

    def follow(self) -> list[Pointees]:
        """All that the scanned pointers lead to, in any number of steps."""
        while self._waiting:
            pointees, span = self._waiting.pop()
            pointees.holds_pointers |= self.scan(pointees.name, pointees.pointer, self._image.read(span))
        return [each for each in self._pointees.values() if each.bounds]

    def _by_type(
        self, name: str, pointer: Field | None, places: NDArray[np.intp]
    ) -> Iterator[tuple[Pointees, NDArray[np.bool_]]]:
        if pointer and pointer.levels == 1 and pointer.fields and (stride := _stride(pointer)):
            offsets = places * POINTER_BYTES % stride
            for offset in np.unique(offsets):
                member = member_at(pointer, int(offset))
                yield self._named(member.name if member else UNTYPED, member), offsets == offset
        elif pointer and pointer.levels > 1:
            yield self._named(f"{name}[]", replace(pointer, levels=pointer.levels - 1)), places >= 0
        else:
            yield self._named(UNTYPED, None), places >= 0

    def _named(self, name: str, pointer: Field | None) -> Pointees:
        return self._pointees.setdefault(name, Pointees(name, pointer))

    def _add(self, pointees: Pointees, addresses: NDArray[np.uint64], homes: NDArray[np.intp]) -> None:
        order = np.argsort(addresses)
        found, firsts = np.unique(homes[order], return_index=True)
        for index, own in zip(found, np.split(addresses[order], firsts[1:]), strict=False):
            home, low, high = self._image.allocations[index], int(own[0]), int(own[-1])
            old_low, old_high = pointees.bounds.get(home, (home.end, home.start))
            pointees.bounds[home] = min(low, old_low), max(high, old_high)
            if low < old_low and pointees.element is None:
                self._waiting.append((pointees, AddressSpan(low + -low % POINTER_BYTES, old_low)))


def _stride(struct: Field) -> int:
    """A variable's size is that of all its items."""
    if struct.sort == "pointer":
        return struct.size
    end = max(each.offset + each.own_size for each in struct.fields)
    return end + -end % max(struct.alignment, POINTER_BYTES)


def spans_of(pointees: Pointees, others: Sequence[tuple[int, Element | None]]) -> Iterator[AddressSpan]:
    """To the end of each allocation or, in a pool, to the next of the `others` that points to another type."""
    for home, (low, high) in sorted(pointees.bounds.items()):
        later = (address for address, element in others if high < address < home.end and element != pointees.element)
        yield AddressSpan(low, min(later, default=home.end))
