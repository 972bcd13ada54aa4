"""The truth from a `reference` annotation: a PyTorch function, run in double precision on the host.

A first draft is audited against it too. The gate's allowance grows with the original's error; an audit's does not.
"""

from typing import Any

from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import ReferenceFunctionError, UnavailableError
from kopt_daemon.core.launch import Pointer, Value
from kopt_daemon.devices.backend import Backend
from kopt_daemon.devices.values import decode, encode
from kopt_daemon.gate.tolerance import FORMATS, arithmetic_epsilon, audit_allowance, stated_allowance
from kopt_daemon.targets.cuda.runner.baseline import Baseline, LoadedOriginal, Workspace
from kopt_daemon.targets.cuda.runner.buffers import CaseBuffers
from kopt_daemon.targets.cuda.runner.messages import ReferenceFunction
from kopt_daemon.targets.cuda.runner.probes import BufferView

try:
    import torch

    from kopt_daemon.targets.cuda.runner import reference_process
except ImportError as missing:
    raise UnavailableError(
        "A `reference` annotation needs PyTorch. Install torch beside kopt, or remove the annotation."
    ) from missing

_CONFINED = reference_process.ConfinedReferences()


def _torch_type(element: Element) -> Any:
    if element is Element.BF16:
        return torch.bfloat16
    if element is Element.BOOL:
        return torch.bool
    family = {"i": "int", "u": "uint", "f": "float"}[element[0]]
    return getattr(torch, f"{family}{element.size * 8}")


def read_tensor(backend: Backend, view: BufferView) -> Any:
    return torch.frombuffer(bytearray(backend.read(view.address, view.size)), dtype=_torch_type(view.element))


class ReferenceTruth:
    """Passes buffers, scalars and dimensions by name. The result is one tensor for each output, in order."""

    def __init__(self, backend: Backend, reference: ReferenceFunction, is_confined: bool) -> None:
        self._backend, self._reference, self._title = backend, reference, reference_process.title(reference)
        self._host = reference_process if is_confined else _CONFINED
        self._wanted = self._host.parameters(reference)

    def _inputs(self, buffers: CaseBuffers) -> dict[str, Any]:
        launch = buffers.case.launch
        inputs: dict[str, Any] = dict(launch.shape)
        for buffer in launch.buffers:
            inputs[buffer.name] = read_tensor(self._backend, buffers.views[buffer.name])
            if len(buffer.axes) > 1:
                inputs[buffer.name] = inputs[buffer.name].reshape(*buffer.axes[:-1], -1)
        for name, argument in zip(self._reference.parameters, launch.arguments, strict=True):
            if isinstance(argument, Value):
                inputs[name] = decode(argument.element, encode(argument.element, argument.value))
            elif isinstance(argument, Pointer):
                inputs[name] = inputs.get(argument.buffer or "")
        return inputs

    def __call__(self, buffers: CaseBuffers) -> None:
        for name, tensor in self.results(buffers).items():
            if (view := buffers.views[name]).element.is_float:
                self._backend.write(view.address, tensor.double().contiguous().numpy().tobytes())

    def results(self, buffers: CaseBuffers, every_output: bool = False) -> dict[str, Any]:
        """Each output, flat. The gate compares integers with the original's, so for it they may be left out."""
        inputs = self._inputs(buffers)
        taken = {name: value for name, value in inputs.items() if name in self._wanted}
        tensors = self._host.call(self._reference, taken, ", ".join(inputs))
        outputs = {name: view for name, view in buffers.views.items() if name in buffers.case.outputs}
        if len(tensors) != len(outputs) and not every_output:
            outputs = {name: view for name, view in outputs.items() if view.element.is_float}
        if [t.numel() if torch.is_tensor(t) else None for t in tensors] != [view.count for view in outputs.values()]:
            expected = ", ".join(f"`{name}` ({view.count} elements)" for name, view in outputs.items())
            raise ReferenceFunctionError(f"{self._title} must return one tensor for each of {expected}.")
        return {name: tensor.detach().reshape(-1) for name, tensor in zip(outputs, tensors, strict=True)}


_NUDGES = 3


def difference_from_reference(original: LoadedOriginal, baseline: Baseline, scratch: Workspace) -> str | None:
    case, views, reference = baseline.case, baseline.buffers.views, original.truth
    assert isinstance(reference, ReferenceTruth)
    if stray := sorted(baseline.observation.written - case.outputs):
        return f"it writes to `{stray[0]}`, which it leaves alone at other shapes"
    floats = [view.element for view in views.values() if view.element.is_float]
    epsilon = max(map(arithmetic_epsilon, floats), default=0.0)
    wide = original.place(scratch.wide, case, original.oracle.widened)
    draws = []
    for draw in range(_NUDGES + 1):
        wide.fill(jitter=epsilon if draw else 0.0, jitter_seed=draw)
        draws.append(reference.results(wide, every_output=True))
    for name, truth in draws[0].items():
        element, got = views[name].element, read_tensor(original.backend, views[name])
        nudged = [draw[name] for draw in draws[1:]]
        if element.is_float:
            got, truth = got.double(), truth.double()
            wrong = _too_far(original, baseline, element, epsilon, got, truth, nudged)
        else:
            # A tie or a threshold that one rounding of the inputs would tip may fall either way.
            settled = torch.stack([other == truth for other in nudged]).all(0)
            wrong = (got.long() != truth.long()) & settled
        if count := int(wrong.sum()):
            index = int(wrong.nonzero()[0])
            return (
                f"`{name}[{index}]` is {got[index].item():.9g} where the reference gives {truth[index].item():.9g}; "
                f"{count} of {len(got)} elements differ"
            )
    return None


def _too_far(
    original: LoadedOriginal,
    baseline: Baseline,
    element: Element,
    epsilon: float,
    got: Any,
    truth: Any,
    nudged: list[Any],
) -> Any:
    fits = truth.abs() < FORMATS[element].largest / 2
    if not fits.any():
        return fits
    if original.oracle.tolerance:
        allowance = stated_allowance(original.oracle.tolerance)
    else:
        moved = max(float((other - truth)[fits].nan_to_num(0, 0, 0).abs().max()) for other in nudged)
        longest = max(baseline.case.launch.shape.values(), default=len(got))
        allowance = audit_allowance(element, epsilon, float(truth[fits].abs().max()), moved, longest)
    return fits & ~((got - truth).abs() <= allowance.below + allowance.relative * truth.abs())
