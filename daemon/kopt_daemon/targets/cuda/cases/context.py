"""What a case generator works from: the original, what is known of it, and a way to run it."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kopt_daemon.core.build import Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Allocation, Launch, Pointer
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.source import Parameter
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.devices.values import array_type
from kopt_daemon.source.slices import special_values
from kopt_daemon.targets.cuda.runner.client import RunnerClient
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS, LaunchBudget, ShapeSearch
from kopt_daemon.workload.shapes import ShapeSpace

Cases: TypeAlias = AsyncIterator[Case]
Outputs: TypeAlias = Mapping[str, NDArray[Any]]
_CLOSE = 2.0**-9
"""A share of the largest value: more than atomics' order changes, and less than another input does."""


@dataclass
class CaseContext:
    shape_search: ShapeSearch
    candidate: Build
    """The original itself, until there is a candidate."""
    parameters: Sequence[Parameter] = ()
    contents: Contents = Contents.SIGNED
    """The kind of inputs that suits the kernel."""
    outputs: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    """The outputs whose old contents the original ignores. Every case poisons them."""
    cases: list[Case] = field(default_factory=list)
    """Those chosen once for the original. The first two are `awkward` and `even`."""
    small: list[Launch] = field(default_factory=list)
    inputs: list[Allocation] = field(default_factory=list)
    """The buffers of `awkward` whose contents kopt is free to choose."""
    deadline: float = ORIGINAL_SECONDS
    """For the original on unusual inputs: a loop that runs until a value is small never ends on an infinity."""
    longest: dict[bool, list[Launch]] = field(default_factory=dict)
    """The longest affordable reductions, by whether the candidate gives cause to spend more on them."""
    thresholds: dict[str, list[Case]] = field(default_factory=dict)
    """The cases at the original's own thresholds, by its fingerprint. The first full trial finds them."""
    stand_ins: dict[str, list[Case]] = field(default_factory=dict)
    """The cases for each launch that no plan verifies."""
    passed: Sequence[Case] = ()
    """What the candidate has passed so far."""
    timed: Launch | None = None
    """The launch at a timed shape, for the generators that run there."""

    @property
    def runner(self) -> RunnerClient:
        return self.shape_search.runner

    @property
    def build(self) -> Build:
        return self.shape_search.build

    @property
    def space(self) -> ShapeSpace:
        return self.shape_search.space

    @property
    def on_gpu(self) -> bool:
        return self.shape_search.on_gpu

    @property
    def awkward(self) -> Case:
        """Ordinary inputs, at sizes that no tile divides."""
        return self.cases[0]

    @property
    def even(self) -> Case:
        """Ordinary inputs, at round sizes."""
        return self.cases[1]

    @property
    def floats(self) -> list[Allocation]:
        return [each for each in self.inputs if each.element.is_float]

    @cached_property
    def signed(self) -> list[str]:
        """The dimensions whose sign the original tests."""
        plan, sizes = self.build.plan, self.space.sizes
        code = "\n".join([self.build.program.text, *(buffer.extent for buffer in plan.buffers)])
        return [name for name in plan.dimensions if special_values.tests_sign(code, name, is_size=name in sizes)]

    def case(
        self, launch: Launch, contents: Contents | None = None, but: dict[str, Contents] | None = None, **fields: object
    ) -> Case:
        overrides = dict.fromkeys(sorted(self.unread), Contents.POISON) | (but or {})
        case = Case(
            launch=launch, contents=contents or self.contents, seed=1, overrides=overrides, outputs=self.outputs
        )
        return case.changed(**fields)

    def own_and_fresh(self, launch: Launch, **fields: object) -> list[Case]:
        """On the program's own contents, if the capture has any that other cases leave out, and on fresh ones."""
        fresh = self.case(launch).changed(**fields)
        return [fresh.changed(as_captured=True), fresh] if launch.has_captured else [fresh]

    async def start(self) -> None:
        """Learns what the generators share, from the first two cases."""
        self.small = await self.launches(self.space.small(), self.shape_search.small_budget)
        seconds = (await self.shape_search.observe(self.awkward)).seconds
        self.deadline = self.shape_search.patience(self.awkward.launch, 10 + 200 * seconds)
        buffers = (await self.shape_search.supplied(self.awkward)).launch.buffers
        drawn = (each for each in buffers if not (each.given or each.values or each.integer_lanes))
        self.inputs = [each for each in drawn if self.awkward.contents_of(each.name) is not Contents.POISON]

    async def launches(self, shapes: Iterable[Shape], budget: LaunchBudget) -> list[Launch]:
        """The nearest affordable launch to each shape, without repeats."""
        found = [await self.shape_search.approach(shape, budget) for shape in shapes]
        return list({format_shape(launch.shape): launch for launch in found if launch}.values())

    async def expect(self, case: Case, seconds: float = ORIGINAL_SECONDS) -> bool:
        """Runs the original and its truth, which may take `seconds`. Returns whether the two are near."""
        await self.shape_search.observe(case)
        return await self.runner.call(seconds, RunnerServer.run_truth)

    async def ready(self, case: Case) -> Case:
        """The case, with its given contents on the device."""
        case = await self.shape_search.supplied(case)
        if case.reads_files:
            await self.shape_search.observe(case, self.deadline)
        return case

    async def results(self, case: Case) -> Outputs:
        """The original's outputs, as numbers. Raises `KernelFaultError` where it faults or hangs."""
        case = await self.ready(case)
        data = await self.runner.call(self.deadline, RunnerServer.outputs_of, case)
        return {each.name: _numbers(each.element, data[each.name]) for each in case.launch.buffers if each.name in data}


def _numbers(element: Element, data: bytes) -> NDArray[Any]:
    values = np.frombuffer(data, array_type(element))
    if element is Element.BF16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64) if element.is_float else values


def close(values: NDArray[Any], others: NDArray[Any], usual: NDArray[Any]) -> NDArray[np.bool_]:
    """Element by element. `usual` is the same output on ordinary inputs, which gives the scale."""
    if values.dtype.kind != "f":
        return np.asarray(values == others)
    sizes = np.abs(usual[np.isfinite(usual)])
    scale = np.median(sizes[sizes > 0]) if sizes.any() else 0
    return np.asarray(np.isclose(values, others, rtol=4 * _CLOSE, atol=_CLOSE * scale, equal_nan=True))


def agree(outputs: Outputs, others: Outputs) -> bool:
    return all(close(values, others[name], others[name]).all() for name, values in outputs.items())


def with_buffer(launch: Launch, buffer: Allocation, **fields: object) -> Launch:
    """The launch with those fields of one buffer changed."""
    buffers = tuple(each.model_copy(update=fields) if each is buffer else each for each in launch.buffers)
    return launch.model_copy(update={"buffers": buffers})


def with_pointer(launch: Launch, old: str, new: str | None) -> Launch:
    """The launch with each pointer to `old` aimed at `new`, or null."""
    arguments = tuple(Pointer(buffer=new) if each == Pointer(buffer=old) else each for each in launch.arguments)
    return launch.model_copy(update={"arguments": arguments})
