"""A launch plan: how to run a kernel, as functions of its named dimensions.

Every `str` that stands for a number is an expression in the language of `core.expression`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Literal, Self

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Dim3, Given, LaunchAttributes, LaunchSequence, Relocation, Setup, Texture
from kopt_daemon.core.shape import Shape, WeightedShape

OPT_IN = "launch.opt_in"
"""The launcher's output that holds the dynamic shared memory which the host has opted in to; 0 if it has not."""
UNKNOWN_OPT_IN = -1
TRACED = "traced"
"""In place of an extent that no formula gives: the original is traced at each shape, and gets what it touches."""


class Range(Frozen):
    """Values from `low` up to, but not including, `high`."""

    low: str
    high: str
    offsets: bool = False
    """They are sorted instead: the first is `low` and the last is `high`."""
    trip_counts: bool = False
    """They are the lengths of loops, so `high` stays small where the kernel is timed."""
    distinct: bool = False
    """No two are equal. Only the gate sets it, for an original that races otherwise."""

    @property
    def bounds(self) -> tuple[str, str]:
        return self.low, self.high

    def with_bounds(self, change: Callable[[str], str]) -> Self:
        return self.model_copy(update={"low": change(self.low), "high": change(self.high)})


class Axis(Frozen):
    stride: str
    count: str
    unit: int
    """The bytes that one unit of the stride covers."""
    step: int = 1
    """Accesses are misaligned unless the stride is a multiple of this."""


class Layout(Frozen):
    """How strides place a buffer's rows, which keeps them from overlapping. Its counts may be too large."""

    run: str
    """The bytes that are contiguous."""
    axes: tuple[Axis, ...]
    """From the innermost."""


class Tracing(Frozen):
    """What traces of the original show of its dimensions, where formulas for the extents do not."""

    symbols: dict[str, str]
    """`Binary.symbols`, for the launcher's PTX, which holds the kernel too."""
    layouts: dict[str, Layout] = {}
    idle: tuple[str, ...] = ()
    """The dimensions that add neither threads nor turns of a loop."""
    totals: tuple[str, ...] = ()
    """Those that count a flat index, which the kernel divides by other dimensions."""


class Buffer(Frozen):
    name: str
    element: Element
    lanes: int = 1
    """Elements in one item: 4 for a `float4*`."""
    extent: str
    """The number of items."""
    alignment: int
    """The bytes of alignment that callers guarantee."""
    values: Range | None = None
    """Set where only some contents are valid, as for indices."""
    symbol: str | None = None
    """The `__constant__` or `__device__` variable that receives this buffer, as one of `Program.names`."""
    axes: tuple[str, ...] = ()
    """The factors of `extent`, where an annotation gives them."""
    given: Given | None = None
    captured: tuple[Given, ...] = ()
    """As `Allocation.captured`: the first of these that holds at the shape."""
    holds_pointers: bool = False
    texture: Texture | None = None
    integer_lanes: tuple[int, ...] = ()
    """Where an item is a struct of floats and integers: the lanes that hold the integers."""
    lead: str = "0"
    """The items before the one that the kernel's pointer points at, as in `in + RADIUS`. `extent` includes them."""


class Scalar(Frozen):
    """A float or bool argument that callers choose freely, so verification varies it."""

    name: str
    element: Element
    default: float


class Tolerance(Frozen):
    rtol: float = 0.0
    atol: float = 0.0


class Tunable(Frozen):
    name: str
    values: tuple[str, ...]


class Slot(Frozen):
    """What a parameter, or one field of a struct parameter, receives."""

    name: str
    element: Element | None
    """None for a pointer."""
    value: str | None
    """A number's expression; a pointer's buffer, or None for a null pointer."""
    offset: int = 0
    shift: int = 0
    """The bytes from where its buffer's own pointer points."""


class StructSlots(Frozen):
    size: int
    fields: tuple[Slot, ...]


class Fill(Frozen):
    """A `cudaMemset` ahead of the launch."""

    buffer: str
    value: str
    size: str


class Condition(Frozen):
    """A test that the host code makes on its way to the launch."""

    holds: str
    text: str


class LauncherCall(Frozen):
    """Host code that the recorder runs at each shape, for the geometry and for some of a launcher's outputs."""

    text: str
    flags: tuple[str, ...]
    device: str
    """What the recorder is told of the card and the kernels."""
    kernels: tuple[str, ...]
    cut: int
    """Which of the text's statements it is."""
    symbol: str
    inputs: tuple[int | float, ...]
    """For those that the launcher does not compute."""
    results: tuple[tuple[str, int, int, Element], ...]
    """Each output that it gives: its name, which of the recorded values holds it, at what offset, and its type."""

    @staticmethod
    def input_name(index: int) -> str:
        return f"call.input{index}"


class Launcher(Frozen):
    """The host's launch arithmetic as a PTX entry, which stores the geometry and then each of `outputs`."""

    ptx: str
    entry: str
    code: str = ""
    """The entry's C++, from which a standalone runner's launch is written."""
    inputs: tuple[tuple[str, str], ...] = ()
    """Each host variable that the entry takes, with its value in terms of the dimensions."""
    outputs: tuple[str, ...] = ()
    """The names under which the plan's expressions read the results."""
    pins: tuple[tuple[str, str], ...] = ()
    """Host variables that kopt gave a value; an empty one stands for what the caller passes."""
    block_sizes: tuple[tuple[str, str], ...] = ()
    """Inputs that kopt chose for the caller, such as a block's size, with the name that overrides it in a shape."""
    attributes: LaunchAttributes = LaunchAttributes()
    call: LauncherCall | None = None
    route: int | None = 0
    """Which of the ways to the kernel's launches this is; None for a captured launch that follows none."""
    turn: int = 0
    """The loop iteration that a capture showed, where that is not the route's own."""
    twins: tuple["Launcher", ...] = ()
    """Other launches, without their PTX, that are just like this one. A candidate must keep them so."""


def dimension_aliases(
    dimensions: Collection[str], launcher: Launcher | None, arguments: Iterable[Slot | StructSlots]
) -> dict[str, str]:
    """The dimension behind each of the launcher's variables and the kernel's parameters that has another name."""
    slots = (slot for each in arguments for slot in (each.fields if isinstance(each, StructSlots) else [each]))
    pairs = {(slot.name, slot.value) for slot in slots if slot.element}
    pairs |= {
        (key.rpartition(":")[0].rpartition(":")[2], value) for key, value in (launcher.inputs if launcher else ())
    }
    names = Counter(name for name, _ in pairs)
    return {
        name: value
        for name, value in pairs
        if value and value in dimensions and name not in dimensions and names[name] == 1
    }


class PlanNote(Frozen):
    """Something that kopt had to choose or leave out, for the user to see."""

    kind: Literal["choice", "guessed argument", "unverified", "overrun"] = "choice"
    text: str
    dimension: str = ""
    """The one whose other values are not verified."""

    def __str__(self) -> str:
        return f"Not verified: {self.text}" if self.kind == "unverified" else self.text


class OtherLaunch(Frozen):
    """How a launch that no plan verifies may differ from a planned one. Its grid may be any."""

    name: str
    """Such as "the launch at k.cu:6"."""
    block: Dim3 | None = None
    """None if it may be any."""
    shape: Shape = {}
    """The dimensions that it gives a constant."""
    arguments: dict[str, str | None] = {}
    """A `Slot.value` for each constant, null or shared pointer that the planned launch does not pass."""
    open_arguments: tuple[str, ...] = ()
    """Numbers that the plan fixes, and that may be anything here."""
    unmet: tuple[str, ...] = ()
    """The plan's assumptions, and its conditions' `holds`, that need not hold here."""
    obstacle: str = ""
    """Why no case can stand in for it."""


class LaunchPlan(Frozen):
    origin: Literal["annotation", "capture", "inferred"]
    dimensions: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...] = ()
    shapes: tuple[WeightedShape, ...] = ()
    """The shapes to time; empty leaves the choice to kopt."""
    sized_at: Shape = {}
    """Set where extents are known only at this shape. Smaller shapes keep them, and larger ones get generous ones."""
    captured_us: tuple[tuple[Shape, float], ...] = ()
    """What a launch took in the program, at each shape where that is known."""
    relocations: tuple[Relocation, ...] = ()
    seen: Shape = {}
    """The values that the user's own program gives to dimensions, where the source shows them."""
    assumptions: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    tunables: tuple[Tunable, ...] = ()
    keep: tuple[str, ...] = ()
    reference: str | None = None
    """`/absolute/file.py:function`, a PyTorch function that is the truth."""
    setup: Setup | None = None
    tracing: Tracing | None = None
    fixed_geometry: str | None = None
    """Why no proposal may change the grid or the block, if none may."""
    launcher: Launcher | None = None
    arguments: tuple[Slot | StructSlots, ...] = ()
    sequence: LaunchSequence | None = None
    fills: tuple[Fill, ...] = ()
    conditions: tuple[Condition, ...] = ()
    """Unlike `assumptions`, which name only dimensions, these need the launcher: `bind` checks both."""
    turn: int = 0
    """How often a host loop around the launch has gone round."""
    guess: str = ""
    """The type that kopt tried besides `float`, where nothing chooses one."""
    repeats_capture: bool = False
    """It is inferred for a launch that another plan replays from a capture, at one shape."""
    caveats: tuple[PlanNote, ...] = ()
    others: tuple[OtherLaunch, ...] = ()
    """The launches that this plan's cases stand in for. With none, an `unverified` note stands for any geometry."""

    @property
    def slots(self) -> list[Slot]:
        """With a struct's fields in its place."""
        return [slot for each in self.arguments for slot in (each.fields if isinstance(each, StructSlots) else [each])]

    @property
    def is_traced(self) -> bool:
        return any(each.extent == TRACED for each in self.buffers)

    @property
    def is_optional(self) -> bool:
        """Whether it only adds to another plan, and so is left out if the original does not work under it."""
        is_captured_turn = self.launcher and self.launcher.turn
        return bool((self.turn and not is_captured_turn) or self.guess or self.repeats_capture)

    @property
    def notes(self) -> tuple[str, ...]:
        """The caveats, worded for the user."""
        return tuple(map(str, self.caveats))

    @property
    def aliases(self) -> dict[str, str]:
        return dimension_aliases(self.dimensions, self.launcher, self.arguments)

    @property
    def unverified(self) -> list[str]:
        """The launches and shapes that the plan leaves out, each with its reason."""
        return [note.text for note in self.caveats if note.kind == "unverified"]

    def noting(self, *notes: PlanNote) -> Self:
        return self.model_copy(update={"caveats": (*self.caveats, *notes)})

    def with_buffers(self, buffers: Iterable[Buffer]) -> Self:
        return self.model_copy(update={"buffers": tuple(buffers)})

    def with_slots(self, change: Callable[[Slot], Slot]) -> Self:
        """With each argument, and each field of a struct among them, changed."""
        arguments = (
            change(each)
            if isinstance(each, Slot)
            else each.model_copy(update={"fields": tuple(map(change, each.fields))})
            for each in self.arguments
        )
        return self.model_copy(update={"arguments": tuple(arguments)})

    @property
    def narrowing(self) -> str | None:
        """What every verified shape satisfies, so that a candidate may rely on it."""
        tested = (condition.text for condition in self.conditions if condition.holds.startswith("condition."))
        rules = [f"`{each}`" for each in (*self.assumptions, *tested)]
        rules += [f"no index in `{each.name}` repeats" for each in self.buffers if each.values and each.values.distinct]
        return ", ".join(rules) or None
