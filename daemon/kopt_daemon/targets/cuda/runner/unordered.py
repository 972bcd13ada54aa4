"""Compares outputs whose order depends on atomics, by putting their records in the original's order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kopt_daemon.devices.backend import Backend
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.targets.cuda.runner.buffers import CaseBuffers
from kopt_daemon.targets.cuda.runner.messages import Compaction
from kopt_daemon.targets.cuda.runner.probes import BufferView

_Array = np.ndarray[Any, Any]
_MOST_LISTS = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RecordOrder:
    """The records of one compaction in one case. A record may move only among the places of its own counter."""

    def __init__(
        self, backend: Backend, originals: dict[str, BufferView], places: dict[str, _Array], counts: _Array
    ) -> None:
        """`places` has a row of indices for each record. `counts` has the records of each counter, in that order."""
        self._backend, self._places = backend, places
        self._segments = np.repeat(np.arange(len(counts), dtype=np.uint64), counts)
        self._wanted = {name: _read(backend, originals[name])[at] for name, at in places.items()}
        self._checksum = self._sum_of_hashes(self._wanted)

    def arrange(self, views: dict[str, BufferView]) -> bool:
        """Reorders the records in `views`. Returns whether they are the original's, bit for bit."""
        contents = {name: _read(self._backend, views[name]).copy() for name in self._places}
        records = {name: contents[name][at] for name, at in self._places.items()}
        is_same = self._sum_of_hashes(records) == self._checksum
        pairing = None if is_same else self._pairing(records, views)
        for name, at in self._places.items():
            contents[name][at] = self._wanted[name] if is_same else records[name][pairing]
            self._backend.write(views[name].address, contents[name].tobytes())
        return is_same

    def _sum_of_hashes(self, records: dict[str, _Array]) -> int:
        """No order changes it, and unlike a sort it is quick at the timed shapes."""
        hashes = self._segments + np.uint64(1)
        for column in (column for rows in records.values() for column in rows.T):
            for _ in range(2):
                hashes = (hashes ^ hashes >> np.uint64(32) ^ column) * _MULTIPLIER
        return int((hashes ^ hashes >> np.uint64(29)).sum())

    def _pairing(self, records: dict[str, _Array], views: dict[str, BufferView]) -> _Array:
        """The record of the same rank as each of the original's. Columns that rounding left alone rank first."""
        columns = [
            (_sortable(got, views[name]), _sortable(wanted, views[name]))
            for name, rows in records.items()
            for got, wanted in zip(rows.T, self._wanted[name].T, strict=True)
        ]
        columns.sort(key=lambda pair: np.array_equal(np.sort(pair[0]), np.sort(pair[1])))
        got, wanted = (np.lexsort([*side, self._segments]) for side in zip(*columns, strict=True))
        pairing = np.empty_like(got)
        pairing[wanted] = got
        return pairing


def find_order(
    backend: Backend,
    compaction: Compaction,
    originals: dict[str, BufferView],
    again: CaseBuffers,
    run: Callable[[CaseBuffers], None],
) -> RecordOrder | None:
    """None unless a second run of the original, in the buffers `again`, differs from the first only by that order.

    That run starts with the records' buffers poisoned, which shows the places that it writes.
    """
    if not {compaction.counter, *compaction.buffers} <= originals.keys():
        return None
    again.fill()
    before = {name: _read(backend, again.views[name]) for name in (compaction.counter, *compaction.buffers)}
    for name in compaction.buffers:
        again.fills[name] = again.fills[name]._replace(contents=Contents.POISON)
    again.fill()
    poison = {name: _read(backend, again.views[name]) for name in compaction.buffers}
    run(again)
    written = {
        name: np.flatnonzero(
            (_read(backend, again.views[name]) != poison[name]) | (_read(backend, originals[name]) != before[name])
        )
        for name in compaction.buffers
    }
    counts = (_read(backend, originals[compaction.counter]) - before[compaction.counter]).astype(np.int64)
    # All of the counter's elements count these records, or one does.
    for segments in (counts, *np.unique(counts)[::-1][:_MOST_LISTS, None]):
        total = int(segments.sum())
        if total > 0 and segments.min() >= 0 and all(len(at) and len(at) % total == 0 for at in written.values()):
            order = RecordOrder(backend, originals, {n: at.reshape(total, -1) for n, at in written.items()}, segments)
            return order if order.arrange(again.views) else None
    return None


def _read(backend: Backend, view: BufferView) -> _Array:
    return np.frombuffer(backend.read(view.address, view.size), f"u{view.element.size}")


def _sortable(bits: _Array, view: BufferView) -> _Array:
    """Unsigned integers in the order of the floats that the bits stand for."""
    sign = bits.dtype.type(1 << 8 * view.element.size - 1)
    return np.where(bits & sign, ~bits, bits | sign) if view.element.is_float else bits
