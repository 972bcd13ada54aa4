"""Tells whether the calls so far would have caught an entry that returns one constant."""

import torch

from kopt_daemon.targets.python.runner.comparing import Expected, TensorAllowance
from kopt_daemon.targets.python.runner.messages import VACUOUS_SHARE
from kopt_daemon.targets.python.runner.reference_runs import ReferenceRun


class Variation:
    """A constant stands in for each output, and faces the comparisons that the entry faces."""

    def __init__(self) -> None:
        self._varying: dict[int, bool] = {}
        self._constants: dict[object, tuple[torch.Size, torch.Tensor]] = {}
        """By output and the inputs' shapes, which an entry can read without computing anything."""

    @property
    def is_complete(self) -> bool:
        return all(self._varying.values())

    @property
    def constant_outputs(self) -> tuple[bool, ...]:
        return tuple(not varies for varies in self._varying.values())

    def note(self, run: ReferenceRun, number: int, allowance: TensorAllowance) -> None:
        if not self._varying.get(number):
            self._varying[number] = not run.spec.inputs or self._differs(run, number, run.expected[number], allowance)

    def would_grow(self, run: ReferenceRun) -> bool:
        """Whether an output that has been constant is not so in this run."""
        constant = ((n, each) for n, each in enumerate(run.expected) if not self._varying.get(n))
        return any(self._differs(run, number, each, each.least_allowance(1)) for number, each in constant)

    def _differs(self, run: ReferenceRun, number: int, expected: Expected, allowance: TensorAllowance) -> bool:
        if allowance.share > VACUOUS_SHARE:
            return False
        tensor, key = expected.tensor, (number, *(view.shape for view in run.spec.inputs))
        shape, first = self._constants.setdefault(key, (tensor.shape, tensor.reshape(-1)[:1].clone()))
        if shape != tensor.shape or not tensor.numel():
            return bool(shape != tensor.shape)
        return expected.mismatch(first[0].expand(shape), allowance) is not None
