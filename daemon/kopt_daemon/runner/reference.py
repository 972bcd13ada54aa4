"""The truth from a `reference` annotation: a PyTorch function, run in double precision on the host."""

import inspect
from typing import Any

from kopt_daemon.model.element import Element
from kopt_daemon.model.errors import InputError, UnavailableError
from kopt_daemon.model.launch import Pointer, Value
from kopt_daemon.runner.backend import Backend
from kopt_daemon.runner.messages import Reference
from kopt_daemon.runner.probes import View
from kopt_daemon.runner.stage import Stage
from kopt_daemon.runner.values import decode, encode

try:
    import torch
except ImportError as missing:
    raise UnavailableError(
        "A `reference` annotation needs PyTorch. Install torch beside kopt, or remove the annotation."
    ) from missing


def _torch_type(element: Element) -> Any:
    if element is Element.BF16:
        return torch.bfloat16
    if element is Element.BOOL:
        return torch.bool
    family = {"i": "int", "u": "uint", "f": "float"}[element[0]]
    return getattr(torch, f"{family}{element.size * 8}")


def read_tensor(backend: Backend, view: View) -> Any:
    return torch.frombuffer(bytearray(backend.read(view.address, view.size)), dtype=_torch_type(view.element))


class ReferenceTruth:
    """Passes buffers, scalars and dimensions by name. The result is one tensor for each output, in order."""

    def __init__(self, backend: Backend, reference: Reference) -> None:
        self._backend, self._reference = backend, reference
        self._title = f"The reference {reference.path}:{reference.function}"
        torch.set_num_threads(1)
        names: dict[str, Any] = {"__name__": "kopt_reference", "__file__": reference.path}
        try:
            exec(compile(reference.text, reference.path, "exec"), names)
            self._function = names[reference.function]
        except Exception as error:
            raise InputError(f"{self._title} cannot be loaded: {error!r}. Fix it or the annotation.") from error

    def _inputs(self, stage: Stage) -> dict[str, Any]:
        launch = stage.case.launch
        inputs: dict[str, Any] = dict(launch.shape)
        for buffer in launch.buffers:
            inputs[buffer.name] = read_tensor(self._backend, stage.views[buffer.name])
            if len(buffer.axes) > 1:
                inputs[buffer.name] = inputs[buffer.name].reshape(*buffer.axes[:-1], -1)
        for name, argument in zip(self._reference.parameters, launch.arguments, strict=True):
            if isinstance(argument, Value):
                inputs[name] = decode(argument.element, encode(argument.element, argument.value))
            elif isinstance(argument, Pointer):
                inputs[name] = inputs.get(argument.buffer or "")
        return inputs

    def __call__(self, stage: Stage) -> None:
        for name, tensor in self.results(stage).items():
            if (view := stage.views[name]).element.is_float:
                self._backend.write(view.address, tensor.double().contiguous().numpy().tobytes())

    def results(self, stage: Stage, every_output: bool = False) -> dict[str, Any]:
        """Each output, flat. The gate compares integers with the original's, so for it they may be left out."""
        inputs = self._inputs(stage)
        wanted = inspect.signature(self._function).parameters
        try:
            result = self._function(**{name: value for name, value in inputs.items() if name in wanted})
        except Exception as error:
            raise InputError(
                f"{self._title} failed: {error!r}. It may take {', '.join(inputs)} by name; "
                "a buffer is flat unless an `arg` annotation gives its axes."
            ) from error
        outputs = {name: view for name, view in stage.views.items() if name in stage.case.outputs}
        tensors = result if isinstance(result, tuple | list) else (result,)
        if len(tensors) != len(outputs) and not every_output:
            outputs = {name: view for name, view in outputs.items() if view.element.is_float}
        if [t.numel() if torch.is_tensor(t) else None for t in tensors] != [view.count for view in outputs.values()]:
            expected = ", ".join(f"`{name}` ({view.count} elements)" for name, view in outputs.items())
            raise InputError(f"{self._title} must return one tensor for each of {expected}.")
        return {name: tensor.detach().reshape(-1) for name, tensor in zip(outputs, tensors, strict=True)}
