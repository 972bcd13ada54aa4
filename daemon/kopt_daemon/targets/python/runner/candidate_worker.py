"""Runs one entry, or the reference as a baseline, on the shared buffer's inputs. It never sees an answer."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.core.python import PythonCase, PythonEntry, PythonOptions, PythonProblem, Trace
from kopt_daemon.gate.rejection import Cause, RejectedError
from kopt_daemon.targets.python.runner.call_values import (
    ArgumentSnapshot,
    SerializedTensors,
    dense,
    dtype_name,
    is_coalesced,
    leaves,
    outline,
    tensor_at,
)
from kopt_daemon.targets.python.runner.contents import copy_weights, vary_weights
from kopt_daemon.targets.python.runner.loading import describe, lacks_package, load
from kopt_daemon.targets.python.runner.messages import LAYOUTS, OTHER_FORMS, OTHER_SIZES, CallMode, CallSpec, Sample
from kopt_daemon.targets.python.runner.monitoring import GpuClock, Rules, WallClock
from kopt_daemon.targets.python.runner.runtime import (
    SEED,
    ProblemRuntime,
    open_device,
    poisoned_memory,
    seed_everything,
)
from kopt_daemon.targets.python.runner.shared_memory import SharedBuffer
from kopt_daemon.targets.python.runner.tracing import trace

_COPY = torch.Tensor.copy_
_PLAIN = (torch.Tensor, torch.nn.Parameter, np.ndarray, *np.ScalarType)


class CandidateWorker:
    def __init__(self, device: str) -> None:
        self._device = open_device(device)
        self._clock = WallClock() if device == "cpu" else GpuClock()
        self._buffer: tuple[int, SharedBuffer] | None = None
        self._rules: Rules | None = None
        self._ran_reference = self._copies_weights = False

    def descriptors(self) -> list[int]:
        return []

    def open(self, problem: PythonProblem, entry: PythonEntry | None, options: PythonOptions, compiled: bool) -> None:
        """With no entry it runs the reference, which is `compiled` or eager."""
        self._entry, self._compiled = entry, compiled
        text = "".join(each.text for each in (entry.source, *entry.modules.values())) if entry else ""
        # Poison makes torch.compile compile twice, and its own kernels leave nothing unwritten.
        self._poisons = "torch.compile" not in text or "empty" in text
        self.runtime = ProblemRuntime(problem, entry, self._device, options)

    def enter(self, case: PythonCase) -> None:
        if self.runtime.enter(case):
            with self._blaming(Cause.BUILD):
                self.function = self._load(self._entry) if self._entry else self.runtime.reference()
                if self._compiled:
                    self.function = torch.compile(self.function, dynamic=False)
                    torch._dynamo.config.cache_size_limit = 256

    def _load(self, entry: PythonEntry) -> Callable[..., Any]:
        problem, module = self.runtime.problem, self.runtime.module
        sys.modules |= {name: module for name, each in entry.modules.items() if each.path == problem.reference.path}
        files = {entry.source.path, *(each.path for each in entry.modules.values())}
        self._rules = self._rules or Rules(files, self._device.type == "cuda")
        if (entry.source, entry.name) != (problem.reference, problem.function):
            owner, name = (module.Model, "forward") if problem.kind == "kernelbench" else (module, problem.function)
            setattr(owner, name, self._noting_calls(getattr(owner, name)))
        if entry.source != problem.reference:
            # KernelBench runs a candidate in its problem's namespace, and some rely on that.
            given = vars(module) if problem.kind == "kernelbench" else None
            module = load(entry.source, "submission", self.runtime.constants, given)
        if not callable(made := getattr(module, entry.name, None)):
            raise RejectedError(Cause.RULE, f"once imported, it has no `{entry.name}` to call")
        self._made = made
        return self._build()

    def _build(self) -> Callable[..., Any]:
        model = self.runtime.build(self._made)
        if self._copies_weights:
            copy_weights(self.runtime.reference(), model)
        return model

    def adopt_weights(self) -> bool:
        """From now on, its model takes the reference's weights by name. False if that changes nothing."""
        with self._blaming(Cause.EXCEPTION):
            self._copies_weights = copy_weights(self.runtime.reference(), model := self._build())
        self.function = model if self._copies_weights else self.function
        return self._copies_weights

    def vary_weights(self) -> list[tuple[int, float]]:
        """Until `restore_weights`, a second model stands in: the first may have cached what its weights gave."""
        with self._blaming(Cause.EXCEPTION):
            self._usual, self.function = self.function, self._build()
            return vary_weights(self.function)

    def restore_weights(self) -> None:
        self.function = self._usual

    def force_configuration(self, turn: int | None) -> None:
        """With None, Triton's autotuner chooses again."""
        self.runtime.launches.configurations.turn = turn

    def _noting_calls(self, reference: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(reference)
        def noted(*arguments: Any, **keywords: Any) -> Any:
            self._ran_reference = True
            return reference(*arguments, **keywords)

        return noted

    @contextmanager
    def _blaming(self, cause: Cause) -> Iterator[None]:
        if not self._entry:
            with self.runtime.blaming_the_problem():
                yield
            return
        try:
            yield
        except (RejectedError, UnavailableError):
            raise
        except BaseException as error:
            self.runtime.require_device(error)
            if self.runtime.is_crowded_out(error):
                raise self.runtime.too_large() from error
            builds = lacks_package(error) or "Compil" in type(error).__name__ or "Error building" in str(error)
            raise RejectedError(Cause.BUILD if builds else cause, describe(error, self.runtime.sources)) from None

    def _take(self, spec: CallSpec, descriptor: int) -> None:
        """Makes a call's inputs the resident ones."""
        if self._buffer and self._buffer[0] == spec.buffer_id:
            os.close(descriptor)
        else:
            if self._buffer:
                self._buffer[1].close()
            self._buffer = spec.buffer_id, SharedBuffer(self._device, spec.buffer_size, descriptor)
        storages = self._buffer[1].storages(spec.extents)
        self._inputs = SerializedTensors(spec.skeleton, spec.inputs, storages[: len(storages) - len(spec.outputs)])
        self._places = [tensor_at(view, storages) for view in spec.outputs]
        with self._blaming(Cause.BUILD):  # An input's class may come from a module of the entry's.
            self._given = ArgumentSnapshot(self._inputs)
        self.arguments = self._given.values

    def invoke(self) -> Any:
        """One plain call on the resident inputs."""
        return self.function(*self.arguments)

    def warm(self, spec: CallSpec, times: int, descriptor: int) -> Sample:
        """Its sample has the parameters that the timed calls will use."""
        self._take(spec, descriptor)
        with self._blaming(Cause.EXCEPTION):
            for _ in range(times):
                if spec.stateful:
                    seed_everything(SEED)
                self.runtime.launches.begin(watching=True)
                self._clock.time(self.invoke)
        return Sample(parameters=self.runtime.launches.parameters(), interpreted=self.runtime.launches.interpreted)

    def call(self, spec: CallSpec, mode: CallMode, descriptor: int) -> Sample:
        """Calls once, and copies the outputs to their places in the shared buffer."""
        self._take(spec, descriptor)
        launches, rules = self.runtime.launches, self._rules
        launches.begin(watching=mode != "timed")
        self._ran_reference, microseconds, stray = False, 0.0, 0.0
        returned: list[Any] = []
        seed_everything(SEED)
        with self._blaming(Cause.EXCEPTION):
            if mode == "timed":
                microseconds, stray = self._clock.time(lambda: returned.append(self.invoke()))
            else:
                if mode == "held":
                    self._delay_inputs()
                with poisoned_memory() if mode == "watched" and self._poisons else nullcontext():
                    try:
                        returned.append(self.invoke())
                    except Exception as error:
                        if not self._may_refuse(spec, error):
                            raise
                        self.runtime.synchronize()
                        return Sample(refusal=describe(error, self.runtime.sources))
            violation = rules.stray_thread() if rules else None
            self._deliver(returned.pop(), spec)
            self.runtime.synchronize()
            changes = self._given.changes()
        if mode != "timed":
            self.runtime.release_memory()
        if isinstance(launches.error, UnavailableError) and not launches.count:
            raise launches.error
        may_fall_back = spec.contents in OTHER_FORMS
        if self._ran_reference and not launches.count and launches.countable and not may_fall_back:
            violation = "it falls back on the reference, and launches no kernel of its own"
        return Sample(
            microseconds=microseconds,
            stray_microseconds=stray,
            violation=violation or (rules.violation(spec.single_precision) if rules else None),
            launches=launches.count,
            swallowed=describe(launches.error, self.runtime.sources) if launches.error else None,
            countable=launches.countable,
            interpreted=launches.interpreted,
            parameters=launches.parameters(),
            configurations=launches.configurations.count,
            changes=changes,
        )

    def trace(self, file: str) -> Trace:
        return trace(self.runtime, self.function, self.arguments, file)

    def _may_refuse(self, spec: CallSpec, error: Exception) -> bool:
        """A KernelBench problem states its own layout and size, and `--shapes` a function's sizes.
        Elsewhere an entry need only not be silently wrong."""
        is_declined = spec.contents in LAYOUTS or (spec.contents == "empty" and isinstance(error, AssertionError))
        return spec.contents in OTHER_SIZES or (is_declined and self.runtime.problem.kind == "kernelbench")

    def _delay_inputs(self) -> None:
        """Work on a stream that does not wait for the default one will read zeros."""
        kept = self._inputs.copy().storages
        for storage in self._inputs.storages:
            storage.zero_()
        self.runtime.synchronize()
        self._clock.hold()
        for storage, contents in zip(self._inputs.storages, kept, strict=True):
            _COPY(storage, contents)

    def _deliver(self, result: Any, spec: CallSpec) -> None:
        """On the default stream and with no wait, so that work which is still going on elsewhere is missed."""
        outputs, places, wanted = leaves(result), self._places, spec.outline
        if self._entry and (lazy := [type(each).__name__ for each in outputs if type(each) not in _PLAIN]):
            why = "a subclass that could put its work off until it is read"
            raise RejectedError(Cause.RULE, f"it returns a `{lazy[0]}`, {why}. Return a plain torch.Tensor")
        if len(outputs) != len(places):
            raise RejectedError(Cause.FAULT, f"it returns {len(outputs)} tensors, and the reference {len(places)}")
        if outputs and (given := outline(result)) != wanted:
            raise RejectedError(Cause.FAULT, f"it returns `{given[:200]}` where the reference returns `{wanted[:200]}`")
        if not all(is_coalesced(outputs[number]) for number in spec.coalesced):
            raise RejectedError(
                Cause.FAULT, "it returns a sparse tensor that is not coalesced, where the reference's is"
            )
        is_task = self.runtime.problem.kind == "gpumode"
        for leaf, place in zip(outputs, places, strict=True):
            output = dense(leaf)
            if not (isinstance(leaf, torch.Tensor) or output.dim()) and torch.can_cast(output.dtype, place.dtype):
                output = output.to(place.dtype)
            # Some tasks compute their reference in a wider type than they ask of a submission.
            castable = is_task and output.is_floating_point() == place.is_floating_point()
            if output.shape != place.shape or (output.dtype != place.dtype and not castable):
                got, right = (f"{dtype_name(each.dtype)}{list(each.shape)}" for each in (output, place))
                raise RejectedError(Cause.FAULT, f"it returns {got} where the reference returns {right}")
            _COPY(place, output)
