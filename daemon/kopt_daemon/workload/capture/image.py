"""What a capture holds of a launch's device memory, by address."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kopt_daemon.core.base import digest
from kopt_daemon.core.cache import drafted
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Allocation
from kopt_daemon.workload.capture.store import CapturedLaunch, Saved


class AddressSpan(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Segment(NamedTuple):
    """A span of the program's memory, and where a buffer holds it."""

    span: AddressSpan
    offset: int


class SavedFile(NamedTuple):
    path: str
    size: int


class MemoryImage:
    def __init__(self, folder: Path, launch: CapturedLaunch) -> None:
        self._folder, memory = folder, (*launch.buffers, *launch.pointees)
        self.allocations = sorted({AddressSpan(each.base, each.address + each.reach) for each in memory})
        starts: list[tuple[int, Saved]] = [(each.address, each) for each in memory]
        starts += [(each.address - each.before.saved, each.before) for each in memory]
        self._files = sorted(
            (AddressSpan(start, start + each.saved), folder / Path(each.file).name)
            for start, each in starts
            if each.file
        )
        self._starts = [span.start for span, _ in self._files]

    def allocation_at(self, address: int) -> AddressSpan:
        return self.allocations[bisect_right(self.allocations, address, key=lambda each: each.start) - 1]

    def _parts(self, span: AddressSpan) -> Iterator[tuple[Path, int, int]]:
        """A file, an offset in it and a size, for each part of the span up to the first byte that is not known."""
        at, home = span.start, self.allocation_at(span.start)
        nearby = self._files[bisect_right(self._starts, home.start - 1) : bisect_right(self._starts, span.end)]
        while at < span.end:
            holding = [(each.end, each.start, path) for each, path in nearby if each.start <= at < each.end]
            if not holding:
                return
            end, start, path = max(holding, key=lambda each: (min(each[0], span.end), each[1]))
            yield path, at - start, min(end, span.end) - at
            at = end

    def known(self, span: AddressSpan) -> int:
        """How many of its first bytes were saved."""
        return sum(size for _, _, size in self._parts(span))

    def known_before(self, address: int) -> int:
        """How many bytes of its allocation were saved just before it."""
        base = self.allocation_at(address).start
        starts = (span.start for span, _ in self._files if base <= span.start < address <= span.end)
        return address - min(starts, default=address)

    def read(self, span: AddressSpan) -> NDArray[np.uint8]:
        """As far as it is known."""
        parts = [read_saved(*part) for part in self._parts(span)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def file(self, segments: Sequence[Segment]) -> SavedFile | None:
        """A file that holds them at their offsets, up to the first byte that is not known. Gaps hold zeros."""
        parts = []
        for span, offset in segments:
            end = offset + span.size
            for path, start, size in self._parts(span):
                parts.append((offset, path, start, size))
                offset += size
            if offset < end:
                break
        if not parts:
            return None
        total = parts[-1][0] + parts[-1][3]
        if len(parts) == 1 and parts[0][0] == parts[0][2] == 0:
            return SavedFile(str(parts[0][1]), total)
        joined = self._folder / f"joined-{digest(repr([(at, path.name, *rest) for at, path, *rest in parts]))}.bin"
        if not joined.exists():
            try:
                with drafted(joined) as draft, draft.open("wb") as file:
                    for offset, path, start, size in parts:
                        file.seek(offset)
                        file.write(read_saved(path, start, size).data)
            except OSError as error:
                raise InputError(f"kopt cannot write {joined}: {error.strerror}. Make room there.") from error
        return SavedFile(str(joined), total)

    def behind(self, pointer: int, allocation: Allocation) -> SavedFile | None:
        """What a buffer of that size and lead would hold, whose kernel was passed this pointer."""
        start, home = pointer - allocation.lead * allocation.element.size, self.allocation_at(pointer)
        span = AddressSpan(start, min(start + allocation.size, home.end))
        return self.file([Segment(span, 0)]) if start >= home.start else None


def read_saved(path: Path | str, start: int, size: int) -> NDArray[np.uint8]:
    try:
        return np.memmap(path, np.uint8, "r", start, size)
    except (OSError, ValueError):
        raise InputError(f"The captured contents in {path} are missing or cut short. Capture again.") from None
