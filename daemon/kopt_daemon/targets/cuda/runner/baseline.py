"""What the original makes of one case, and whether another kernel's result is as good."""

import functools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from kopt_daemon.core.element import Element
from kopt_daemon.devices.backend import Backend, KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents, Required
from kopt_daemon.devices.values import decode
from kopt_daemon.gate.tolerance import (
    Allowance,
    Spread,
    arithmetic_epsilon,
    derive_allowance,
    ordinary_ceiling,
    stated_allowance,
    with_margin,
)
from kopt_daemon.targets.cuda.runner.buffers import CaseBuffers, Loaded, RegionPool
from kopt_daemon.targets.cuda.runner.messages import Case, Comparison, Observation, Oracle
from kopt_daemon.targets.cuda.runner.probes import BufferView, Probes, Tally

if TYPE_CHECKING:
    from kopt_daemon.targets.cuda.runner.unordered import RecordOrder

_FEW_OUTPUTS = 256
_TAIL = 1e-4
_DRAWS, _POISONS = 8, 3
_LOST_DRAWS = 2
_CHEAP_SECONDS = 0.05
_HUGE = (Contents.HUGE, Contents.HUGE_POSITIVE, Contents.HUGE_NEGATIVE, Contents.OVERFLOWING, Contents.NEAR_LIMIT)
_TIPPING_ROUNDINGS = 256
"""More than a reordered sum loses, and far less than one rounding to 16 bits."""


@dataclass
class LoadedOriginal:
    """The original kernel on a device, with the oracle that others are held to."""

    backend: Backend
    probes: Probes
    clock: Callable[[], float]
    kernel: Loaded
    oracle: Oracle = field(default_factory=Oracle)
    truth: Callable[[CaseBuffers], None] | None = None

    def place(self, pool: RegionPool, case: Case, widened: Set[Element] = frozenset()) -> CaseBuffers:
        return CaseBuffers(self.backend, self.probes, pool, case, widened)

    def run(self, buffers: CaseBuffers, schedule: int = 0) -> None:
        buffers.run(self.kernel, buffers.case.launch.geometry, schedule)


class Workspace:
    """Memory for a case's buffers, for the original's results, and for the truth's wider copies."""

    def __init__(self, backend: Backend) -> None:
        self.work, self.kept, self.wide = RegionPool(backend), RegionPool(backend), RegionPool(backend)

    def release(self) -> None:
        for pool in (self.work, self.kept, self.wide):
            pool.release()


@dataclass
class Output:
    original: BufferView
    truth: BufferView
    ceiling: float
    scale: float
    spread: Spread = field(default_factory=Spread)


class Baseline:
    """Runs the original when it is made."""

    def __init__(self, original: LoadedOriginal, workspace: Workspace, case: Case, schedule: int = 0) -> None:
        self._original, self._workspace, self._probes, self.case = original, workspace, original.probes, case
        self.buffers = original.place(workspace.work, case)
        self.outputs: dict[str, Output] = {}
        self.near_truth = True
        self._has_truth = False
        self.mismatches = self._fragile = self._lost_draws = 0
        self._differing: set[str] = set()
        self._rounders: Sequence[Loaded] = ()
        self._orders: list[RecordOrder] = []
        self.buffers.fill()
        original.backend.synchronize()
        started = original.clock()
        original.run(self.buffers, schedule)
        seconds = original.clock() - started
        for name, view in self.buffers.views.items():
            self._probes.observe(view, self.buffers.fills[name])
        self._tallies = self._probes.collect(self.buffers.views)
        for name, tally in self._tallies.items():
            if tally.band_broken:
                raise KernelFaultError(f"it writes outside `{name}`", fatal=False)
        seen = {name: tally for name, tally in self._tallies.items() if name not in case.launch.scratch}
        self.observation = Observation(
            seconds=seconds,
            written=frozenset(name for name, tally in seen.items() if tally.changed),
            nonfinite=any(tally.nonfinite for tally in seen.values()),
        )

    def keep_outputs(self) -> None:
        """Sets the original's results aside, runs the truth, and measures the distance between them."""
        original = self._original
        for index, name in enumerate(sorted(self.observation.written | self.case.outputs)):
            view, tally = self.buffers.views[name], self._tallies[name]
            kept = BufferView(self._workspace.kept.region(index, view.size).address, view.element, view.count)
            original.backend.copy(kept.address, view.address, view.size)
            self.outputs[name] = Output(kept, kept, ordinary_ceiling(tally.exponents), tally.spread.scale[1])
        if wide := self._run_truth(self._workspace):
            self._has_truth = True
            for name in self._float_outputs():
                self.outputs[name].truth = wide.views[name]
        tallies = self._learn_from({name: output.original for name, output in self.outputs.items()})
        self.near_truth = all(tally.jumps <= self.outputs[name].original.count // 50 for name, tally in tallies.items())

    def _float_outputs(self) -> list[str]:
        return [name for name, output in self.outputs.items() if output.original.element.is_float]

    def _run_truth(self, workspace: Workspace, jitter: float = 0.0, jitter_seed: int = 0) -> CaseBuffers | None:
        original = self._original
        if original.truth is None or not self.case.with_truth or not self._float_outputs():
            return None
        try:
            wide = original.place(workspace.wide, self.case, original.oracle.widened)
        except MemoryError:
            return None
        wide.fill(jitter=jitter, jitter_seed=jitter_seed)
        original.truth(wide)
        return wide

    def _distances(self, views: dict[str, BufferView], *, from_truth: bool = True) -> dict[str, Tally]:
        for name, output in self.outputs.items():
            target = output.truth if from_truth else output.original
            self._probes.distance(views[name], target, output.ceiling, output.scale or math.inf)
        return self._probes.collect(self.outputs)

    def _learn_from(self, views: dict[str, BufferView]) -> dict[str, Tally]:
        tallies = self._distances(views)
        for name, tally in tallies.items():
            self.outputs[name].spread |= tally.spread
        return tallies

    def learn_order(self, scratch: Workspace) -> None:
        """Finds where the records of each compaction lie. From then on, their order makes no difference."""
        original = self._original
        if self._orders or not original.oracle.compactions:
            return
        from kopt_daemon.targets.cuda.runner.unordered import find_order  # It needs NumPy, which is slow to import.

        run = functools.partial(original.run, schedule=self.case.seed | 2)
        originals = {name: output.original for name, output in self.outputs.items()}
        for compaction in original.oracle.compactions:
            again = original.place(scratch.work, self.case)
            self._orders += filter(None, [find_order(original.backend, compaction, originals, again, run)])

    def arrange(self, buffers: CaseBuffers) -> None:
        """Puts the records of each compaction in the original's order."""
        for order in self._orders:
            order.arrange(buffers.views)

    def learn_from_rounders(self, scratch: Workspace, rounders: Sequence[Loaded]) -> None:
        """`rounders` are the original with its fp64 arithmetic rounded up, and rounded down."""
        self._rounders = rounders
        for rounder in rounders:
            buffers = self._original.place(scratch.wide, self.case)
            buffers.fill()
            try:
                buffers.run(rounder, self.case.launch.geometry, 0)
            except KernelFaultError as fault:  # It needs more registers than the original, so it may not launch.
                if fault.fatal:
                    raise
                continue
            for name, tally in self._distances(buffers.views, from_truth=False).items():
                output = self.outputs[name]
                if output.original.element is Element.F64:
                    output.spread |= tally.spread
                    self._fragile = max(self._fragile, tally.jumps)
                    self._lost_draws += _LOST_DRAWS * (tally.jumps > output.original.count / 2)

    def is_repeatable(self, scratch: Workspace) -> bool:
        """Runs the original again in other thread orders, and learns from its variation.

        Any three in a row have each of shared memory's poisons, and a race may show only now and then.
        """
        for turn in range(_DRAWS if self.observation.seconds < _CHEAP_SECONDS / _DRAWS else _POISONS):
            try:
                again = Baseline(self._original, scratch, self.case, schedule=(self.case.seed | 2) + turn)
            except KernelFaultError as fault:
                if fault.fatal:
                    raise
                return False
            self.arrange(again.buffers)
            self._learn_from(again.buffers.views)
            if any(tally.jumps for tally in self._distances(again.buffers.views, from_truth=False).values()):
                return False
        return True

    def learn_more(self, scratch: Workspace) -> None:
        """One run may have been exact by luck. Finds how much rounding the problem itself amplifies.

        This can only widen the allowance, so it is put off until a candidate fails the narrow one.
        """
        floats = self._float_outputs()
        if not floats or self._original.oracle.tolerance or self._original.oracle.compactions:
            return
        few = min(self.outputs[name].original.count for name in floats) < _FEW_OUTPUTS
        draws = _DRAWS if few or self.observation.seconds < _CHEAP_SECONDS / _DRAWS else 1
        jitter = min(arithmetic_epsilon(self.outputs[name].original.element) for name in floats)
        for draw in range(1, draws + 1):
            if nudged := self._nudge(scratch, jitter, draw):
                jumps = sum(tally.jumps for tally in self._learn_from(nudged.views).values())
                self._fragile = max(self._fragile, jumps)
            if few:
                other = Baseline(self._original, scratch, self.case.model_copy(update={"seed": self.case.seed + draw}))
                other.keep_outputs()
                self._lost_draws += other._is_lost()
                other.learn_from_rounders(scratch, self._rounders)
                for name in other.outputs.keys() & self.outputs.keys():
                    self.outputs[name].spread |= other.outputs[name].spread

    def is_singular(self) -> bool:
        """Whether the last difference may lie wholly on the edge of the kernel's domain, as at the root of nearly 0.

        Only where the original also leaves its domain: elsewhere, a fragile element is a tie that must be kept.
        """
        is_on_edge = self.observation.nonfinite and self.mismatches <= self._fragile
        return self.mismatches > 0 and (is_on_edge or self._is_lost() or self._is_near_by_luck())

    def _is_near_by_luck(self) -> bool:
        """Whether the original is nowhere near the truth with other seeds, or when it rounds another way."""
        return self._lost_draws >= _LOST_DRAWS and self._differing <= set(self._float_outputs())

    def _is_lost(self) -> bool:
        """Whether the original is itself nowhere near the truth in most elements, as with the sine of 1e15."""
        outputs = self._float_outputs()
        distances = self._distances({name: output.original for name, output in self.outputs.items()})
        lost = any(distances[name].jumps > self.outputs[name].original.count / 2 for name in outputs)
        return lost and self.mismatches <= sum(distances[name].jumps for name in outputs)

    def hangs_on_near_ties(self, scratch: Workspace) -> bool:
        """Whether the last difference may be a few chance ties among huge values, which any rounding tips.

        Attention over huge inputs is a hard maximum, and in a rare row two scores lie within a rounding of each other.
        """
        floats = [self.outputs[name].original for name in self._float_outputs()]
        is_huge = any(self.case.contents_of(name) in _HUGE for name in self.buffers.views)
        if not is_huge or not 0 < self.mismatches <= sum(view.count for view in floats) / 100:
            return False
        jitter = _TIPPING_ROUNDINGS * min(arithmetic_epsilon(view.element) for view in floats)
        for draw in range(1, _DRAWS + 1):
            distances = self._distances(nudged.views) if (nudged := self._nudge(scratch, jitter, draw)) else {}
            if self.mismatches <= sum(distances[name].jumps for name in self._float_outputs() if distances):
                return True
        return False

    def _nudge(self, scratch: Workspace, jitter: float, draw: int) -> CaseBuffers | None:
        if self._has_truth:
            return self._run_truth(scratch, jitter, draw)
        buffers = self._original.place(scratch.work, self.case)
        buffers.fill()
        buffers.fill([n for n, v in buffers.views.items() if v.element in (Element.F32, Element.F64)], jitter, draw)
        self._original.run(buffers)
        return buffers

    def allowance(self, name: str, *, margin: bool = False) -> Allowance:
        output = self.outputs.get(name)
        if output and (stated := self._original.oracle.tolerance):
            return stated_allowance(stated)
        if output is None or not output.original.element.is_float:
            return Allowance()
        largest, element = max(view.count for view in self.buffers.views.values()), output.original.element
        longest = max(self.case.launch.shape.values(), default=0) or largest
        terms, has_sums = max(longest, largest / max(output.original.count, 1)), self._original.oracle.has_sums
        allowance = derive_allowance(
            element, output.spread, output.ceiling, terms, has_truth=self._has_truth, has_sums=has_sums
        )
        return with_margin(allowance, element) if margin else allowance

    def comparison(self) -> Comparison:
        """The difference, and whether it is marginal. A marginal one in a tiny share of the elements is none."""
        is_marginal, difference = self.difference(margin=True) is None, self.difference()
        total = sum(self.outputs[name].original.count for name in self._differing & self.outputs.keys())
        if not difference or (is_marginal and self.mismatches <= _TAIL * total):
            return Comparison()
        return Comparison(difference=difference, marginal=is_marginal)

    def difference(self, *, margin: bool = False) -> str | None:
        """What is wrong with the buffers as they now stand, if anything."""
        for name, view in self.buffers.views.items():
            output = self.outputs.get(name)
            expected = (output.original, output.truth) if output else None
            if output and self.case.required is not Required.ALL:
                self._probes.waive(view, output.original, self.case.required)
            self._probes.compare(view, self.buffers.fills[name], expected, self.allowance(name, margin=margin))
        tallies, scratch = self._probes.collect(self.buffers.views), self.case.launch.scratch
        tallies = {name: tally for name, tally in tallies.items() if name not in scratch or tally.band_broken}
        self.mismatches = sum(tally.mismatches for tally in tallies.values())
        self._differing = {name for name, tally in tallies.items() if tally.mismatches or tally.band_broken}
        for name, tally in tallies.items():
            if tally.band_broken:
                return f"it writes outside `{name}`"
            if tally.mismatches:
                count = self.buffers.views[name].count
                return f"{self._describe(name, tally.first)}; {tally.mismatches} of {count} elements differ"
        return None

    def _describe(self, name: str, index: int) -> str:
        def bytes_at(view: BufferView) -> bytes:
            return self._original.backend.read(view.address + index * view.element.size, view.element.size)

        view, output = self.buffers.views[name], self.outputs.get(name)
        if (lanes := self.buffers.fills[name].integer_lanes) and lanes[index % len(lanes)]:
            view = replace(view, element=Element.I32)
        got = decode(view.element, bytes_at(view))
        if output is None:
            return f"it overwrites `{name}[{index}]` with {got:.9g}, in a buffer that the original leaves alone"
        wanted = decode(view.element, bytes_at(output.original))
        if self.case.contents_of(name) is Contents.POISON:
            poison = (b"\xff" if view.element.is_float else b"\xa5") * view.element.size
            if bytes_at(view) == poison:
                return f"`{name}[{index}]` is never written, or made from its old value; it should be {wanted:.9g}"
            if bytes_at(output.original) == poison:
                return f"it writes {got:.9g} to `{name}[{index}]`, which the original leaves alone"
        if not view.element.is_float:
            advice = " (integers must match exactly, unless a `tolerance` annotation gives an atol)"
            return f"`{name}[{index}]` is {got} where the original gives {wanted}{advice * (abs(got - wanted) == 1)}"
        text = f"`{name}[{index}]` is {got:.9g} where the original gives {wanted:.9g}"
        truth = decode(output.truth.element, bytes_at(output.truth))
        if math.isfinite(got - truth):
            text += f" (off by {abs(got - truth):.2g}, allowed {self.allowance(name).at(truth):.2g})"
        return text
