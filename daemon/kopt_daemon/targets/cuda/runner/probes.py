"""The calls to kopt's own kernels, which fill and compare buffers where they live."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.devices.backend import Backend, LoadedModule
from kopt_daemon.devices.buffer_contents import Contents, Overlay, Required
from kopt_daemon.devices.support_kernels import CONTENTS_CODES, ELEMENT_CODES, PATTERN_CODES, REQUIRED_CODES
from kopt_daemon.gate.tolerance import FORMATS, JUMP, Allowance, Format, Spread
from kopt_daemon.targets.cuda.runner.given import GivenContents

_TALLY = struct.Struct("<6Q4d1024s")
_OVERLAY = struct.Struct("<q6Q")
_MAX_TALLIES = 512
pack_word = struct.Struct("<Q").pack
pack_real = struct.Struct("<d").pack


@dataclass(frozen=True)
class BufferView:
    """A buffer on the device, with the bytes of guard band on each side."""

    address: int
    element: Element
    count: int
    before: int = 0
    after: int = 0

    @property
    def size(self) -> int:
        return self.count * self.element.size

    def packed(self) -> bytes:
        return struct.pack("<Qq", self.address, ELEMENT_CODES[self.element])

    def with_bands(self) -> list[bytes]:
        return [self.packed(), pack_word(self.count), pack_word(self.before), pack_word(self.after)]


class FillSpec(NamedTuple):
    element: Element
    contents: Contents
    seed: int
    values: tuple[float, float] | None
    given: tuple[int, int] = (0, 0)
    """The address of contents to copy, if they are not generated, and their number."""
    segments: int = 0
    distinct: bool = False
    integer_lanes: tuple[bool, ...] = ()
    planted: tuple[int, int] = (0, 0)
    """The address of a table of 64-bit patterns, and their number."""
    overlay: Overlay | None = None
    listed: tuple[int, int] = (0, 0)
    """The address of the overlay's bitmap, and its words."""

    def packed(self) -> bytes:
        low, high = self.values or (0, 0)
        codes = ELEMENT_CODES[self.element], CONTENTS_CODES[self.contents]
        lanes = len(self.integer_lanes), sum(flag << lane for lane, flag in enumerate(self.integer_lanes))
        words = *self.given, self.segments, self.distinct, *lanes, *self.planted
        drawn = struct.pack("<Qddii8Q", self.seed, low, high, *codes, *words)
        if (overlay := self.overlay) is None:
            return drawn + _OVERLAY.pack(-1, *[0] * 6)
        pattern = PATTERN_CODES[overlay.pattern]
        return drawn + _OVERLAY.pack(
            pattern, overlay.bits, overlay.either_sign, overlay.length, overlay.phase, *self.listed
        )


class Tally(NamedTuple):
    changed: int
    nonfinite: bool
    band_broken: bool
    jumps: int
    mismatches: int
    first: int
    spread: Spread
    histogram: bytes

    @property
    def exponents(self) -> tuple[int, ...]:
        return struct.unpack("<256I", self.histogram)


class Probes:
    """`observe`, `distance` and `compare` queue work; `collect` waits and returns their tallies in order."""

    def __init__(self, backend: Backend, support: LoadedModule, multiprocessors: int) -> None:
        self._backend = backend
        self._support = support
        self._tallies = backend.allocate(_TALLY.size * _MAX_TALLIES)
        self._queued = 0
        self.given = GivenContents(backend)
        serial = LaunchConfig(grid=(1, 1, 1), block=(1, 1, 1))
        wide = LaunchConfig(grid=(max(multiprocessors, 1) * 8, 1, 1), block=(256, 1, 1))
        self._geometries = (wide.model_copy(update={"grid": (16, 1, 1)}), wide) if multiprocessors else (serial, serial)
        backend.memset(self._tallies.address, 0, _TALLY.size * _MAX_TALLIES)

    def fill(self, view: BufferView, fill: FillSpec, jitter: float = 0.0, jitter_seed: int = 0) -> None:
        self.launch("kopt_fill", view, [*view.with_bands(), fill.packed(), pack_real(jitter), pack_word(jitter_seed)])

    def observe(self, view: BufferView, fill: FillSpec) -> None:
        self.tally("kopt_observe", view, [*view.with_bands(), fill.packed()])

    def distance(self, other: BufferView, truth: BufferView, ceiling: float, scale: float) -> None:
        rounding = sum(FORMATS[view.element].epsilon / 2 for view in (other, truth) if view.element.is_float)
        limits = map(pack_real, (rounding, ceiling, scale, JUMP))
        self.tally("kopt_distance", other, [other.packed(), truth.packed(), pack_word(other.count), *limits])

    def compare(
        self, view: BufferView, fill: FillSpec, expected: tuple[BufferView, BufferView] | None, allowance: Allowance
    ) -> None:
        """`expected` is the original's output and the truth; without it, the buffer must be untouched."""
        views = [side.packed() for side in expected] if expected else [bytes(16)] * 2
        limits = [struct.pack("<5d", *allowance), struct.pack("<3d", *FORMATS.get(view.element, Format(0, 0, 0)))]
        self.tally("kopt_compare", view, [*view.with_bands(), fill.packed(), *views, *limits])

    def waive(self, view: BufferView, original: BufferView, required: Required) -> None:
        code = struct.pack("<i", REQUIRED_CODES[required])
        self.launch("kopt_waive", view, [view.packed(), original.packed(), pack_word(view.count), code])

    def relocate(self, view: BufferView, moves: int, move_count: int) -> None:
        """`moves` is the address of a table as in kernels/relocate.cu."""
        self.launch("kopt_relocate", view, [*map(pack_word, (view.address, view.size // 8, moves, move_count))])

    def collect(self, names: Iterable[str]) -> dict[str, Tally]:
        size, self._queued = self._queued * _TALLY.size, 0
        if not size:
            return {}
        data = self._backend.read(self._tallies.address, size)
        self._backend.memset(self._tallies.address, 0, size)
        tallies = (
            Tally(
                row[0], bool(row[1]), bool(row[2]), row[3], row[4], ~row[5] % 2**64,
                Spread(row[6:8], row[8:10]), row[10],
            )
            for row in _TALLY.iter_unpack(data)
        )  # fmt: skip
        return dict(zip(names, tallies, strict=True))

    def tally(self, kernel: str, view: BufferView, arguments: list[bytes]) -> None:
        assert self._queued < _MAX_TALLIES, "a kernel's parameters cannot name this many buffers"
        self.launch(kernel, view, [*arguments, pack_word(self._tallies.address + self._queued * _TALLY.size)])
        self._queued += 1

    def launch(self, kernel: str, view: BufferView, arguments: list[bytes]) -> None:
        self._support.launch(kernel, self._geometries[view.count > 16384], arguments)
