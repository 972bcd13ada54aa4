"""Whether the rows of a strided output overlap at a shape, so that the original's own threads would race."""

from collections.abc import Callable
from functools import cached_property

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.shape import Shape
from kopt_daemon.ptx.block_races import last_blocks_collide
from kopt_daemon.ptx.footprint import corner_footprint, trace_footprint
from kopt_daemon.workload.binding import bind_plan
from kopt_daemon.workload.dimensions import Array, Strides


class StridedOutputs:
    def __init__(self, build: Build, strides: Strides, usual: Callable[[], Launch | None]) -> None:
        """The `usual` launch shows which buffers are written."""
        self._build, self._strides, self._usual = build, strides, usual
        self._collisions: dict[tuple[tuple[str, int], ...], bool] = {}

    @cached_property
    def _arrays(self) -> list[Array]:
        launch = self._usual() if self._strides.arrays else None
        uses = trace_footprint(self._build.binary, launch).buffers if launch else {}
        return [each for each in self._strides.arrays if each.name not in uses or uses[each.name].written]

    def overlap(self, shape: Shape) -> bool:
        """By their layouts' formulas."""
        return any(each.overlaps(shape) for each in self._arrays)

    def collide(self, launch: Launch) -> bool:
        """By a trace. A traced layout is learnt at one shape, and its rows may be longer at others."""
        if not (self._build.plan.is_traced and self._arrays):
            return False
        if (key := tuple(launch.shape.items())) not in self._collisions:
            outgrown = (each for each in self._arrays if self._outgrows_stride(each, launch.shape))
            binary = self._build.binary
            self._collisions[key] = any(last_blocks_collide(binary, launch, each.name) for each in outgrown)
        return self._collisions[key]

    def _outgrows_stride(self, array: Array, shape: Shape) -> bool:
        """With its strides at 0, all that is touched of a buffer is one row."""
        plan = self._build.plan
        unsized = plan.with_buffers(each.model_copy(update={"extent": "1", "axes": ()}) for each in plan.buffers)
        try:
            packed = bind_plan(unsized, shape | {axis.stride: 0 for axis in array.axes})
        except InputError:
            return False
        row = corner_footprint(self._build.binary, packed).buffers.get(array.name)
        steps = (abs(shape[axis.stride]) * axis.unit for axis in array.axes if array.length(axis, shape) > 1)
        return row is not None and any(step < row.high - row.low for step in steps)
