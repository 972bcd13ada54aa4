"""Questions about rounding that a distance from the truth cannot answer."""

import itertools
import math
from collections.abc import Iterator, Sequence

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Argument, Struct, Value
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.gate.tolerance import FORMATS, arithmetic_epsilon, is_short
from kopt_daemon.targets.cuda.runner.baseline import Baseline, LoadedOriginal, Output, Workspace
from kopt_daemon.targets.cuda.runner.buffers import CaseBuffers, Loaded
from kopt_daemon.targets.cuda.runner.messages import Comparison
from kopt_daemon.targets.cuda.runner.probes import pack_real, pack_word

_LEAST_ROUNDED = 500
_BIASED = 0.2
"""As a share of the elements: a fifth of a last place on average, and nine standard deviations of 500 elements."""
_PAIRS, _CHEAP_PAIRS, _CHEAP_BYTES = 12, 60, 256 << 10
"""A search gives up after a third as many in a row that explain nothing."""
_LEAST_ROUNDINGS, _MOST_ROUNDINGS = 64, 1024
_EXTREME = (Contents.TINY, Contents.HUGE, Contents.HUGE_NEGATIVE, Contents.SHIFTED_UP)


def truncation(original: LoadedOriginal, baseline: Baseline) -> str | None:
    """Cutting digits off stays within one unit in the last place, yet it biases every value the same way."""
    outputs = {
        name: output
        for name, output in baseline.outputs.items()
        if output.original.element.size == 2 and output.truth.element is Element.F64
    }
    for name, output in outputs.items():
        view = baseline.buffers.views[name]
        views = [each.packed() for each in (view, output.original, output.truth)]
        original.probes.tally("kopt_truncations", view, [*views, pack_word(view.count)])
    for name, tally in original.probes.collect(outputs).items():
        rounded, by_original, by_candidate = tally.changed, tally.jumps, tally.mismatches
        if rounded >= _LEAST_ROUNDED and by_candidate >= 0.97 * rounded and 0.25 < by_original / rounded < 0.8:
            return (
                f"it truncates `{name}` where the original rounds to nearest, which biases every value towards zero: "
                f"{by_candidate} of {rounded} inexact elements are cut off, against the original's {by_original}"
            )
    return None


def bias(original: LoadedOriginal, baseline: Baseline) -> str | None:
    """A sign test: rounding to nearest leaves half of the elements on each side of the truth, however it is ordered."""
    for name, output in baseline.outputs.items():
        if output.original.element not in (Element.F16, Element.BF16):
            continue
        view = baseline.buffers.views[name]
        views, count = [view.packed(), output.original.packed()], pack_word(view.count)
        if output.truth.element is not Element.F64:
            original.probes.tally("kopt_shrinkage", view, [*views, count])
            tally = original.probes.collect([name])[name]
            if tally.changed >= _LEAST_ROUNDED and tally.mismatches - tally.jumps >= _BIASED * tally.changed:
                return (
                    f"its rounding of `{name}` is biased towards zero: of {tally.changed} elements, "
                    f"{tally.mismatches} are smaller than the original's and {tally.jumps} larger"
                )
            continue
        for by_magnitude, sides in ((1, ("towards zero", "away from zero")), (0, ("downwards", "upwards"))):
            original.probes.tally("kopt_sides", view, [*views, output.truth.packed(), count, pack_word(by_magnitude)])
            tally = original.probes.collect([name])[name]
            if tally.changed < _LEAST_ROUNDED:
                continue
            before, after = tally.jumps / tally.changed - 0.5, tally.mismatches / tally.changed - 0.5
            if abs(after) - abs(before) >= _BIASED:
                return (
                    f"its rounding of `{name}` is biased {sides[after > 0]}: {0.5 + abs(after):.0%} of the inexact "
                    f"elements err that way, against the original's {0.5 + (before if after > 0 else -before):.0%}"
                )
    return None


class Boundaries:
    """Forgives the elements at which the original itself gives the candidate's value once its inputs barely move.

    `variants` are the original with its constants or variables moved, for a kernel that reads no floats.
    """

    def __init__(
        self, original: LoadedOriginal, baseline: Baseline, scratch: Workspace, variants: Sequence[Loaded]
    ) -> None:
        self._original, self._baseline, self._scratch, self._variants = original, baseline, scratch, variants
        views, case = baseline.buffers.views, baseline.case
        inputs = [v for n, v in views.items() if v.element.is_float and case.contents_of(n) is not Contents.POISON]
        # A 16-bit input cannot move by so little, but its copy in double precision can.
        is_narrow = any(view.element.size == 2 for view in inputs)
        self._is_wide = is_narrow and Element.F16 in original.oracle.widened and not original.oracle.reference
        self._epsilon = max((arithmetic_epsilon(view.element) for view in inputs), default=FORMATS[Element.F32].epsilon)
        fewest = min((output.original.count for output in baseline.outputs.values()), default=1)
        terms = max((view.count for view in inputs), default=1) / fewest
        self._most_jumps = 0
        self._roundings = min(max(4 * terms, _LEAST_ROUNDINGS), _MOST_ROUNDINGS)

    def difference(self) -> str | None:
        """What is still wrong after that."""
        baseline, fruitless = self._baseline, 0
        difference = baseline.difference()
        is_cheap = baseline.case.launch.size <= _CHEAP_BYTES and baseline.observation.seconds < 0.01
        pairs = _CHEAP_PAIRS if is_cheap else _PAIRS
        for seed in range(1, 2 if self._variants else pairs + 1):
            counts = [self._excuse(buffers) for buffers in self._nudged(seed)]
            self._most_jumps = max(self._most_jumps, *(jumps for jumps, _ in counts))
            jumps, excused = map(sum, zip(*counts, strict=True))
            fruitless = 0 if excused else fruitless + 1
            difference = baseline.difference() if excused else difference
            if not difference or baseline.mismatches > 4 * jumps + 4 or fruitless == pairs // 3:
                break
        return difference

    def verdict(self) -> Comparison:
        """On what still differs. No few nudges make the original break every near-tie as the candidate did.

        Near-ties abound where inputs differ widely in scale, since the small ones then count for a last place or less.
        """
        baseline, comparison = self._baseline, self._baseline.comparison()
        if self._variants or not comparison.difference:
            return comparison
        views = baseline.buffers.views
        is_extreme = any(views[name].element.is_float and baseline.case.contents_of(name) in _EXTREME for name in views)
        total = min(output.original.count for output in baseline.outputs.values())
        has_many_ties = is_extreme or self._most_jumps >= total / 16
        if has_many_ties and 0 < baseline.mismatches <= math.ceil(self._most_jumps / 4):
            return Comparison(unstable=True)
        is_marginal = is_extreme and baseline.mismatches == 1
        return comparison.model_copy(update={"marginal": True}) if is_marginal else comparison

    def _nudged(self, seed: int) -> Iterator[CaseBuffers]:
        """One way and then the other, so that an element on a boundary crosses it in one of the two."""
        original, case = self._original, self._baseline.case
        for kernel, sign in itertools.product(self._variants or [original.kernel], (1, -1)):
            jitter = sign * self._roundings * self._epsilon
            arguments = tuple(_moved(each, jitter / 8) for each in case.launch.arguments)
            moved = case.changed(launch=case.launch.model_copy(update={"arguments": arguments}))
            widened = original.oracle.widened if self._is_wide else frozenset()
            buffers = original.place(self._scratch.work, moved, widened)
            buffers.fill()
            for view in buffers.views.values():
                if view.element in (Element.F32, Element.F64):
                    nudge = [view.packed(), pack_word(view.count), pack_real(jitter), pack_word(seed)]
                    original.probes.launch("kopt_nudge", view, nudge)
            if self._is_wide and original.truth:
                original.truth(buffers)
            else:
                buffers.run(kernel, case.launch.geometry, 0)
            yield buffers

    def _excuse(self, nudged: CaseBuffers) -> tuple[int, int]:
        """How many elements jumped, and how many of the candidate's differences that explains."""
        baseline, probes = self._baseline, self._original.probes
        if self._is_wide and self._is_astray(nudged):
            return 0, 0
        for name, output in baseline.outputs.items():
            view = baseline.buffers.views[name]
            views = [each.packed() for each in (view, output.original, nudged.views[name])]
            probes.tally("kopt_excuse", view, [*views, pack_word(view.count), pack_real(self._step(name, output))])
        tallies = probes.collect(baseline.outputs).values()
        return sum(tally.jumps for tally in tallies), sum(tally.mismatches for tally in tallies)

    def _is_astray(self, nudged: CaseBuffers) -> bool:
        """Type punning does not survive promotion, and then most integers differ. Only ties could excuse that."""
        baseline, probes = self._baseline, self._original.probes
        if baseline.case.contents not in (Contents.SIGNED, Contents.POSITIVE):
            return False
        integers = {name: out.original for name, out in baseline.outputs.items() if not out.original.element.is_float}
        for name, original in integers.items():
            probes.distance(nudged.views[name], original, 0, 0)
        return any(tally.jumps > integers[name].count / 4 + 4 for name, tally in probes.collect(integers).items())

    def _step(self, name: str, output: Output) -> float:
        """More than a nudge moves an output that depends smoothly on the inputs."""
        smooth = max(output.spread.error[1], self._epsilon * output.spread.scale[1])
        return 2 * self._baseline.allowance(name).above + 4 * self._roundings * smooth


def _moved(argument: Argument, share: float) -> Argument:
    if isinstance(argument, Struct):
        return argument.model_copy(update={"fields": tuple((at, _moved(each, share)) for at, each in argument.fields)})
    if isinstance(argument, Value) and argument.element in (Element.F32, Element.F64) and not is_short(argument.value):
        return argument.model_copy(update={"value": argument.value * (1 + share)})
    return argument
