"""Finds the outputs that are constant by construction: no input's value flows into them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kopt_daemon.targets.python.runner.call_values import is_sparse, leaves
from kopt_daemon.targets.python.runner.reference_runs import ReferenceRun

_TAKES_FORM_OF_FIRST = re.compile(r"\w+_like|new_\w+")
_TAKES_FORM_OF_SECOND = re.compile(r"to|\w+_as")
_REVEALS = re.compile(
    r"item|tolist|numpy|equal|allclose|is_nonzero|__(?:bool|int|float|complex|index|contains|array|dlpack)__"
    r"|nonzero|argwhere|masked_select|unique\w*|bincount"
)
"""These hand values to Python, as numbers or as a shape."""


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor) if is_sparse(tensor) else int(tensor.untyped_storage()._cdata)


class _Flow(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A tensor counts as dependent unless it was seen to be made from independent ones."""

    def __init__(self, independent: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.independent = {_storage(each): each for each in independent}
        self.revealed = False
        """Python has seen a value, on which any later number, shape or branch may depend."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result, name = function(*arguments, **(keywords or {})), getattr(function, "__name__", "")
        overwrites = name in ("zero_", "fill_") and arguments[0].nbytes == arguments[0].untyped_storage().nbytes()
        read = arguments[1:] if overwrites or _TAKES_FORM_OF_FIRST.fullmatch(name) else arguments
        read = read[:1] if _TAKES_FORM_OF_SECOND.fullmatch(name) else read
        dependent = [each for each in _tensors((read, keywords)) if _storage(each) not in self.independent]
        selects = name == "__getitem__" and any(each.dtype == torch.bool for each in dependent)
        selects |= name == "where" and isinstance(result, tuple)
        self.revealed |= bool(dependent and (selects or _REVEALS.fullmatch(name)))
        for each in _tensors(arguments[0] if name == "__setitem__" else result):
            if dependent or self.revealed:
                self.independent.pop(_storage(each), None)
            else:
                self.independent[_storage(each)] = each
        return result


def independent_outputs(run: ReferenceRun, reference: Callable[..., Any]) -> set[int]:
    """Their numbers, from one more call on the run's inputs."""
    tensors = (packed := run.pristine.copy()).tensors()
    arguments = packed.around(tensors)
    with _Flow(_tensors(reference.state_dict()) if isinstance(reference, torch.nn.Module) else ()) as flow:
        result = reference(*arguments)
    sizes = {size for each in tensors for size in (*each.shape, each.numel())}

    def is_independent(output: Any) -> bool:
        if not isinstance(output, torch.Tensor):
            return not flow.revealed or (type(output) is int and output in sizes)
        if not output.numel() and not flow.revealed:
            return True
        # A kernel of the user's writes unseen.
        return not run.own_kernels and _storage(output) in flow.independent

    outputs = [*leaves(result), *(tensors[number] for number in run.written)]
    return {number for number, output in enumerate(outputs) if is_independent(output)}
