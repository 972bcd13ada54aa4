"""The plan that is the captured launch itself: its geometry, arguments and buffers, with no dimensions."""

from collections.abc import Iterator
from itertools import permutations

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Given
from kopt_daemon.core.plan import Buffer, Launcher, LaunchPlan, PlanNote
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.ptx.footprint import BufferUse, Footprint, trace_footprint
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.declarations.signature import Field
from kopt_daemon.source.launches.launcher import LAUNCH_ENTRY
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.workload.binding import bind_plan
from kopt_daemon.workload.capture.matching import (
    DecodedArguments,
    KernelMatch,
)
from kopt_daemon.workload.capture.store import Saved
from kopt_daemon.workload.planning import stated_fields

_VECTOR_BYTES = 16
_GENERAL = "it stays right at every size, though the extents above are those of one captured launch"


class OneShape:
    def __init__(self, match: KernelMatch, arguments: DecodedArguments, annotations: Annotations) -> None:
        self._match, self.arguments = match, arguments
        self._notes = [PlanNote(text=each) for each in arguments.notes]
        self.saved: dict[str, Saved] = {name: each.memory for name, each in arguments.buffers.items()}
        widest = [self._widest(name, annotations) for name in arguments.buffers]
        symbols = [self._symbol(field) for field in match.signature.symbols]
        plan = LaunchPlan(
            origin="capture",
            dimensions=(),
            buffers=(*widest, *symbols),
            scalars=tuple(arguments.scalars),
            shapes=(WeightedShape(shape={}),),
            launcher=Launcher(
                ptx=match.binary.ptx, entry=LAUNCH_ENTRY, route=None, attributes=match.launch.geometry.attributes
            ),
            arguments=arguments.slots,
            **stated_fields(annotations, _GENERAL),
        )
        self._footprint: Footprint = trace_footprint(match.binary, bind_plan(plan, {}))
        uses = self._footprint.buffers.values()
        self._indexed = {name for use in uses for name in use.indexes}
        is_steered = any(use.bounds_loop for use in uses) or any(not each.element.is_float for each in symbols)
        self._is_traced = self._footprint.complete and not is_steered
        self.plan = plan.with_buffers([*map(self._sized, widest), *symbols]).noting(*self._notes, *self._overlaps())

    def given(self, name: str) -> Given | None:
        return next((each.given for each in self.plan.buffers if each.name == name), None)

    def _widest(self, name: str, annotations: Annotations) -> Buffer:
        """It reaches to the end of its allocation. Items of mixed or unknown types are plain words."""
        field, memory = self.arguments.buffers[name]
        alignment = field.alignment if field and field.size else min(memory.address & -memory.address, _VECTOR_BYTES)
        element = (field.element if field and not field.integer_lanes else None) or _word(alignment | memory.reach)
        if stated := annotations.alignments.get(name):
            alignment = max(alignment, int(stated.text))
        return Buffer(name=name, element=element, extent=str(max(memory.reach // element.size, 1)), alignment=alignment)

    def _symbol(self, field: Field) -> Buffer:
        variable, name = self._match.variables[field.name], field.name.rpartition("::")[2]
        if field.sort == "pointer" or variable.has_pointer:
            raise UnplannedError(f"The variable `{name}` holds a pointer, which a capture does not follow. Pass it in.")
        if variable.size != field.size:
            raise UnplannedError(f"The variable `{name}` has changed its size since the capture. Capture again.")
        element, path = field.element or _word(field.alignment), self._match.path_of(variable)
        if path is None and not element.is_float:
            if self._match.stored.is_dry:
                raise UnplannedError(f"An earlier kernel may fill `{name}`. Run `kopt capture`.")
            raise UnplannedError(
                f"The capture lacks the contents of `{name}`, which is too large. Pass it as a buffer."
            )
        self.saved[name] = variable
        # Real coefficients are often symmetric or zero, which would hide a mistake.
        given = Given(path=path, timed_only=element.is_float and field.lanes > 1) if path else None
        extent = str(variable.size // element.size)
        return Buffer(
            name=name, element=element, extent=extent, alignment=field.alignment, symbol=field.name, given=given
        )

    def _sized(self, buffer: Buffer) -> Buffer:
        name, use = buffer.name, self._footprint.buffers.get(buffer.name)
        memory, touched = self.arguments.buffers[name].memory, use.high if use else 0
        is_traced = self._is_traced and name not in self._indexed
        if is_traced and use and use.low < 0:
            raise UnplannedError(
                f"The kernel reads before `{name}`, and a capture starts there. Pass the array's start."
            )
        # A trace samples the grid, so an allocation that is not much larger is the safer of the two.
        size = touched if is_traced and 2 * touched < memory.reach else self._room(name, touched)
        given = None
        if self._needs_contents(buffer, use):
            is_steering = not buffer.element.is_float and (use is None or use.indexes or use.bounds_loop)
            path, is_whole = self._match.path_of(memory), memory.saved >= memory.reach
            if path and memory.saved >= max(min(touched, size), 1) and (is_traced or is_whole or not is_steering):
                size, given = min(size, memory.saved), Given(path=path)
            elif path and is_steering:
                given = Given(path=path, known=memory.saved // buffer.element.size * buffer.element.size)
                text = f"The capture has only the start of `{name}`, so kopt repeats its last value. See --max-buffer."
                self._notes += [PlanNote(text=text)] * (size > memory.saved)
            else:
                self._without_contents(buffer, use)
        return buffer.model_copy(update={"extent": str(max(-(-size // buffer.element.size), 1)), "given": given})

    def _room(self, name: str, touched: int) -> int:
        """In a pool, a buffer ends before the launch's next one, unless the kernel is seen to go past that."""
        own = self.arguments.buffers[name].memory
        others = (each.memory for each in self.arguments.buffers.values() if each.memory.base == own.base)
        gaps = [gap for other in others if (gap := other.address - own.address) >= max(touched, 1)]
        return min([own.reach, *gaps])

    def _needs_contents(self, buffer: Buffer, use: BufferUse | None) -> bool:
        """An output keeps none: it may hold an earlier launch's result, and then the kernel would seem idle."""
        if buffer.element.is_float:
            return bool(use and (use.indexes or use.bounds_loop) and not use.written)
        return use.read if use else not self._footprint.complete

    def _without_contents(self, buffer: Buffer, use: BufferUse | None) -> None:
        in_graph = self._match.launch.in_graph
        cause = "it was launched in a CUDA graph" if in_graph else "it is larger than the capture's limit"
        fix = "Capture a run without graphs" if in_graph else "Capture again with --max-buffer or --kernel"
        if self._match.stored.is_dry:
            cause, fix = "an earlier kernel computes it", "Run `kopt capture`"
        if not buffer.element.is_float and (use is None or use.indexes or use.bounds_loop):
            raise UnplannedError(f"The capture lacks the indices in `{buffer.name}`, since {cause}. {fix}.")
        self._notes.append(PlanNote(text=f"kopt generates `{buffer.name}`, since {cause}."))

    def _overlaps(self) -> Iterator[PlanNote]:
        uses = self._footprint.buffers
        touched = [(name, each.memory.address) for name, each in self.arguments.buffers.items() if name in uses]
        for (first, start), (second, other) in permutations(touched, 2):
            is_written = uses[first].written or uses[second].written
            if self._is_traced and is_written and start < other < start + uses[first].high:
                text = f"`{first}` and `{second}` overlap in the program, but not in kopt"
                yield PlanNote(kind="unverified", text=text)


def _word(alignment: int) -> Element:
    return Element.U8 if alignment % 4 else Element.U32
