"""The plan that is the captured launch itself: its geometry, arguments and buffers, with no dimensions."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Allocation, Relocation
from kopt_daemon.core.plan import Buffer, Launcher, LaunchPlan, PlanNote, Slot
from kopt_daemon.core.shape import WeightedShape
from kopt_daemon.ptx.footprint import Footprint, is_sampled, trace_footprint
from kopt_daemon.ptx.sliced import slice_kernel
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.declarations.signature import Field
from kopt_daemon.source.launches.launcher import LAUNCH_ENTRY
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.workload.binding import bind_plan
from kopt_daemon.workload.capture.contents import CapturedContents, word_for
from kopt_daemon.workload.capture.image import AddressSpan, MemoryImage, SavedFile, read_saved
from kopt_daemon.workload.capture.layout import Area, SharedBuffer, share
from kopt_daemon.workload.capture.matching import DecodedArguments, KernelMatch
from kopt_daemon.workload.capture.stored_pointers import Pointees, StoredPointers, spans_of
from kopt_daemon.workload.planning import stated_fields

_VECTOR_BYTES = 16
_LARGEST_OWN = 1 << 30
_GENERAL = "it stays right at every size, though the extents above are those of one captured launch"
_ADDRESSES = (None, Element.I64, Element.U64)


class OneShape:
    """`plan` keeps apart what it can, so that it holds at other sizes too. Where the program overlaps buffers that
    the kernel writes, `aliased` has them as the program does."""

    def __init__(self, match: KernelMatch, arguments: DecodedArguments, annotations: Annotations) -> None:
        self._match, self.arguments = match, arguments
        self._image = image = MemoryImage(match.stored.path, match.launch)
        self._contents = contents = CapturedContents(match, image)
        widest = [self._widest(name, annotations) for name in arguments.buffers]
        self._symbols = [contents.variable(field) for field in match.signature.symbols]
        self._textures = [contents.texture(*each) for each in arguments.textures.items()]
        self._draft = LaunchPlan(
            origin="capture",
            dimensions=(),
            buffers=(*widest, *self._textures, *self._symbols),
            scalars=tuple(arguments.scalars),
            shapes=(WeightedShape(shape={}),),
            launcher=Launcher(
                ptx=match.binary.ptx, entry=LAUNCH_ENTRY, route=None, attributes=match.launch.geometry.attributes
            ),
            arguments=arguments.slots,
            caveats=tuple(PlanNote(text=each) for each in arguments.notes),
            **stated_fields(annotations, _GENERAL),
        )
        self._footprint: Footprint = trace_footprint(match.binary, bind_plan(self._draft, {}))
        self._is_sampled = is_sampled(match.launch.geometry)
        self._kernel = slice_kernel(match.binary.ptx, match.binary.entry)
        self._has_guesses = bool(self._kernel and self._kernel.has_guessed_branches)
        uses = self._footprint.buffers.values()
        self._indexed = {name for use in uses for name in use.indexes}
        stored = StoredPointers(image)
        self._pointees: list[Pointees] = []
        self._holders = {*self._holding_arguments(stored), *self._holding_variables(stored)}
        self._pointees, self._ends = self._followed(stored), set(self._range_ends())
        is_steered = any(use.bounds_loop for use in uses) or any(not each.element.is_float for each in self._symbols)
        self._is_traced = self._footprint.complete and not (is_steered or self._pointees or self._ends)
        self._areas = [*map(self._argument_area, widest), *map(self._stored_area, self._pointees)]
        self.plan = self._laid_out(self._cannot_part)
        aliased = self._laid_out(lambda *pair: self._cannot_part(*pair) or self._affect_each_other(*pair))
        self.aliased = aliased if len(aliased.buffers) < len(self.plan.buffers) else None

    def buffer(self, name: str) -> Buffer | None:
        return next((each for each in self.plan.buffers if each.name == name), None)

    def saved(self, allocation: Allocation) -> SavedFile | None:
        """The start of an inferred buffer, if the kernel reads that and the capture has it."""
        own = self.buffer(allocation.name)
        if own is None or (given := own.given or next(iter(own.captured), None)) is None:
            return None
        if own.symbol:
            return SavedFile(given.path, int(own.extent) * own.element.size)
        return self._image.behind(self.arguments.buffers[own.name].memory.address, allocation)

    def _widest(self, name: str, annotations: Annotations) -> Buffer:
        """It reaches to the end of its allocation. Items of mixed or unknown types are plain words."""
        field, memory = self.arguments.buffers[name]
        alignment = min(memory.address & -memory.address, _VECTOR_BYTES)
        if field and field.sort == "pointer" and field.size and field.levels == 1:
            alignment = field.alignment
        element = self._element(name) or word_for(alignment | memory.reach)
        if stated := annotations.alignments.get(name):
            alignment = max(alignment, int(stated.text))
        return Buffer(name=name, element=element, extent=str(max(memory.reach // element.size, 1)), alignment=alignment)

    def _element(self, name: str) -> Element | None:
        field = self.arguments.buffers[name].field
        if field is None or field.integer_lanes or field.levels > 1:
            return None
        return field.element if field.sort == "pointer" else field.item

    def _may_hold_pointers(self, pointer: Field | None, element: Element | None) -> bool:
        """An integer that looks like an address is taken for one only if the trace lost its way."""
        return _points_to_pointers(pointer) or (element in _ADDRESSES and not self._footprint.complete)

    def _holding_arguments(self, stored: StoredPointers) -> Iterator[str]:
        for name, (field, memory) in self.arguments.buffers.items():
            if not self._may_hold_pointers(field, self._element(name)):
                continue
            use = self._footprint.buffers.get(name)
            start, room = memory.address + -memory.address % 8, self._room(name, use.high if use else 0)
            is_read = use.read if use else not self._footprint.complete
            found = is_read and stored.scan(name, field, self._image.read(AddressSpan(start, memory.address + room)))
            if use and use.read and not found and field and field.levels > 1:
                raise self._contents.unknown(f"It does not show what the pointers in `{name}` lead to.")
            yield from [name] * (found or _points_to_pointers(field))

    def _holding_variables(self, stored: StoredPointers) -> Iterator[str]:
        for field, buffer in zip(self._match.signature.symbols, self._symbols, strict=True):
            pointer, variable = replace(field, levels=field.levels + 1), self._match.variables[field.name]
            if buffer.given and self._may_hold_pointers(pointer, field.element):
                found = stored.scan(buffer.name, pointer, read_saved(buffer.given.path, 0, variable.size))
                if variable.has_pointer and not found:
                    raise UnplannedError(
                        f"It does not show what the pointer in `{buffer.name}` leads to. Capture again."
                    )
                yield from [buffer.name] * (found or _points_to_pointers(pointer))

    def _followed(self, stored: StoredPointers) -> list[Pointees]:
        found = stored.follow()
        if found and self._match.launch.is_unfollowed:
            raise UnplannedError("Its pointers lead to more allocations than a capture follows. Take them from a pool.")
        for name, variable in self._match.variables.items():
            bounds = (bound for each in found for pair in each.bounds.values() for bound in pair)
            if any(0 <= address - variable.address < variable.size for address in bounds):
                raise UnplannedError(f"It reaches `{name}` both by its name and through a stored pointer. Use one.")
        return found

    def _range_ends(self) -> Iterator[str]:
        """The parameters that the kernel only compares or subtracts, and that follow another in its allocation."""
        buffers, ptx = self.arguments.buffers, self._match.binary.ptx
        if self._kernel is None:
            return
        graph = self._kernel.graph
        for parameter, slot in zip(graph.kernel.parameters, self.arguments.slots, strict=False):
            if isinstance(slot, Slot) and slot.name in buffers.keys() - self._footprint.buffers.keys():
                address = buffers[slot.name].memory.address
                follows = any(0 < address - each.memory.address <= each.memory.reach for each in buffers.values())
                if follows and f"[{parameter.name}]" in ptx:
                    yield from [slot.name] * all(parameter.name not in graph.roots(site) for site in graph.observed)

    def _argument_area(self, buffer: Buffer) -> Area:
        name, use = buffer.name, self._footprint.buffers.get(buffer.name)
        memory, touched = self.arguments.buffers[name].memory, max(use.high, 0) if use else 0
        # The trace guesses what buffers hold, so it may miss accesses. It reports that only for plain parameters.
        may_be_missed = use.follows_data and memory.address == memory.base if use else "." in name and self._has_guesses
        is_traced, lead = self._is_traced and name not in self._indexed and not may_be_missed, 0
        if use and use.low < 0:
            lead = -use.low if is_traced and not use.follows_data else self._image.known_before(memory.address)
            lead += -lead % buffer.element.size
            if lead > memory.address - memory.base:
                raise UnplannedError(f"The kernel reads before the allocation of `{name}`. Run compute-sanitizer.")
        # A trace samples a large grid, so it is trusted only where the allocation is far larger, and may be a pool.
        is_own = memory.address == memory.base and memory.reach <= _LARGEST_OWN and self._is_sampled
        size = touched if is_traced and 2 * touched < memory.reach and not is_own else self._room(name, touched)
        is_unseen = use is None and (may_be_missed or not self._footprint.complete) and name not in self._ends
        return Area(
            name,
            self._element(name),
            buffer.alignment,
            (AddressSpan(memory.address - lead, memory.address + size),),
            pointer=memory.address,
            is_read=use.read if use else is_unseen,
            is_written=use.written if use else is_unseen,
            steers=bool(use.indexes or use.bounds_loop) if use else is_unseen,
            holds_pointers=name in self._holders,
            touched=memory.address + touched,
            is_traced=is_traced,
            is_end=name in self._ends,
        )

    def _stored_area(self, pointees: Pointees) -> Area:
        element, image = pointees.element, self._image
        spans = []
        for span, (_, high) in zip(
            spans_of(pointees, self._pointers()), (pair for _, pair in sorted(pointees.bounds.items())), strict=True
        ):
            known = AddressSpan(span.start, span.start + image.known(span))
            if known.end <= high and not (element and element.is_float):
                raise self._contents.lacking(pointees.name)
            spans.append(span if element and element.is_float else known)
        alignment = min(_VECTOR_BYTES, *(span.start & -span.start for span in spans))
        steers = not (element and element.is_float)
        return Area(
            pointees.name, element, alignment, tuple(spans), None, steers=steers, holds_pointers=pointees.holds_pointers
        )

    def _pointers(self) -> list[tuple[int, Element | None]]:
        """Where each argument's memory starts, and each stored pointer's, with the type there."""
        passed = [(each.memory.address, self._element(name)) for name, each in self.arguments.buffers.items()]
        return passed + [(low, each.element) for each in self._pointees for low, _ in each.bounds.values()]

    def _room(self, name: str, touched: int) -> int:
        """In a pool, a buffer ends before the launch's next one, unless the kernel is seen to go past that."""
        own = self.arguments.buffers[name].memory
        others = (each.memory for each in self.arguments.buffers.values() if each.memory.base == own.base)
        starts = [other.address for other in others]
        starts += [
            low for each in self._pointees if each.element != self._element(name) for low, _ in each.bounds.values()
        ]
        return min([own.reach, *(gap for start in starts if (gap := start - own.address) >= max(touched, 1))])

    def _cannot_part(self, lower: Area, upper: Area) -> bool:
        """A stored address must mean one place, and a range's end must follow its start."""
        return bool(self._holders) or (upper.is_end and upper.element == lower.element)

    def _affect_each_other(self, lower: Area, upper: Area) -> bool:
        is_used = all(each.is_read or each.is_written for each in (lower, upper))
        return is_used and (lower.is_written or upper.is_written) and lower.touched > upper.spans[0].start

    def _laid_out(self, must_share: Callable[[Area, Area], bool]) -> LaunchPlan:
        shared = share(self._areas, must_share)
        homes: dict[str | None, tuple[SharedBuffer, Area]] = {
            area.name: (each, area) for each in shared for area in each.areas
        }

        def aimed(slot: Slot) -> Slot:
            if slot.element or slot.value not in homes:
                return slot
            home, area = homes[slot.value]
            shift = home.offset_of(area.pointer or 0) - home.offset_of(home.areas[0].pointer or 0)
            return slot.model_copy(update={"value": home.name, "shift": shift})

        made = [self._contents.buffer(each) for each in shared]
        symbols = (each.model_copy(update={"holds_pointers": each.name in self._holders}) for each in self._symbols)
        moves = (
            Relocation(address=span.start, size=span.size, buffer=each.name, offset=offset)
            for each in (shared if self._holders else ())
            for span, offset in each.segments
            if span.size
        )
        plan = self._draft.with_slots(aimed).with_buffers([*(each for each, _ in made), *self._textures, *symbols])
        plan = plan.noting(*(PlanNote(text=note) for _, note in made if note))
        return plan.model_copy(update={"relocations": tuple(sorted(moves, key=lambda each: each.address))})


def _points_to_pointers(pointer: Field | None) -> bool:
    return pointer is not None and (pointer.levels > 1 or any(each.levels for each in pointer.fields))
