"""The contents that files gave, held on the device for the cases that copy them."""

from collections.abc import Iterable

from kopt_daemon.core.launch import Allocation
from kopt_daemon.devices.backend import Backend, Region
from kopt_daemon.devices.buffer_contents import Piece, piece_of
from kopt_daemon.targets.cuda.runner.messages import Case

_SPARE_SHARE, _MOST_SPARE_BYTES = 16, 4 << 30


def _pieces(case: Case) -> set[Piece]:
    return {piece for each in case.launch.buffers if (piece := piece_of(each, case.as_captured))}


class GivenContents:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._regions: dict[Piece, Region] = {}
        self._spare_bytes = min(backend.free_bytes() // _SPARE_SHARE, _MOST_SPARE_BYTES)

    def place(self, case: Case, buffer: Allocation) -> tuple[int, int]:
        """Their address, and their number of elements. Zeros for a buffer whose contents are generated."""
        piece = piece_of(buffer, case.as_captured)
        return (self._regions[piece].address, piece[1] // buffer.element.size) if piece else (0, 0)

    def lacking(self, case: Case) -> list[Piece]:
        return sorted(_pieces(case) - self._regions.keys())

    def hold(self, piece: Piece, data: bytes) -> None:
        self._regions[piece] = region = self._backend.allocate(len(data))
        self._backend.write(region.address, data)

    def trim(self, cases: Iterable[Case]) -> None:
        """Keeps what the cases need, and the newest of the rest: each trial comes back to the same large files."""
        needed, spare = {piece for case in cases for piece in _pieces(case)}, 0
        for piece in [each for each in reversed(self._regions) if each not in needed]:
            spare += self._regions[piece].size
            if spare > self._spare_bytes:
                self._regions.pop(piece).close()

    def release(self) -> None:
        while self._regions:
            self._regions.popitem()[1].close()
