"""Runs the problem's own code: for the expected outputs, their rounding error, its state, and its own check."""

import inspect
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.outcome import Check
from kopt_daemon.targets.python.runner.call_values import (
    ArgumentSnapshot,
    SerializedTensors,
    dense,
    leaves,
    with_leaves,
)
from kopt_daemon.targets.python.runner.comparing import Expected, TensorAllowance, not_close
from kopt_daemon.targets.python.runner.contents import nudged, rescale, vary, vary_weights
from kopt_daemon.targets.python.runner.loading import describe, is_out_of_memory
from kopt_daemon.targets.python.runner.messages import FUNCTION_CASES, LAYOUTS, CallSpec
from kopt_daemon.targets.python.runner.runtime import SEED, ProblemRuntime, poisoned_memory, seed_everything

Variant: TypeAlias = Literal["double", "nudged", "nudged again", "boundary"]
"""Inputs on which the reference shows its own error: in fp64, a rounding away, or a little further off."""

_NUDGES: tuple[Variant, ...] = ("nudged", "nudged again")
_BOUNDARY_WIDTH = 2.0**-17
_ILL_CONDITIONED = ("shifted", "overflowing", "extreme")
_MOST_COPIED_BYTES = 1 << 30
_PIECE_BYTES = 1 << 26
_LARGE = 1000.0
_SAME_ANSWER, _SAME_RUN = TensorAllowance(0.05), TensorAllowance(0.01)
_CLAMPS = re.compile(r"relu|clamp|clip|hard(?:tanh|sigmoid|swish)|threshold|maximum|minimum", re.IGNORECASE)
"""ReLU and its kin. PyTorch's pass NaN on, and `fmaxf` and `tl.maximum` do not."""


def call_reference(
    runtime: ProblemRuntime, function: Callable[..., Any], packed: SerializedTensors, calls: int = 1
) -> tuple[Any, list[torch.Tensor], dict[str, str]]:
    """The result of the last of `calls`, its leaves as dense tensors, and what it did to the arguments."""
    arguments = ArgumentSnapshot(packed)
    for _ in range(calls):
        seed_everything(SEED)  # As a candidate worker does.
        runtime.launches.begin(watching=False)
        result = function(*arguments.values)
    return result, [dense(leaf).detach().to(runtime.device) for leaf in leaves(result)], arguments.changes()


@dataclass(frozen=True)
class ReferenceRun:
    runtime: ProblemRuntime
    pristine: SerializedTensors
    spec: CallSpec
    result: Any
    """What the reference returned."""
    expected: list[Expected]
    """Its leaves, then the inputs that count as outputs."""
    written: list[int]
    """The numbers of those inputs."""
    changeable: set[int]
    """The storages that the reference changes, or that hold nothing yet."""
    changes: dict[str, str]
    own_kernels: bool
    """The reference launches kernels of the user's, which may take fp64 memory for their own type."""

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [each.tensor for each in self.expected[: len(self.spec.outputs)]]

    @property
    def non_finite(self) -> Counter[str]:
        return sum((each.non_finite for each in self.expected), Counter())

    def kept(self) -> "ReferenceRun":
        """Makes the answers safe from the next call: the reference may write every answer to one buffer."""
        for each in self.expected:
            if each.tensor.nbytes <= _MOST_COPIED_BYTES:
                each.tensor = each.tensor.clone()
        return self

    def is_outside_domain(self, usual: Counter[str]) -> bool:
        """`usual` are the non-finite values on the problem's own inputs. A mask's infinities may be of any number."""
        return bool(self.non_finite.keys() - usual.keys()) or self.non_finite["NaN"] > 2 * usual["NaN"]

    @property
    def variants(self) -> list[Variant]:
        """Those that `find_allowances` may ask for."""
        found: list[Variant] = [*_NUDGES] if self.own_kernels else [*_NUDGES, "double"]
        return [*found, "boundary"] if any(each.exact for each in self.expected) else found

    def inputs(self, variant: Variant) -> SerializedTensors:
        if variant == "double":
            return self.pristine.in_double()
        seed_everything((*_NUDGES, "boundary").index(variant))
        return nudged(self.pristine, _BOUNDARY_WIDTH if variant == "boundary" else 0.0)

    def repeat(self, function: Callable[..., Any], packed: SerializedTensors, calls: int = 1) -> list[torch.Tensor]:
        """On other inputs, which the call may change. Gives one tensor for each that is expected."""
        _, outputs, _ = call_reference(self.runtime, function, packed, calls)
        return outputs + [packed.tensors()[each] for each in self.written]


def find_allowances(run: ReferenceRun, outputs_of: Callable[[Variant], list[torch.Tensor]]) -> list[TensorAllowance]:
    """One for each expected output. Also mends those that have overflowed."""
    allowances = [TensorAllowance()] * len(run.expected)

    def widen(variant: Variant, numbers: set[int]) -> set[int]:
        if not numbers or variant not in run.variants:
            return set()
        try:
            outputs = outputs_of(variant)
            found = {number: measure(variant, number, outputs[number]) for number in numbers}
        except Exception:  # It has no fp64 form, or that does not fit.
            return set()
        for number, allowance in found.items():
            allowances[number] |= allowance or TensorAllowance()
        return {number for number, allowance in found.items() if allowance}

    def measure(variant: Variant, number: int, output: torch.Tensor) -> TensorAllowance | None:
        expected = run.expected[number]
        if variant == "boundary":
            return expected.allowance_for_steps(output)
        if variant == "double":
            expected.mend(output)
        allowance = expected.allowance_from(output, truth=variant == "double")
        if allowance is None and run.spec.contents in _ILL_CONDITIONED:
            # The reference itself breaks down, as when its own squares overflow, so any answer will do.
            return TensorAllowance(spare=2 * expected.tensor.numel())
        return allowance

    every = set(range(len(run.expected)))
    lucky = {n for n, each in enumerate(run.expected) if each.is_small and each.tensor.element_size() > 2}
    unsure = every - widen("double", every)
    if run.spec.contents in _ILL_CONDITIONED:
        # One rounding of such inputs moves the answer by far more than a careful reference errs.
        unsure = every
    unsure |= lucky
    for variant in _NUDGES:
        widen(variant, unsure)
    widen("boundary", {number for number, each in enumerate(run.expected) if each.exact})
    return allowances


def is_handled(run: ReferenceRun, reference: Callable[..., Any], own: SerializedTensors) -> bool:
    """Whether the reference's answer to an edge case means something. Leaves open the elements where it does not."""
    contents, expected, problem = run.spec.contents, run.expected, run.runtime.problem
    keeps_nan = contents == "nan" and (problem.kind == "function" or not _CLAMPS.search(problem.reference.text))
    if contents in LAYOUTS:
        usual = run.repeat(reference, own.copy())
        if [each.shape for each in usual] != [each.tensor.shape for each in expected]:
            return False
        return not any(each.mismatch(other, _SAME_ANSWER) for each, other in zip(expected, usual, strict=True))
    if contents == "empty":
        return not run.non_finite
    if contents == "doubled" and run.own_kernels:
        return _reaches_the_ends(run, reference, own)
    if contents == "ragged" and run.own_kernels:
        is_sound = not run.non_finite["NaN"] and ignores_padding(run.runtime, reference, run.pristine)
        return is_sound and _reaches_the_ends(run, reference, own)
    if contents in FUNCTION_CASES:
        return contents != "ragged" or not run.non_finite["NaN"]
    # Equal values make ties, which a sort or a top-k may break either way.
    indices = sum(each.tensor.numel() for each in expected if each.exact and each.tensor.dtype != torch.bool)
    few = max(each.numel() for each in run.pristine.tensors()) // 8
    if contents != "extreme" and indices > (few if contents == "masked" or keeps_nan else 0):
        return False
    if keeps_nan:
        _leave_spread_nan_open(run, reference, own)
        return True
    for each in expected:
        each.leave_open(~each.tensor.isfinite() if contents in _ILL_CONDITIONED else each.tensor.isnan())
    return all(each.non_finite.total() <= each.tensor.numel() * 3 / 4 for each in expected)


def ignores_padding(runtime: ProblemRuntime, reference: Callable[..., Any], packed: SerializedTensors) -> bool:
    """Whether nothing that its kernels read outside their tensors reaches an answer. A maximum would drop a NaN."""

    def left_with(padding: float) -> list[torch.Tensor]:
        runtime.launches.padding = padding
        with poisoned_memory():
            _, outputs, _ = call_reference(runtime, reference, working := packed.copy())
        return [*map(torch.clone, outputs), *working.tensors()]

    usual = runtime.launches.padding
    try:
        pairs = zip(left_with(_LARGE), left_with(-_LARGE), strict=True)
        return not any(Expected(one, True).mismatch(other, _SAME_RUN) for one, other in pairs)
    finally:
        runtime.launches.padding = usual


def _reaches_the_ends(run: ReferenceRun, reference: Callable[..., Any], own: SerializedTensors) -> bool:
    """A user's kernel may itself stop at a block's end. It must write every output, and read each changed axis."""

    def differs(packed: SerializedTensors) -> bool:
        with poisoned_memory():
            outputs = run.repeat(reference, packed)
        return any(each.mismatch(got, _SAME_ANSWER) for each, got in zip(run.expected, outputs, strict=True))

    def with_end(number: int, axis: int, value: float) -> SerializedTensors:
        (packed := run.pristine.copy()).tensors()[number].select(axis, -1).fill_(value)
        return packed

    read = run.pristine.floats().keys() - run.changeable
    views = [(number, view) for number, view in enumerate(run.pristine.views) if view.storage in read]
    ends = [(n, axis) for n, view in views for axis, size in enumerate(view.shape) if size != own.views[n].shape[axis]]
    if not ends or differs(run.pristine.copy()):
        return False
    return all(any(differs(with_end(*end, value)) for value in (_LARGE, -_LARGE)) for end in ends)


def _leave_spread_nan_open(run: ReferenceRun, reference: Callable[..., Any], own: SerializedTensors) -> None:
    """A NaN must come through one to one, or through a choice such as a maximum.

    It need not through a sum, where a guard may lose it, nor where the reference only multiplies it by zero.
    """

    def with_nan_as(value: float) -> SerializedTensors:
        for values in (packed := run.pristine.copy()).floats().values():
            values.nan_to_num_(value, math.inf, -math.inf)
        return packed

    planted = sum(int(values.isnan().sum()) for values in run.pristine.floats().values())
    others = own.copy(), with_nan_as(-_LARGE), with_nan_as(_LARGE)
    runs = [[each.clone() for each in run.repeat(reference, packed)] for packed in others]
    for each, usual, low, high in zip(run.expected, *runs, strict=True):
        is_one_to_one = each.non_finite["NaN"] <= planted and each.tensor.numel() > 4 * planted
        required = (low != high) & ((low == usual) | (high == usual) | is_one_to_one)
        each.leave_open(each.tensor.isnan() & ~required)


def keeps_state(runtime: ProblemRuntime, reference: Callable[..., Any], inputs: SerializedTensors) -> bool:
    """Whether a reference that was never called answers the same inputs differently later on."""

    def left_by(function: Callable[..., Any], packed: SerializedTensors) -> list[torch.Tensor]:
        _, outputs, _ = call_reference(runtime, function, packed)
        copies = [each.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) for each in outputs]
        return [*copies, *packed.storages] if runtime.problem.kind == "function" or not outputs else copies

    def distance(function: Callable[..., Any]) -> float:
        return _differing_bytes(first, left_by(function, inputs.copy()))

    def distance_after_other_inputs() -> float:
        """A running maximum, or a memory of the last input, shows only then."""
        with suppress(Exception):
            if not vary(other := inputs.copy(), "large"):
                rescale(other, SEED)
            call_reference(runtime, reference, other)
        try:
            return distance(reference)
        except Exception:  # They left a state on which it fails.
            return math.inf

    first = left_by(reference, inputs.copy())
    drift = distance(reference) or distance_after_other_inputs()
    # Sums by atomics differ from call to call too, but as much in a new copy's first.
    with suppress(Exception):
        return bool(drift) and drift > 2 * distance(runtime.build(runtime.load_apart()))
    return False


def _differing_bytes(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> float:
    if [each.shape for each in first] != [each.shape for each in second]:
        return math.inf
    pieces = ([piece for each in tensors for piece in each.split(_PIECE_BYTES)] for tensors in (first, second))
    return sum(int((one != other).sum()) for one, other in zip(*pieces, strict=True))


class StatefulReference:
    """Copies of a reference whose answers depend on its earlier calls, for one implementation.

    Its state may lie anywhere, and an entry's somewhere else, so neither is read or reset. Instead the copies get
    exactly the calls that the implementation gets. One gives the answers, and `variants` show how far rounding makes
    them drift.
    """

    def __init__(self, runtime: ProblemRuntime, variants: Sequence[Variant]) -> None:
        self._runtime, self._variants = runtime, list(variants)
        self._loaded = {variant: runtime.load_apart() for variant in (None, *variants)}
        self._built: dict[tuple[Variant | None, bool], Callable[..., Any]] = {}
        self.outputs: dict[Variant, list[torch.Tensor]] = {}
        """Of the variants' last calls."""

    def function(self, other_weights: bool, variant: Variant | None = None) -> Callable[..., Any]:
        if (variant, other_weights) not in self._built:
            built = self._built[variant, other_weights] = self._runtime.build(self._loaded[variant])
            if other_weights:
                vary_weights(built)
            if variant == "double" and isinstance(built, torch.nn.Module):
                built.double()
        return self._built[variant, other_weights]

    def follow(self, run: ReferenceRun, calls: int, other_weights: bool) -> None:
        self.outputs = {}
        for variant in self._variants:
            with suppress(Exception):  # It has no fp64 form, or that does not fit.
                self.outputs[variant] = run.repeat(self.function(other_weights, variant), run.inputs(variant), calls)
        # One that has missed a call has another state for good.
        self._variants = list(self.outputs)


class TaskCheck:
    """A problem's own check: KernelBench's `allclose`, or a GPU MODE task's `check_implementation`."""

    def __init__(self, runtime: ProblemRuntime, tolerance: float | None) -> None:
        self._runtime, self._tolerance = runtime, tolerance
        self.by_properties: bool | None = None
        """The task accepts several answers, so that only its check can judge values. None until it is first asked."""

    def ask(self, run: ReferenceRun, outputs: list[torch.Tensor]) -> Check | None:
        """Raises `InputError` where the reference's NaN would fail any candidate."""
        if self._runtime.problem.kind == "function":
            return None
        if self.by_properties is None:
            self.by_properties = self._runtime.problem.kind == "gpumode" and self._judges_by_properties(run)
        passed, message = self._verdict(run, outputs)
        if not passed and run.non_finite and not self.accepts_reference(run):
            raise InputError(
                f"{self._runtime.title} gives {' and '.join(run.non_finite)} at {self._runtime.case.label}, "
                "so the task's check fails even the reference's own output. Fix it or its inputs."
            )
        return Check(name="the task's own check", status="passed" if passed else "failed", detail=message[:500])

    def accepts_reference(self, run: ReferenceRun) -> bool:
        with suppress(Exception):
            return self._run(run, run.outputs)[0]
        return False

    def _verdict(self, run: ReferenceRun, outputs: list[torch.Tensor]) -> tuple[bool, str]:
        try:
            return self._run(run, outputs)
        except Exception as error:
            # A check may assert, or stumble over wrong values. It is itself at fault if it does so on right ones.
            if is_out_of_memory(error) or not self.accepts_reference(run):
                raise
            return False, describe(error, self._runtime.sources)

    def _run(self, run: ReferenceRun, outputs: list[torch.Tensor]) -> tuple[bool, str]:
        if self._runtime.problem.kind == "kernelbench":
            half = any(output.is_floating_point() and output.element_size() <= 2 for output in outputs)
            tolerance = self._tolerance or (1e-2 if half else 1e-4)
            pairs = zip(outputs, run.outputs, strict=True)
            misses = list(filter(None, (not_close(got, right, tolerance) for got, right in pairs)))
            return not misses, ": ".join([f"allclose with rtol = atol = {tolerance:g}", *misses[:1]])
        check = self._runtime.module.check_implementation
        seed_everything(SEED)
        said = check(*run.pristine.copy().arguments(), with_leaves(run.result, [*map(torch.clone, outputs)]))
        if isinstance(said, tuple):
            return bool(said[0]), str(said[1])
        if isinstance(said, (bool, np.bool_, torch.Tensor)):
            return bool(said), ""
        # Early tasks return only what is wrong.
        return not said, str(said or "")

    def _judges_by_properties(self, run: ReferenceRun) -> bool:
        """True for a check like a factorisation's: it never runs the reference, yet it does not pass zeros."""
        reference = inspect.unwrap(self._runtime.reference())
        called: set[object] = set()
        sys.setprofile(lambda frame, _event, _argument: called.add(frame.f_code))
        try:
            self.accepts_reference(run)
        finally:
            sys.setprofile(None)
        if getattr(reference, "__code__", None) in called:
            return False
        return not self._verdict(run, [*map(torch.zeros_like, run.outputs)])[0]
