"""Makes the inputs, runs the reference and compares. No entry's code runs here, and no answer leaves here."""

import copy
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.python import PythonCase, PythonOptions, PythonProblem
from kopt_daemon.targets.python.runner.call_values import (
    SerializedTensors,
    is_coalesced,
    leaves,
    outline,
    tensor_at,
    unlike,
    view_of,
)
from kopt_daemon.targets.python.runner.comparing import Expected, TensorAllowance, same_bytes
from kopt_daemon.targets.python.runner.contents import (
    plain_weights,
    rescale,
    vary,
    vary_weights,
    weights_of,
)
from kopt_daemon.targets.python.runner.dependence import independent_outputs
from kopt_daemon.targets.python.runner.edge_cases import EDGE_INPUTS
from kopt_daemon.targets.python.runner.loading import is_out_of_memory
from kopt_daemon.targets.python.runner.messages import (
    EDGE_CASES,
    GROWN_CASES,
    LAYOUTS,
    OTHER_SIZES,
    CallComparison,
    CallSpec,
    Contents,
)
from kopt_daemon.targets.python.runner.padding import NOT_CONTAINED
from kopt_daemon.targets.python.runner.probed_inputs import ProbedInputs
from kopt_daemon.targets.python.runner.reference_runs import (
    ReferenceRun,
    StatefulReference,
    TaskCheck,
    Variant,
    call_reference,
    find_allowances,
    is_handled,
    keeps_state,
)
from kopt_daemon.targets.python.runner.runtime import ProblemRuntime, open_device, poisoned_memory
from kopt_daemon.targets.python.runner.shared_memory import SharedBuffer, lay_out
from kopt_daemon.targets.python.runner.variation import Variation

_LARGE_BYTES = 1 << 30
_NOT_TRITON = re.compile("load_inline|tilelang")
_STATE = "The reference keeps state between calls, so the mistake may lie in an earlier one. A kept input needs a clone"


class ReferenceWorker:
    def __init__(self, device: str) -> None:
        self._device = open_device(device)
        self._buffer: SharedBuffer | None = None
        self._buffers_made, self._shared = 0, 0
        self._run: ReferenceRun | None = None
        self._last_inputs: list[torch.Tensor] = []
        self._learned: dict[tuple[Contents, int], TensorAllowance] = {}
        self._stateful_copies: dict[int, StatefulReference] = {}
        self._followed: StatefulReference | None = None
        self._other_weights = self._own_kernels = False
        self._variation = Variation()

    def descriptors(self) -> list[int]:
        """The shared buffer's, once."""
        unsent, self._shared = self._shared != self._buffers_made, self._buffers_made
        return [self._buffer.descriptor] if self._buffer and unsent else []

    def open(self, problem: PythonProblem, options: PythonOptions, judging: bool, literals: list[int]) -> None:
        self._literals = literals
        self._options, self._runtime = options, ProblemRuntime(problem, None, self._device, options)
        self._task = TaskCheck(self._runtime, options.tolerance)
        # A GPU MODE task's check calls the reference as it likes, so no answer there can depend on earlier calls.
        self._stateful = None if judging and problem.kind != "gpumode" else False

    def input_bytes(self) -> int:
        return self._runtime.input_bytes()

    def enter(self, case: PythonCase) -> None:
        self._run, self._learned, self._leaves_inputs = None, {}, False
        self._own_non_finite: Counter[str] = Counter()
        with self._runtime.blaming_the_problem():
            if self._runtime.enter(case):
                self._reference, self._stateful_copies, self._followed = self._runtime.reference(), {}, None

    def vary_weights(self) -> list[tuple[int, float]]:
        """Until `restore_weights`, a second model stands in. Empty, with no change, if no weight is plain."""
        self._usual = self._reference
        if not plain_weights(self._reference):
            return []
        with self._runtime.blaming_the_problem():
            self._reference, self._learned, self._other_weights = self._runtime.reference(), {}, True
            return vary_weights(self._reference)

    def restore_weights(self) -> None:
        self._reference, self._learned, self._other_weights = self._usual, {}, False

    def generate_inputs(self, contents: Contents, seed: int | None) -> CallSpec | None:
        """Lays new inputs in the shared buffer. None where such contents are outside what the reference can take."""
        self._run = None
        may_pad = (
            self._own_kernels and contents in ("ragged", "integers") and not NOT_CONTAINED.search(self._runtime.text)
        )
        self._runtime.launches.padding = math.nan if may_pad else None
        with self._runtime.blaming_the_problem():
            pristine = SerializedTensors.of(self._runtime.inputs(seed), self._device)
            if contents in EDGE_CASES:
                return self._generate_edge_case(pristine, contents)
            if contents != "own" and not vary(pristine, contents):
                return None
            if seed is not None:
                self._ensure_fresh(pristine, seed)
            if self._stateful is None:
                self._stateful = keeps_state(self._runtime, self._reference, pristine)
                self._forget()
            if contents == "own":
                self._run = self._run_reference(self._reference, pristine, contents)
                self._own_non_finite, self._own_kernels = self._run.non_finite, self._run.own_kernels
            else:
                self._run = self._attempt(pristine, contents)
            if not self._run:
                self._forget()
                return None
            self.reset()
            # The driver wipes freed memory in the background, which would slow a timed call that came next.
            if seed is None:
                self._runtime.release_memory()
            return self._run.spec

    def _generate_edge_case(self, own: SerializedTensors, contents: Contents) -> CallSpec | None:
        """A reference with state gets none, since one NaN would stay in it."""
        if self._stateful or self._task.by_properties:
            return None

        def attempt(pristine: SerializedTensors) -> ReferenceRun | None:
            try:
                with nullcontext() if self._runtime.launches.padding is None else poisoned_memory():
                    run = self._run_reference(self._reference, pristine, contents).kept()
                if contents in GROWN_CASES and run.is_outside_domain(self._own_non_finite):
                    return None
                is_taken = is_handled(run, self._reference, own)
                return run if is_taken and (contents != "extreme" or self._variation.would_grow(run)) else None
            except Exception:  # The reference does not take them, or its copies do not fit.
                return None

        with suppress(MemoryError, torch.OutOfMemoryError):
            self._run = next(filter(None, map(attempt, self._edge_inputs(own, contents))), None)
        if self._run:
            self.reset()
        self._runtime.release_memory()
        return self._run.spec if self._run else None

    def _edge_inputs(self, own: SerializedTensors, contents: Contents) -> Iterator[SerializedTensors]:
        # A kernel of the user's may itself need its sizes or alignment, and would fault in this process. Triton's
        # have no shared arrays or thread counts for doubled sizes to overrun, and run padded at ragged ones.
        is_safe = contents == "doubled" and not _NOT_TRITON.search(self._runtime.text)
        is_safe |= self._runtime.launches.padding is not None
        if self._own_kernels and contents in (*OTHER_SIZES, "misaligned") and not is_safe:
            return iter(())
        if contents == "extreme" and self._variation.is_complete:
            return iter(())
        run_on_own = functools.partial(self._run_reference, self._reference, own, "own")
        probe = ProbedInputs(own, self._runtime, self._reference, self._own_kernels, run_on_own, self._literals)
        return EDGE_INPUTS[contents](probe)

    def _attempt(self, pristine: SerializedTensors, contents: Contents) -> ReferenceRun | None:
        try:
            run = self._run_reference(self._reference, pristine, contents)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        refused = self._task.by_properties and not self._task.accepts_reference(run)
        return None if refused or run.is_outside_domain(self._own_non_finite) else run

    def _forget(self) -> None:
        """Contents that the reference cannot take may have left NaN in its state."""
        if self._stateful:
            self._reference = self._runtime.build(self._runtime.load_apart())

    def restart(self, impl: int) -> None:
        """That implementation has a new model, which has seen no call."""
        self._stateful_copies.pop(impl, None)

    def follow(self, impl: int, calls: int, judged: bool) -> CallSpec:
        """For a stateful reference: the same inputs again, for an implementation that is about to make `calls`."""
        assert self._run
        with self._runtime.blaming_the_problem():
            if impl not in self._stateful_copies:
                self._stateful_copies[impl] = StatefulReference(self._runtime, self._run.variants if judged else ())
            copies = self._followed = self._stateful_copies[impl]
            function = copies.function(self._other_weights)
            self._run = self._run_reference(function, self._run.pristine, self._run.spec.contents, calls)
            copies.follow(self._run, calls, self._other_weights)
            self.reset()
        return self._run.spec

    def _ensure_fresh(self, packed: SerializedTensors, seed: int) -> None:
        last = self._last_inputs
        self._last_inputs = [each[:: each.numel() // 4096 | 1].clone() for each in packed.storages]
        if len(last) == len(self._last_inputs) and all(map(torch.equal, last, self._last_inputs)):
            rescale(packed, seed)

    def _run_reference(
        self, function: Callable[..., Any], pristine: SerializedTensors, contents: Contents, calls: int = 1
    ) -> ReferenceRun:
        # A reference that has been seen to leave its inputs alone needs no copy of several GiB.
        working = pristine if self._leaves_inputs else pristine.copy()
        result, outputs, changes = call_reference(self._runtime, function, working, calls)
        pairs = enumerate(zip(pristine.storages, working.storages, strict=True))
        changed = {number for number, pair in pairs if working is not pristine and not same_bytes(*pair)}
        self._leaves_inputs = not changed and sum(each.nbytes for each in pristine.storages) > _LARGE_BYTES
        returned = {(output.data_ptr(), output.nbytes) for output in outputs if 0 not in output.stride()}
        # A problem is judged by what it returns. A function of the user's also answers for what it writes.
        counted = changed if self._runtime.problem.kind == "function" or not outputs else set()
        counted = {n for n in counted if (working.storages[n].data_ptr(), working.storages[n].nbytes) not in returned}
        if contents in LAYOUTS:  # A slice does not fill its storage, but returning it is returning the input.
            counted -= {
                view.storage
                for view, tensor in zip(working.views, working.tensors(), strict=True)
                if any(tensor.is_set_to(output) for output in outputs)
            }
        written = [number for number, view in enumerate(pristine.views) if view.storage in counted]
        if not outputs and not written:
            raise InputError(
                f"`{self._runtime.problem.function}` returns no tensor and changes none: nothing to compare."
            )
        single = any(each.dtype == torch.float32 for each in (*pristine.tensors(), *weights_of(self._reference)))
        expected = [Expected(each, single) for each in (*outputs, *(working.tensors()[number] for number in written))]
        extents, end = lay_out([each.nbytes for each in (*pristine.storages, *outputs)])
        buffer = self._buffer_of(end)
        places = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in outputs)
        spec = CallSpec(
            buffer_id=self._buffers_made,
            buffer_size=buffer.size,
            extents=extents,
            inputs=pristine.views,
            outputs=tuple(view_of(place, number) for number, place in enumerate(places, len(pristine.storages))),
            outline=outline(result),
            coalesced=tuple(number for number, leaf in enumerate(leaves(result)) if is_coalesced(leaf)),
            skeleton=pristine.skeleton,
            contents=contents,
            input_bytes=sum(each.nbytes for each in pristine.storages),
            single_precision=single,
            stateful=bool(self._stateful),
        )
        changed |= {number for number, values in pristine.floats().items() if _is_blank(values)}
        own_kernels = bool(self._runtime.launches.count)
        return ReferenceRun(self._runtime, pristine, spec, result, expected, written, changed, changes, own_kernels)

    def _buffer_of(self, size: int) -> SharedBuffer:
        """The shared buffer, replaced if it is smaller."""
        if self._buffer and self._buffer.size < size:
            self._buffer.close()
            self._buffer = None
        if not self._buffer:
            self._runtime.release_memory()
            self._buffer, self._buffers_made = SharedBuffer(self._device, size), self._buffers_made + 1
        return self._buffer

    def reset(self) -> None:
        """Puts the inputs back, and wipes what the last candidate worker left."""
        assert self._buffer and self._run
        self._buffer.poison()
        storages = self._buffer.storages(self._run.spec.extents)
        for shared, private in zip(storages, self._run.pristine.storages, strict=False):
            shared.copy_(private)
        self._runtime.synchronize()

    def compare_call(self, changes: dict[str, str], with_task: bool) -> CallComparison:
        """Judges the call that has just ended. `with_task` is for the problem's own inputs, and asks its check."""
        run, task = self._run, self._task
        assert run and self._buffer
        with self._runtime.blaming_the_problem():
            if with_task and all(each.is_all_nan for each in run.expected):
                raise InputError(
                    f"{self._runtime.title} gives nothing but NaN at {self._runtime.case.label}, as memory that was "
                    "never written does, so nothing can be verified. Fix it or its inputs."
                )
            self._variation = Variation() if with_task else self._variation
            storages = self._buffer.storages(run.spec.extents)
            outputs = [tensor_at(view, storages) for view in run.spec.outputs]
            check = task.ask(run, outputs) if with_task or task.by_properties else None
            required = self._runtime.problem.kind == "function"
            difference = unlike(changes, run.changes, required=required) or self._damage(run, storages)
            share, in_values = 0.0, not difference and not task.by_properties
            if in_values:
                written = [tensor_at(run.spec.inputs[number], storages) for number in run.written]
                difference, share = self._compare(run, outputs + written)
        return CallComparison(
            difference=difference,
            in_values=in_values,
            task_check=check,
            share=share,
            constant_outputs=self._variation.constant_outputs,
            by_properties=bool(task.by_properties),
        )

    def independent_outputs(self) -> set[int]:
        assert self._run
        with suppress(Exception):  # Compiled code may not run while it is watched.
            return independent_outputs(self._run, self._reference)
        return set()

    def _damage(self, run: ReferenceRun, storages: list[torch.Tensor]) -> str | None:
        for number, (before, after) in enumerate(zip(run.pristine.storages, storages, strict=False)):
            if number not in run.changeable and not same_bytes(before, after):
                index, view = next(each for each in enumerate(run.spec.inputs) if each[1].storage == number)
                return f"it changes input {index} ({view.dtype}{list(view.shape)}), which the reference leaves as it is"
        intact = self._buffer and self._buffer.guards_are_intact(run.spec.extents)
        return None if intact else "it writes outside the tensors that it was given"

    def _compare(self, run: ReferenceRun, actual: list[torch.Tensor]) -> tuple[str | None, float]:
        shapes = [view.shape for view in run.spec.inputs] + [each.shape for each in weights_of(self._reference)]
        longest = max((size for shape in shapes for size in shape), default=1)
        stated, widest = TensorAllowance(self._options.tolerance or 0.0), 0.0
        # The reference's own error takes more runs to find and can only widen, so it waits for a mismatch.
        widen = functools.cache(lambda: self._learn(run))
        for number, (expected, got) in enumerate(zip(run.expected, actual, strict=True)):
            key, least = (run.spec.contents, number), expected.least_allowance(longest) | stated
            if mismatch := expected.mismatch(got, least | self._learned.get(key, least)):
                widen()
                self._runtime.release_memory()
                mismatch = expected.mismatch(got, least | self._learned.get(key, least))
            if mismatch:
                difference = f"{'the output' if len(actual) == 1 else f'output {number}'} {mismatch}"
                return f"{difference}. {_STATE}" if self._stateful else difference, 0.0
            allowance = least | self._learned.get(key, least)
            self._variation.note(run, number, allowance)
            widest = max(widest, allowance.share)
        return None, widest

    def _learn(self, run: ReferenceRun) -> None:
        def outputs_of(variant: Variant) -> list[torch.Tensor]:
            if self._followed:
                return self._followed.outputs[variant]
            function = self._reference
            if variant == "double" and isinstance(function, torch.nn.Module):
                function = copy.deepcopy(function).double()
            return run.repeat(function, run.inputs(variant))

        run.kept()
        for number, allowance in enumerate(find_allowances(run, outputs_of)):
            key = run.spec.contents, number
            self._learned[key] = allowance | self._learned.get(key, allowance)


def _is_blank(values: torch.Tensor) -> bool:
    return bool(values[0].isnan()) and bool(values.isnan().all())
