"""Launches a reference's Triton kernel on padded copies of its tensors, for inputs that it may not handle.

A stray access then lands in the padding and shows, where it could have cost a GPU's context or the process's heap.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kopt_daemon.targets.python.runner.shared_memory import as_bytes

NOT_CONTAINED = re.compile(
    "load_inline|tilelang|data_ptr|reinterpret|multiple_of|make_tensor_descriptor|device_assert|(?i:cuda_?graph)"
)
"""Other kernels than Triton's, pointers that are not tensors, and faults that padding does not prevent."""
_ALIGNMENT = 1 << 20
_ROWS = 128
_STEP = 0.83


class _PaddedCopy:
    """Of a tensor's storage. The margins hold the tensor's size before it shrank, and an index of -100."""

    def __init__(self, tensor: torch.Tensor, fill: float) -> None:
        self._storage, size = as_bytes(tensor.untyped_storage()), tensor.element_size()
        row = max((step for step, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1), default=1)
        self._margin = (max(3 * self._storage.nbytes, _ROWS * row * size) // _ALIGNMENT + 1) * _ALIGNMENT
        self._bytes = tensor.new_full([(2 * self._margin + self._storage.nbytes) // size], fill).view(torch.uint8)
        self._pattern = self._bytes[:size].clone()
        self._bytes[self._margin : -self._margin] = self._storage

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        offset = self._margin // tensor.element_size() + tensor.storage_offset()
        return tensor.new_empty(0).set_(self._bytes.untyped_storage(), offset, tensor.shape, tensor.stride())

    def copy_back(self) -> None:
        for margin in (self._bytes[: self._margin], self._bytes[-self._margin :]):
            if not bool((margin.view(-1, len(self._pattern)) == self._pattern).all()):
                raise IndexError("the kernel writes outside its tensors")
        self._storage.copy_(self._bytes[self._margin : -self._margin])


def launch_padded(launch: Callable[..., Any], fill: float, arguments: Any, keywords: Any) -> Any:
    """Raises `IndexError` if the kernel writes to the padding, or leaves poison that a later one may index with."""
    copies: dict[int, _PaddedCopy] = {}
    indices = []

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in copies:
            # Neighbours differ, so that a copy from one's padding to another's shows. Integers must do as indices.
            value = fill * _STEP ** len(copies) if tensor.is_floating_point() else len(copies) % 2 ^ (fill > 0)
            copies[address] = _PaddedCopy(tensor, value)
        if tensor.dtype in (torch.int32, torch.int64):
            indices.append(tensor)
        return copies[address].view(tensor)

    arguments, keywords = tree_map_only(torch.Tensor, padded, (arguments, keywords))
    result = launch(*arguments, **keywords)
    for each in copies.values():
        each.copy_back()
    if any(bool((each == torch.iinfo(each.dtype).max).any()) for each in indices):
        raise IndexError("the kernel leaves integers unwritten")
    return result
