"""Inputs that only runs of the reference can find: NaN where it never reads, and one tensor passed twice."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kopt_daemon.targets.python.runner.call_values import SerializedTensors
from kopt_daemon.targets.python.runner.comparing import TensorAllowance
from kopt_daemon.targets.python.runner.contents import unshared
from kopt_daemon.targets.python.runner.reference_runs import ReferenceRun
from kopt_daemon.targets.python.runner.runtime import ProblemRuntime

_MOST_TENSORS, _MOST_PAIRS = 6, 3
_UNCHANGED = TensorAllowance(1e-5)
"""Room for the order of atomics."""
_LARGE = 1000.0
_STEP = 7


@dataclass
class ProbedInputs:
    """What an edge case is made from: the problem's `own` inputs, and the reference to try others on."""

    own: SerializedTensors
    runtime: ProblemRuntime
    reference: Callable[..., Any]
    own_kernels: bool
    run_on_own: Callable[[], ReferenceRun]
    literals: Sequence[int]
    """The integers that the reference or an entry compares with."""

    @cached_property
    def _usual(self) -> ReferenceRun:
        return self.run_on_own().kept()

    @cached_property
    def _floats(self) -> list[int]:
        """Empty where there is only one tensor, which the reference must read and cannot be passed twice."""
        floats = self.own.floats() if len(self.own.views) > 1 else {}
        return [each for each in unshared(self.own) if self.own.views[each].storage in floats][:_MOST_TENSORS]

    def unread(self) -> Iterator[SerializedTensors]:
        """NaN throughout each tensor whose values play no part, such as an output, or `c` under `beta = 0`."""
        found = self.own
        for number in (each for each in self._floats if not self.own.tensors()[each].isnan().all()):
            # What drops a NaN has still read it, which a large value shows.
            if all(self._changes_nothing(_filled(found, number, value)) for value in (math.nan, _LARGE, -_LARGE)):
                found = _filled(found, number, math.nan)
        if found is not self.own:
            yield found

    def _changes_nothing(self, packed: SerializedTensors) -> bool:
        with suppress(Exception):  # The reference does not take them.
            pairs = zip(self._usual.expected, self._usual.repeat(self.reference, packed), strict=True)
            return not any(expected.mismatch(got, _UNCHANGED) for expected, got in pairs)
        return False

    def in_place(self) -> Iterator[SerializedTensors]:
        """An output that is an argument, in the place of an input of its own form. Only where it follows that input
        element by element: PyTorch's temporaries make any function work in place, which no kernel could match."""
        views = self.own.views
        targets = [each for each in self._floats if views[each].storage in self._usual.changeable]
        sources = [each for each in self._floats if each not in targets]
        alike = (pair for pair in itertools.product(reversed(sources), targets) if self._is_alike(*pair))
        for source, target in itertools.islice(alike, _MOST_PAIRS):
            moved = (*views[:target], views[source], *views[target + 1 :])
            packed = SerializedTensors(self.own.skeleton, moved, self.own.storages)
            if self._is_elementwise(source, target) and self._changes_nothing(packed.copy()):
                yield _without_unused(packed)

    def _is_alike(self, first: int, second: int) -> bool:
        one, other = self.own.views[first], self.own.views[second]
        return (one.dtype, one.shape) == (other.dtype, other.shape)

    def _is_elementwise(self, source: int, target: int) -> bool:
        before, after = self.own.copy(), self.own.copy()
        after.tensors()[source].view(-1)[::_STEP].add_(1)
        with suppress(Exception):
            for packed in (before, after):
                self._usual.repeat(self.reference, packed)
            differs = (before.tensors()[target] != after.tensors()[target]).view(-1)
            return 0 < int(differs.sum()) == int(differs[::_STEP].sum())
        return False


def _filled(packed: SerializedTensors, number: int, value: float) -> SerializedTensors:
    (copy := packed.copy()).tensors()[number].fill_(value)
    return copy


def _without_unused(packed: SerializedTensors) -> SerializedTensors:
    used = sorted({view.storage for view in packed.views})
    views = tuple(view.model_copy(update={"storage": used.index(view.storage)}) for view in packed.views)
    return SerializedTensors(packed.skeleton, views, [packed.storages[number] for number in used])
